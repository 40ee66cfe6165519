"""Lightning's fit loop, for asynchronous workers.

Every worker goes through every step of the run, in order. It trains on the steps that are assigned to it,
and only counts the others, which takes no time. So all workers see the same steps, epochs, learning rates
and validations, though not at the same moment. One waits for another only in a collective: a validation, a
checkpoint, or a *barrier* between two steps, which any worker can request in order to stop or to save.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature
from torchmetrics import Metric

from trainer.chain import Refused
from trainer.chain.asynchronous.dispatcher import Ask, Turn
from trainer.chain.asynchronous.exchange import AsyncChain
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.lightning import results
from trainer.engine.lightning.async_batches import WorkerBatches
from trainer.engine.lightning.internals import callbacks_of, method_disabled, validates_by_time
from trainer.engine.lightning.loops import EpochLoop
from trainer.engine.lightning.packages import extend
from trainer.engine.lightning.resume_epoch_loop import DataCursors, ExactEpochLoop
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop, make_exact


class AsyncEpochLoop(ExactEpochLoop):
    """Trains on this worker's steps, and counts those of the other workers."""

    assignment: Turn | None = None
    """The dispatcher's latest answer: this worker's next step, and the barriers before it."""
    at_barrier = False
    """Whether all workers are at a barrier after the latest batch, and so can use collectives."""
    wants_barrier = False
    wants_stop = False

    @property
    def fit(self) -> "AsyncFitLoop":
        return cast(AsyncFitLoop, self.trainer.fit_loop)

    @property
    def chain(self) -> AsyncChain:
        return cast(AsyncChain, self.strategy.chain)

    def is_mid_update(self) -> bool:
        # The chain's own count misses the batches of other workers.
        return self._should_accumulate()

    def data_cursors(self) -> DataCursors:
        return DataCursors([loader.cursor for loader in self.fit.loaders], self.batch_progress.current.ready)

    def run(self, data_fetcher: Any) -> None:
        training_step = self.trainer.lightning_module.training_step
        if is_param_in_hook_signature(training_step, "dataloader_iter", explicit=True):
            raise Refused(
                f"{self.chain.exchange_name} gives out the run's steps one batch at a time, so training_step "
                "cannot take dataloader_iter. Make it take a batch."
            )
        super().run(self.fit.worker_batches)  # type: ignore[arg-type]

    def on_run_start(self, data_fetcher: Any) -> None:
        fit = self.fit
        fit.worker_batches.begin_epoch()
        batches_done = self.batch_progress.current.ready
        if fit.resuming and batches_done:
            self.keep_logged_totals()
            if batches_done >= fit.max_batches:
                fit.end_epoch_here()
        if self.assignment is None:
            self.chain.begin_async(self.global_step)
            self.assignment = Turn(None, -1, [])
            self._update_assignment()

    def _broadcast_sigterm_tensor(self) -> None:
        """Does nothing, because a broadcast before each batch would make the workers synchronous."""

    def advance(self, data_fetcher: Any) -> None:
        if self.finishes_saved_batch:
            self._finish_saved_batch()
            return
        assert self.assignment is not None
        trainer = self.trainer
        step = self.global_step
        updates = self.chain.updates[0]
        was_stopping = trainer.should_stop
        self.at_barrier = False
        # Saving takes all workers, so checkpoint callbacks run below, where every worker calls them.
        checkpointers = callbacks_of(trainer, Checkpoint)
        with self.fit.without_collectives(), method_disabled(checkpointers, "on_train_batch_end"):
            if self.assignment.step == step:
                self._train_on_batch(data_fetcher)
            else:
                self._count_batch(data_fetcher)
        if trainer.should_stop and not was_stopping:
            # All workers must stop at the same step, so the request waits for a barrier.
            self.wants_stop = True
            trainer.should_stop = False
        if not self._should_accumulate():
            if self.global_step == step:
                self._count_step()
            # The update counts even if it overflowed, because the other workers cannot know that it did.
            self.chain.updates[0] = updates + 1
            self._update_assignment()
            self._join_barrier_if_due()
        for callback in checkpointers:
            # One that saves by time broadcasts the decision of rank 0, which is possible only at a barrier.
            if self.at_barrier or getattr(callback, "_train_time_interval", None) is None:
                callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.batch_idx)
            elif trainer.is_global_zero and _timed_save_is_due(callback):
                self.wants_barrier = True

    def _train_on_batch(self, data_fetcher: Any) -> None:
        self.chain.pull_weights()
        try:
            super().advance(data_fetcher)
        except StopIteration:
            raise Refused(
                f"on_train_batch_start returned -1, but under {self.chain.exchange_name} one worker cannot "
                "end the epoch for all. Use trainer.limit_train_batches."
            ) from None

    def _count_batch(self, data_fetcher: WorkerBatches) -> None:
        """Does what Lightning does around a batch, for one that another worker trains on."""
        trainer, progress = self.trainer, self.batch_progress
        self.fit.resuming = False
        self.saved = None
        self.step_before = self.global_step
        progress.is_last_batch = data_fetcher.done
        progress.increment_ready()
        progress.increment_started()
        if not self._should_accumulate():
            self._count_step()
        progress.increment_processed()
        self.update_lr_schedulers("step", update_plateau_schedulers=False)
        if self._num_ready_batches_reached():
            self.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        for callback in callbacks_of(trainer, BoundaryCallback):
            callback.on_train_batch_end(trainer, trainer.lightning_module, None, None, self.batch_idx)
        progress.increment_completed()
        # That is None until this worker has trained on a batch of the epoch.
        if trainer._logger_connector._first_loop_iter is not None:
            trainer._logger_connector.update_train_step_metrics()
        self.log_step_metrics(self.strategy.step_metrics)
        self.fit.pending = "validation"

    def _count_step(self) -> None:
        """Advances ``global_step`` without stepping the optimizer."""
        steps = self.automatic_optimization.optim_progress.optimizer.step
        steps.increment_ready()
        steps.increment_completed()
        self.chain.note_learning_rates()
        # Schedulers warn if they step before the optimizer has.
        self.trainer.optimizers[0]._opt_called = True  # type: ignore[attr-defined]

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # All workers must follow one schedule, so it advances after an overflow too.
        self.chain.last_step_skipped = False
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _update_assignment(self) -> None:
        """Asks the dispatcher for the next step, unless its last answer already covers ``global_step``."""
        assignment = self.assignment
        assert assignment is not None
        covered = assignment.known if assignment.step is None else assignment.step
        if covered < self.global_step:
            wants_barrier = self.wants_barrier or self.wants_stop or bool(self.strategy.deferred_saves)
            self.wants_barrier = False
            request = Ask(self.global_step, self._first_step_with_data(), wants_barrier)
            self.assignment = self.chain.next_step(request)

    def _first_step_with_data(self) -> int:
        """Returns the first step that this worker may take.

        In a run that is measured in epochs, a worker that has read its shard waits for the next epoch.
        """
        fit = self.fit
        if not fit.counts_epochs or fit.worker_batches.in_epoch < fit.worker_batches.length:
            return self.global_step
        batches_left = max(0, fit.max_batches - self.batch_progress.current.ready)
        return self.global_step + math.ceil(batches_left / self.trainer.accumulate_grad_batches)

    def _join_barrier_if_due(self) -> None:
        """At a requested barrier, and after the last step, carries out all requests to stop or save."""
        trainer, strategy = self.trainer, self.strategy
        assert self.assignment is not None
        is_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        is_last_step = self.reached_max_steps or (is_last_epoch and self._num_ready_batches_reached())
        self.at_barrier = is_last_step or self.global_step in self.assignment.meetings
        if not self.at_barrier:
            return
        requests = strategy.ranks.all_gather_object((self.wants_stop, strategy.deferred_saves))
        self.wants_barrier = self.wants_stop = False
        strategy.deferred_saves = []
        if any(stop for stop, _ in requests):
            trainer.should_stop = True
        for path, weights_only in dict.fromkeys(save for _, saves in requests for save in saves):
            trainer.save_checkpoint(path, weights_only=weights_only)

    def max_over_ranks(self, values: Sequence[float]) -> list[float] | None:
        if self.at_barrier:
            return super().max_over_ranks(values)
        if any(values):
            self.wants_barrier = True
        return None

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        if not validates_by_time(self.trainer) or self.at_barrier or self.trainer.should_stop:
            return super()._should_check_val_fx(data_fetcher)
        # The workers can agree on the time only at a barrier.
        if super(EpochLoop, self)._should_check_val_fx(data_fetcher):
            self.wants_barrier = True
        return False


class AsyncFitLoop(ExactFitLoop):
    """A fit loop in which an epoch has as many batches as all workers' shards have together."""

    epoch_loop: AsyncEpochLoop
    worker_batches: WorkerBatches
    total_length: float = 0
    _metrics: Sequence[Metric] = ()

    @property
    def counts_epochs(self) -> bool:
        """Whether the run's length is given in epochs, and not in steps."""
        return self.max_steps < 0 and self.max_epochs != -1

    def clear_position(self) -> None:
        super().clear_position()
        self.worker_batches = WorkerBatches(self)
        loop = self.epoch_loop
        loop.assignment = None
        loop.at_barrier = loop.wants_barrier = loop.wants_stop = False

    def setup_data(self) -> None:
        previous_loader = self._combined_loader
        super().setup_data()
        if self._combined_loader is previous_loader:
            return
        total = sum(self.strategy.ranks.all_gather_object(self.loader_length()))
        self.max_batches = self.total_length = total
        if total == math.inf and self.counts_epochs:
            raise Refused(
                f"{self.strategy.chain.exchange_name} cannot count epochs of data that has no length, since "
                "each worker reads its own again and again. Set trainer.max_steps or limit_train_batches."
            )
        trainer = self.trainer
        if 0 < total < math.inf and trainer.val_check_batch and isinstance(trainer.val_check_interval, float):
            trainer.val_check_batch = max(1, int(total * trainer.val_check_interval))

    def reset(self) -> None:
        self.max_batches = self.total_length
        super().reset()

    def on_advance_start(self) -> None:
        super().on_advance_start()
        self._metrics = list(results.find_metrics(self.trainer).values())

    def on_advance_end(self) -> None:
        # Each worker computes what its own batches logged, because the others may have had no batch.
        with self.without_collectives():
            for _, result in self.epoch_loop._results.valid_items():
                if result.meta.on_epoch and result._computed is None:
                    result.compute()
        super().on_advance_end()

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Keeps Lightning and torchmetrics from waiting for the other workers."""
        originals = [metric.distributed_available_fn for metric in self._metrics]
        for metric in self._metrics:
            metric.distributed_available_fn = _never
        try:
            with self.strategy.ranks.without_collectives():
                yield
        finally:
            for metric, original in zip(self._metrics, originals, strict=True):
                metric.distributed_available_fn = original
                # A value that was cached meanwhile covers this worker only.
                metric._computed = None

    def position(self) -> dict[str, Any]:
        position = super().position()
        # A worker's pass over its data does not end with the run's epoch.
        position["loaders"] = [loader.position(loader.cursor) for loader in self.loaders]
        position["own_batches"] = self.worker_batches.state_dict()
        return position

    def return_to(self, position: dict[str, Any]) -> bool:
        # In a synchronous run's checkpoint, every rank has read as many batches as the epoch has had.
        synchronous = {"in_round": position["fetched"], "in_epoch": position["fetched"]}
        self.worker_batches.load_state_dict(position.get("own_batches", synchronous))
        return super().return_to(position)

    def recount_batches(self, batches_left: int) -> None:
        # The epoch's batch counter belongs to the whole run, and stays. The loaders know where they are.
        self.worker_batches.in_round = 0


def _timed_save_is_due(callback: Checkpoint) -> bool:
    """Whether a checkpoint callback's ``train_time_interval`` has passed since it last saved."""
    interval = getattr(callback, "_train_time_interval", None)
    since = getattr(callback, "_last_time_checked", None)
    if interval is None or since is None:
        return False
    return time.monotonic() - since >= interval.total_seconds()


def _never() -> bool:
    # Not a lambda, so that a metric can be pickled meanwhile.
    return False


def make_async(trainer: pl.Trainer) -> None:
    """Gives the Trainer's fit loop and epoch loop the classes for asynchronous training."""
    loop = make_exact(trainer)
    extend(loop, AsyncFitLoop)
    extend(loop.epoch_loop, AsyncEpochLoop)
    loop.clear_position()
