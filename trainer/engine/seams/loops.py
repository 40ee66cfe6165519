"""Lightning's loops, with what every chain needs added. The Trainer's own loop objects take these classes."""

from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loops import _EvaluationLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _DataFetcher

from trainer.engine.data.evaluation import EvaluationShard
from trainer.engine.seams import results
from trainer.engine.seams.trainer import is_accumulating


class EpochLoop(_TrainingEpochLoop):
    @property
    def strategy(self) -> Any:
        return self.trainer.strategy

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or not self.strategy.last_step_skipped:
            super().update_lr_schedulers(interval, update_plateau_schedulers)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        step = self.global_step
        super().advance(data_fetcher)
        connector = self.trainer._logger_connector
        if self.global_step > step and self.trainer.loggers and connector.should_update_logs:
            connector.log_metrics(self.strategy.health())

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        every, trainer = self.strategy.validate_every_n_steps, self.trainer
        stopping = trainer.should_stop and trainer.fit_loop._can_stop_early
        if stopping and self.strategy.exact_resume:
            return trainer.enable_validation and not is_accumulating(trainer)
        if every is not None:
            return (
                trainer.enable_validation and not is_accumulating(trainer) and self.global_step % every == 0
            )
        due = super()._should_check_val_fx(data_fetcher)
        by_clock = trainer._val_check_time_interval is not None
        return self.strategy.ranks.share(due) if by_clock else due


class EvaluationLoop(_EvaluationLoop):
    def _evaluation_step(self, batch: Any, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        assert self._combined_loader is not None
        shard = getattr(self._combined_loader.flattened[dataloader_idx], "chain_shard", None)
        if isinstance(shard, EvaluationShard) and self._is_sequential and shard.is_filler(batch_idx):
            with results.uncounted(self._results, self.trainer.lightning_module):
                super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)
        else:
            super()._evaluation_step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def _store_dataloader_outputs(self) -> None:
        strategy: Any = self.trainer.strategy
        if strategy.world_size > 1:
            results.merge_over_ranks(self._results, self.trainer, strategy.ranks, not strategy.is_stock)
        super()._store_dataloader_outputs()


def extend_loops(trainer: pl.Trainer) -> None:
    epoch_loop = trainer.fit_loop.epoch_loop
    if not isinstance(epoch_loop, EpochLoop):
        epoch_loop.__class__ = EpochLoop
    for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop.__class__ = EvaluationLoop
