"""Subclasses of Lightning's loops, with what every chain needs.

Lightning has no way to pass in loops, so ``extend_loops`` changes the class of the Trainer's loop objects.
No ``__init__`` runs then, which is why the subclasses here and elsewhere give their state class defaults.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _DataFetcher
from pytorch_lightning.loops.optimization.automatic import ClosureResult, _AutomaticOptimization
from pytorch_lightning.trainer import call

from trainer.engine.data.evaluation import EvaluationShard
from trainer.engine.lightning import results
from trainer.engine.lightning.internals import (
    is_accumulating,
    prepare_loaders_with_strategy,
    validates_by_time,
)
from trainer.engine.lightning.packages import extend
from trainer.engine.lightning.protocols import LoopStrategy, loop_strategy


class FitLoop(_FitLoop):
    """Puts the run's final weights in the module before the ``on_train_end`` hooks."""

    def on_run_end(self) -> None:
        loop_strategy(self.trainer).finish_training()
        super().on_run_end()


class Optimization(_AutomaticOptimization):
    """Lets ``training_step`` return None on several ranks, if the chain's gradient synchronization allows."""

    def _training_step(self, kwargs: Any) -> ClosureResult:
        trainer = self.trainer
        chain = loop_strategy(trainer).chain
        # The ranks that split one replica skip the same batches.
        if not chain.lets_ranks_skip and chain.site.ranks.size > 1:
            return super()._training_step(kwargs)
        # The same as Lightning's method, which also refuses None because DDP would hang.
        output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
        return self.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)


class EpochLoop(_TrainingEpochLoop):
    """Adds the chain's metrics, validation by optimizer steps, and signal handling between updates."""

    step_before = 0
    """``global_step`` when the latest batch began. Under manual optimization a batch makes any number."""

    @property
    def strategy(self) -> LoopStrategy:
        return loop_strategy(self.trainer)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        self.step_before = self.global_step
        super().advance(data_fetcher)
        self.log_step_metrics(self.strategy.step_metrics)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        super().on_advance_end(data_fetcher)
        # Under exact resume, the fit loop delivers them after the boundary callbacks.
        if not self.strategy.exact_resume and not is_accumulating(self.trainer):
            self.strategy.deliver_signals()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # A step that was skipped after an overflow does not advance the schedule.
        if interval != "step" or not self.strategy.chain.last_step_skipped:
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _broadcast_sigterm_tensor(self) -> None:
        # It makes the host wait for the device before each batch. DeferredSignals does its work on the host.
        if self.strategy.is_stock:
            super()._broadcast_sigterm_tensor()

    def log_step_metrics(self, get_metrics: Callable[[], dict[str, Any]]) -> None:
        """Logs the chain's metrics, if the latest batch made an optimizer step that is due to be logged."""
        connector = self.trainer._logger_connector
        if self.global_step > self.step_before and self.trainer.loggers and connector.should_update_logs:
            connector.log_metrics(get_metrics())
            traffic = self.strategy.traffic_metrics()
            for logger in self.trainer.loggers:
                # These include timings, which differ between otherwise identical runs.
                if traffic and not getattr(logger, "is_reproducible", False):
                    logger.log_metrics(traffic, self._batches_that_stepped)

    def max_over_ranks(self, values: Sequence[float]) -> list[float] | None:
        """Returns the maximum of each value over all ranks, or None if they cannot communicate now."""
        return self.strategy.world.all_reduce_numbers(values, "max")

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        trainer = self.trainer
        if trainer.should_stop and trainer.fit_loop._can_stop_early and self.strategy.exact_resume:
            # The run stops only after a whole update, and is validated there.
            return trainer.enable_validation and not is_accumulating(trainer)
        every = self.strategy.validate_every_n_steps
        if every is not None:
            due = self.global_step // every > self.step_before // every
            return trainer.enable_validation and (due or self._plateau_scheduler_is_due())
        due = super()._should_check_val_fx(data_fetcher)
        if validates_by_time(trainer):
            # The ranks' clocks differ.
            return self.strategy.world.broadcast_object(due)
        return due

    def _plateau_scheduler_is_due(self) -> bool:
        # Lightning steps such a scheduler at each epoch's end, and fails without a fresh metric.
        return self.batch_progress.is_last_batch and any(
            config.reduce_on_plateau and config.interval == "epoch" and config.frequency == 1
            for config in self.trainer.lr_scheduler_configs
        )


class EvaluationLoop(_EvaluationLoop):
    """Evaluates the weights that the chain chooses, and counts each sample once over the ranks."""

    loaders_finished = 0
    """How many loaders' results have been merged and stored."""

    def _on_evaluation_start(self, *args: Any, **kwargs: Any) -> None:
        # Lightning calls the strategy last, but the hooks should see the weights that are evaluated.
        loop_strategy(self.trainer).begin_evaluation()
        self.loaders_finished = 0
        super()._on_evaluation_start(*args, **kwargs)

    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        assert self._combined_loader is not None
        self._finish_loaders_before(dataloader_idx)
        shard = getattr(self._combined_loader.flattened[dataloader_idx], "chain_shard", None)
        if isinstance(shard, EvaluationShard) and self._is_sequential and shard.is_filler(batch_idx):
            with results.uncounted(self._results, self.trainer):
                super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        else:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        strategy = loop_strategy(self.trainer)
        if strategy.world.size > 1:
            strategy.chain.after_batches()
            if self._is_sequential and self.num_dataloaders > 1:
                self._results.dataloader_idx = self.loaders_finished
            results.merge_over_ranks(self._results, self.trainer, strategy.ranks, not strategy.is_stock)
        self.loaders_finished += 1
        super()._store_dataloader_outputs()

    def _finish_loaders_before(self, index: int) -> None:
        """Joins the merge for each loader that Lightning has skipped because it is empty on this rank."""
        if self.trainer.world_size == 1 or not self._is_sequential:
            return
        while self.loaders_finished < index:
            self._store_dataloader_outputs()
            if not self._logged_outputs[-1]:
                self._logged_outputs.pop()

    def on_run_end(self) -> Any:
        self._finish_loaders_before(self.num_dataloaders)
        return super().on_run_end()


class PredictionLoop(_PredictionLoop):
    """Predicts with the weights that the chain chooses."""

    def _on_predict_start(self) -> None:
        loop_strategy(self.trainer).begin_evaluation()
        super()._on_predict_start()

    def on_run_end(self) -> Any:
        loop_strategy(self.trainer).chain.after_batches()
        return super().on_run_end()


def extend_loops(trainer: pl.Trainer, strategy: LoopStrategy) -> None:
    """Gives the Trainer's loops the classes of this module, and has ``strategy`` prepare its loaders."""
    assert loop_strategy(trainer) is strategy
    prepare_loaders_with_strategy(trainer)
    epoch_loop = trainer.fit_loop.epoch_loop
    for loop, cls in (
        (trainer.fit_loop, FitLoop),
        (epoch_loop, EpochLoop),
        (epoch_loop._results, results.Results),
        (epoch_loop.automatic_optimization, Optimization),
        (epoch_loop.val_loop, EvaluationLoop),
        (trainer.validate_loop, EvaluationLoop),
        (trainer.test_loop, EvaluationLoop),
        (trainer.predict_loop, PredictionLoop),
    ):
        if not isinstance(loop, cls):
            extend(loop, cls)
