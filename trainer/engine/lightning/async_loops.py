"""Lightning's fit loop, for workers that go at their own pace.

Every worker goes through every step of the run, in order. It trains on the steps that it is given, and only
counts the others, which takes no time. So all see the same steps, epochs, rates and validations, though not
at the same moment, and one waits for another only in a collective: a validation, a checkpoint, or a meeting
that some worker has called.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loops import _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _DataLoaderIterDataFetcher
from torchmetrics import Metric

from trainer.chain import Refused
from trainer.chain.asynchronous.dispatcher import Ask, Turn
from trainer.chain.asynchronous.exchange import AsyncChain
from trainer.engine.lightning import results
from trainer.engine.lightning.async_batches import WorkerBatches
from trainer.engine.lightning.resume_epoch_loop import ExactEpochLoop
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop, _length_of, make_exact


class AsyncEpochLoop(ExactEpochLoop):
    turn: Turn | None = None
    met = False
    """Whether the workers are in a meeting, after the latest batch."""
    wants_meeting = wants_stop = False

    @property
    def fit(self) -> "AsyncFitLoop":
        return self.trainer.fit_loop  # type: ignore[return-value]

    @property
    def chain(self) -> AsyncChain:
        return cast(AsyncChain, self.strategy.chain)

    @property
    def _exchange_name(self) -> str:
        return self.chain.exchange_name

    @property
    def done(self) -> bool:
        if self.fit.resuming and self.fit.owed != "batch":
            return self.fit.owed == "epoch_end"
        waits = self._should_accumulate() and not self._is_training_done
        return not waits and _TrainingEpochLoop.done.fget(self)  # type: ignore[attr-defined]

    def data_place(self) -> dict[str, Any]:
        marks = [loader.mark for loader in self.fit.loaders]
        return {"marks": marks, "fetched": self.batch_progress.current.ready}

    def run(self, data_fetcher: Any) -> None:
        if isinstance(data_fetcher, _DataLoaderIterDataFetcher):
            raise Refused(
                f"{self._exchange_name} gives out the run's steps one batch at a time, so training_step "
                "cannot take dataloader_iter. Make it take a batch."
            )
        super().run(self.fit.own_batches)  # type: ignore[arg-type]

    def on_run_start(self, data_fetcher: Any) -> None:
        fit, progress = self.fit, self.batch_progress
        fit.own_batches.begin_epoch()
        if fit.resuming and progress.current.ready:
            self.trainer._logger_connector._first_loop_iter = False
            if progress.current.ready >= fit.max_batches:
                fit.end_epoch_here()
        if self.turn is None:
            self.chain.begin_async(self.global_step)
            self.turn = Turn(None, -1, [])
            self._look_ahead()

    def _broadcast_sigterm_tensor(self) -> None:
        """It would keep the workers in step."""

    def advance(self, data_fetcher: Any) -> None:
        fit, trainer, chain = self.fit, self.trainer, self.chain
        if fit.resuming and fit.owed != "batch":
            self._finish_saved_batch()
            return
        assert self.turn is not None
        step, updates, stopping, self.met = self.global_step, chain.updates[0], trainer.should_stop, False
        with fit.alone(), _without_checkpoints(trainer) as checkpointers:
            if self.turn.step == step:
                self._make_batch(data_fetcher)
            else:
                self._count_batch(data_fetcher)
        if trainer.should_stop and not stopping:
            self.wants_stop, trainer.should_stop = True, False
        if not self._should_accumulate():
            if self.global_step == step:
                self._count_step()
            # The others cannot know that this worker's step overflowed.
            chain.updates[0] = updates + 1
            self._look_ahead()
            self._meet_if_called()
        for callback in checkpointers:
            if self.met or not self._goes_by_clock(callback):
                callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.batch_idx)

    def _make_batch(self, data_fetcher: Any) -> None:
        self.chain.pull_weights()
        try:
            super().advance(data_fetcher)
        except StopIteration:
            raise Refused(
                f"on_train_batch_start returned -1, but under {self._exchange_name} one worker cannot end "
                "the epoch for all. Use trainer.limit_train_batches."
            ) from None

    def _count_batch(self, data_fetcher: WorkerBatches) -> None:
        """What Lightning does around a batch, for one that another worker trains on."""
        fit, trainer, progress = self.fit, self.trainer, self.batch_progress
        fit.resuming, self.saved, self.step_before = False, None, self.global_step
        progress.is_last_batch = data_fetcher.done
        progress.increment_ready()
        progress.increment_started()
        if not self._should_accumulate():
            self._count_step()
        progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        for callback in fit.boundary_callbacks:
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.batch_idx)
        progress.increment_completed()
        if trainer._logger_connector._first_loop_iter is not None:
            trainer._logger_connector.update_train_step_metrics()
        self.log_health(self.strategy.step_metrics)
        fit.owed = "validation"

    def _count_step(self) -> None:
        steps = self.automatic_optimization.optim_progress.optimizer.step
        steps.increment_ready()
        steps.increment_completed()
        self.chain.note_learning_rates()
        # Schedulers warn if they step before the optimizer has.
        self.trainer.optimizers[0]._opt_called = True  # type: ignore[attr-defined]

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        self.chain.last_step_skipped = False
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _look_ahead(self) -> None:
        """Learns whose the next step is, and whether a meeting comes before it."""
        turn, place = self.turn, self.global_step
        assert turn is not None
        if (turn.known if turn.step is None else turn.step) < place:
            wants = self.wants_meeting or self.wants_stop or bool(self.strategy.deferred_saves)
            self.wants_meeting = False
            self.turn = self.chain.next_step(Ask(place, self._first_step_with_data(), wants))

    def _first_step_with_data(self) -> int:
        """In a run that is measured in epochs, each worker reads its share once an epoch."""
        fit = self.fit
        if not fit.counts_epochs or fit.own_batches.in_epoch < fit.own_length:
            return self.global_step
        left = max(0, fit.max_batches - self.batch_progress.current.ready)
        return self.global_step + math.ceil(left / self.trainer.accumulate_grad_batches)

    def _meet_if_called(self) -> None:
        trainer, strategy = self.trainer, self.strategy
        assert self.turn is not None
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        final = 0 <= self.max_steps <= self.global_step or (last_epoch and self._num_ready_batches_reached())
        self.met = final or self.global_step in self.turn.meetings
        if not self.met:
            return
        wishes = strategy.ranks.all_gather_object((self.wants_stop, strategy.deferred_saves))
        self.wants_meeting, self.wants_stop, strategy.deferred_saves = False, False, []
        trainer.should_stop |= any(stop for stop, _ in wishes)
        for path, weights_only in dict.fromkeys(save for _, saves in wishes for save in saves):
            trainer.save_checkpoint(path, weights_only=weights_only)

    def _goes_by_clock(self, callback: Checkpoint) -> bool:
        """Such a callback asks the first rank for the time, and so runs in meetings only."""
        interval = getattr(callback, "_train_time_interval", None)
        if interval is not None and self.trainer.is_global_zero:
            since = getattr(callback, "_last_time_checked", None)
            self.wants_meeting |= since is not None and time.monotonic() - since >= interval.total_seconds()
        return interval is not None

    def agree(self, values: Sequence[float]) -> list[float] | None:
        if self.met:
            return super().agree(values)
        self.wants_meeting |= any(values)
        return None

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        trainer: Any = self.trainer
        if trainer._val_check_time_interval is None or self.met or trainer.should_stop:
            return super()._should_check_val_fx(data_fetcher)
        self.wants_meeting |= _TrainingEpochLoop._should_check_val_fx(self, data_fetcher)
        return False


class AsyncFitLoop(ExactFitLoop):
    """An epoch has as many batches as the workers' shares of the data have together."""

    epoch_loop: AsyncEpochLoop
    own_batches: WorkerBatches
    own_length: float = 0
    total_length: float = 0
    _metrics: Sequence[Metric] = ()

    @property
    def counts_epochs(self) -> bool:
        return self.max_steps < 0 and self.max_epochs != -1

    def start_afresh(self) -> None:
        super().start_afresh()
        self.own_batches, loop = WorkerBatches(self), self.epoch_loop
        loop.turn, loop.met, loop.wants_meeting, loop.wants_stop = None, False, False, False

    def setup_data(self) -> None:
        before, trainer = self._combined_loader, self.trainer
        super().setup_data()
        if self._combined_loader is before:
            return
        self.own_length = _length_of(self._combined_loader)
        total = sum(self.strategy.ranks.all_gather_object(self.own_length))
        self.max_batches = self.total_length = total
        if total == math.inf and self.counts_epochs:
            raise Refused(
                f"{self.strategy.chain.exchange_name} cannot count epochs of data that has no length, since "
                "each worker reads its own again and again. Set trainer.max_steps or limit_train_batches."
            )
        if 0 < total < math.inf and trainer.val_check_batch and isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(total * trainer.val_check_interval))

    def reset(self) -> None:
        self.max_batches = self.total_length
        super().reset()

    def on_advance_end(self) -> None:
        with self.alone():
            # What the epoch's batches logged is computed without the others, who may have had no batch.
            for _, result in self.epoch_loop._results.valid_items():
                if result.meta.on_epoch and result._computed is None:
                    result.compute()
        super().on_advance_end()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps Lightning and torchmetrics from waiting for the other workers."""
        before = [metric.distributed_available_fn for metric in self._metrics]
        for metric in self._metrics:
            metric.distributed_available_fn = _never
        try:
            with self.strategy.ranks.without_collectives():
                yield
        finally:
            for metric, available in zip(self._metrics, before, strict=True):
                metric.distributed_available_fn, metric._computed = available, None

    def on_advance_start(self) -> None:
        super().on_advance_start()
        self._metrics = list(results._metrics(self.trainer).values())

    def position(self) -> dict[str, Any]:
        position = super().position()
        position["loaders"] = [loader.position(loader.mark) for loader in self.loaders]
        return position | {"own_batches": self.own_batches.state_dict()}

    def return_to(self, position: dict[str, Any]) -> bool:
        read = dict.fromkeys(("in_round", "in_epoch"), position["fetched"])
        vars(self.own_batches).update(position.get("own_batches", read))
        return super().return_to(position)

    def move_in_epoch(self, batches_left: int) -> None:
        """A worker's data goes on from its place. The epoch's count is the run's, and stays."""
        self.own_batches.in_round = 0


@contextmanager
def _without_checkpoints(trainer: Any) -> Iterator[list[Checkpoint]]:
    """Saving takes all workers, so these callbacks must not run on one alone."""
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, Checkpoint)]
    for callback in callbacks:
        vars(callback)["on_train_batch_end"] = lambda *args, **kwargs: None
    try:
        yield callbacks
    finally:
        for callback in callbacks:
            del vars(callback)["on_train_batch_end"]


def _never() -> bool:
    return False


def make_async(trainer: pl.Trainer) -> None:
    loop: Any = make_exact(trainer)
    loop.__class__, loop.epoch_loop.__class__ = AsyncFitLoop, AsyncEpochLoop
    loop.start_afresh()
