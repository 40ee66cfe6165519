"""Lightning's loops, with what every chain needs added. The Trainer's own loop objects take these classes."""

from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _DataFetcher
from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.trainer import call

from trainer.engine.data.evaluation import EvaluationShard
from trainer.engine.lightning import results
from trainer.engine.lightning.host import LoopHost, host_of
from trainer.engine.lightning.internals import is_accumulating, route_loaders_through_strategy


class FitLoop(_FitLoop):
    def on_run_end(self) -> None:
        host_of(self.trainer).finish_training()
        super().on_run_end()


class Optimization(_AutomaticOptimization):
    def _training_step(self, kwargs: Any) -> ClosureResult:
        trainer: Any = self.trainer
        if not host_of(trainer).chain.lets_ranks_skip:
            return super()._training_step(kwargs)
        # Lightning refuses None on several ranks, because DDP would hang.
        output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
        return self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)


class EpochLoop(_TrainingEpochLoop):
    step_before = 0
    """The step count when the latest batch began. Under manual optimization a batch makes any number."""

    @property
    def strategy(self) -> LoopHost:
        return host_of(self.trainer)

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not self.strategy.chain.last_step_skipped:
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        self.step_before = self.global_step
        super().advance(data_fetcher)
        results.spare_moves(self._results)
        self.log_health(self.strategy.step_metrics)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        if not self.strategy.exact_resume and not is_accumulating(self.trainer):
            self.strategy.deliver_signals()

    def _broadcast_sigterm_tensor(self) -> None:
        # It makes the host wait for the device before each batch. DeferredSignals does its work on the host.
        if self.strategy.is_stock:
            super()._broadcast_sigterm_tensor()

    def log_health(self, health: Callable[[], dict[str, Any]]) -> None:
        connector = self.trainer._logger_connector
        if self.global_step > self.step_before and self.trainer.loggers and connector.should_update_logs:
            connector.log_metrics(health())
            traffic = self.strategy.traffic_metrics()
            for logger in self.trainer.loggers:
                if traffic and not getattr(logger, "is_reproducible", False):
                    logger.log_metrics(traffic, self._batches_that_stepped)

    def agree(self, values: Sequence[float]) -> list[float] | None:
        """Between updates: the largest of each value over ranks, or None if they are not together now."""
        return self.strategy.world.all_reduce_numbers(values, "max")

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        every, trainer = self.strategy.validate_every_n_steps, self.trainer
        stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
        if stopping and self.strategy.exact_resume:
            return trainer.enable_validation and not is_accumulating(trainer)
        if every is not None:
            # Lightning steps such a scheduler at each epoch's end, and fails without a fresh metric.
            awaited = self.batch_progress.is_last_batch and any(
                config.reduce_on_plateau and (config.interval, config.frequency) == ("epoch", 1)
                for config in trainer.lr_scheduler_configs
            )
            due = awaited or self.global_step // every > self.step_before // every
            return trainer.enable_validation and due
        due = super()._should_check_val_fx(data_fetcher)
        by_clock = trainer._val_check_time_interval is not None  # type: ignore[attr-defined]
        return self.strategy.world.broadcast_object(due) if by_clock else due


class EvaluationLoop(_EvaluationLoop):
    stored = 0
    """How many loaders' results are settled."""

    def _on_evaluation_start(self, *args: Any, **kwargs: Any) -> None:
        # Lightning tells the strategy last, but the hooks should see the weights that are evaluated.
        host_of(self.trainer).begin_evaluation()
        self.stored = 0
        super()._on_evaluation_start(*args, **kwargs)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        assert self._combined_loader is not None
        self._store_up_to(dataloader_idx)
        shard = getattr(self._combined_loader.flattened[dataloader_idx], "chain_shard", None)
        if isinstance(shard, EvaluationShard) and self._is_sequential and shard.is_filler(batch_idx):
            with results.uncounted(self._results, self.trainer):
                super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        else:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        strategy = host_of(self.trainer)
        if strategy.world.size > 1:
            strategy.chain.after_batches()
            if self._is_sequential and self.num_dataloaders > 1:
                self._results.dataloader_idx = self.stored
            results.merge_over_ranks(self._results, self.trainer, strategy.ranks, not strategy.is_stock)
        self.stored += 1
        super()._store_dataloader_outputs()

    def _store_up_to(self, loader: int) -> None:
        """Lightning passes over a stream that is empty on this rank, while the others wait to merge it."""
        while self.trainer.world_size > 1 and self._is_sequential and self.stored < loader:
            self._store_dataloader_outputs()
            if not self._logged_outputs[-1]:
                self._logged_outputs.pop()

    def on_run_end(self) -> Any:
        self._store_up_to(self.num_dataloaders)
        return super().on_run_end()


class PredictionLoop(_PredictionLoop):
    def _on_predict_start(self) -> None:
        host_of(self.trainer).begin_evaluation()
        super()._on_predict_start()

    def on_run_end(self) -> Any:
        host_of(self.trainer).chain.after_batches()
        return super().on_run_end()


def extend_loops(trainer: pl.Trainer, strategy: LoopHost) -> None:
    """Gives the Trainer's loops these classes, and has ``strategy`` prepare its loaders."""
    assert host_of(trainer) is strategy
    route_loaders_through_strategy(trainer)
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop, cls in (
        (trainer.fit_loop, FitLoop),
        (epoch_loop, EpochLoop),
        (epoch_loop.automatic_optimization, Optimization),
        (epoch_loop.val_loop, EvaluationLoop),
        (trainer.validate_loop, EvaluationLoop),
        (trainer.test_loop, EvaluationLoop),
        (trainer.predict_loop, PredictionLoop),
    ):
        if not isinstance(loop, cls):
            loop.__class__ = cls
