"""Lightning's fit loops, made to continue from exactly where a checkpoint was taken.

Lightning guesses that place from its counters. Here a checkpoint records it, as the first piece of
work still owed, and a resumed run does that work through Lightning's own methods.
"""

from typing import Any, Literal

import pytorch_lightning as pl
from pytorch_lightning.loops import _FitLoop, _Loop
from pytorch_lightning.loops.fetchers import _DataFetcher
from pytorch_lightning.trainer import call
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer.chain import randomness
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.data.resumable import ResumableLoader
from trainer.engine.seams import results
from trainer.engine.seams.loops import EpochLoop
from trainer.engine.seams.trainer import is_accumulating

Owed = Literal["batch_end", "validation", "schedulers", "batch", "epoch_end", "epoch"]


class ExactEpochLoop(EpochLoop):
    @property
    def fit(self) -> "ExactFitLoop":
        assert isinstance(self.trainer.fit_loop, ExactFitLoop)
        return self.trainer.fit_loop

    @property
    def done(self) -> bool:
        if self.fit.resuming and self.fit.owed != "batch":
            return self.fit.owed == "epoch_end"
        # A request to stop waits for the update that is under way.
        waits = self.strategy.chain.window.count > 0 and not self._is_training_done
        return not waits and super().done

    def reset(self) -> None:
        if not self.fit.resuming:
            super().reset()

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        if not self.fit.resuming:
            for loader in self.fit.loaders:
                loader.begin_epoch(self.trainer.current_epoch)
        if not (self.fit.resuming and self._num_ready_batches_reached()):
            iter(data_fetcher)
        data_fetcher.fetched += self.batch_progress.current.ready
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        self.fit.reseed("batch")

    def _broadcast_sigterm_tensor(self) -> None:
        if not self.fit.boundary_callbacks:
            super()._broadcast_sigterm_tensor()

    def advance(self, data_fetcher: _DataFetcher) -> None:
        fit = self.fit
        if fit.resuming and fit.owed != "batch":
            self._finish_saved_batch()
            return
        fit.resuming, fit.owed = False, "batch"
        super().advance(data_fetcher)
        fit.owed = "validation"
        fit.save_again()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # This is the last thing that Lightning does before the hooks at a batch's end.
        if not update_plateau_schedulers:
            self.fit.owed = "batch_end"
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _finish_saved_batch(self) -> None:
        connector = self.trainer._logger_connector
        connector._first_loop_iter = False
        if self.fit.owed == "batch_end":
            self.batch_progress.increment_completed()
            connector.update_train_step_metrics()
        self._skip_next_val = self.fit.owed == "schedulers"
        self.fit.resuming = False

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        self.fit.reseed("validation")
        self.fit.owed = "schedulers"
        super().on_advance_end(data_fetcher)
        self.fit.owed = "batch"
        if not self._num_ready_batches_reached() and not is_accumulating(self.trainer):
            self.fit.at_boundary()


class ExactFitLoop(_FitLoop):
    owed: Owed = "epoch"
    resuming = False
    """Whether the epoch under way began in the run that wrote the checkpoint."""
    cut: dict[str, Any] | None = None
    """The position where a stop cut the epoch short. Lightning goes on to count that epoch as finished."""
    early_saves: tuple[str, ...] = ()

    @property
    def strategy(self) -> Any:
        return self.trainer.strategy

    @property
    def loaders(self) -> list[ResumableLoader]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def boundary_callbacks(self) -> list[BoundaryCallback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, BoundaryCallback)]

    @property
    def unused_batches(self) -> int:
        """Batches that Lightning has fetched ahead."""
        return len(getattr(self._data_fetcher, "batches", ()))

    @property
    def done(self) -> bool:
        return not self._owes_work() and super().done

    def _owes_work(self) -> bool:
        return self.resuming and (self.owed != "batch" or self.epoch_loop._num_ready_batches_reached())

    def reseed(self, moment: str) -> None:
        """Randomness follows from the position, so there is none to save, and validation uses none up."""
        position = self.trainer.current_epoch if moment == "epoch" else self.epoch_loop.total_batch_idx
        seed = randomness.derive(self.strategy.seed, self.trainer.global_rank, moment, position)
        randomness.reseed(seed, device=self.strategy.root_device)

    def at_boundary(self) -> None:
        for callback in self.boundary_callbacks:
            callback.on_boundary(self.trainer)

    def run(self) -> None:
        self.owed, self.resuming, self.cut = "epoch", False, None
        self.strategy.continuation.before_fit()
        super().run()

    def setup_data(self) -> None:
        before = self._combined_loader
        super().setup_data()
        if self._combined_loader is not before:
            for number, loader in enumerate(self.loaders):
                loader.number = number

    def on_advance_start(self) -> None:
        if self.resuming:
            # The hooks may set things that no checkpoint holds, such as an annealed temperature.
            self._set_epoch_progress(started=False)
        self.reseed("epoch")
        super().on_advance_start()
        self.strategy.continuation.after_epoch_start()
        if not self.resuming:
            self.owed = "batch"

    def _set_epoch_progress(self, started: bool) -> None:
        for tracker in (self.epoch_progress.total, self.epoch_progress.current):
            counter: Any = tracker
            counter.processed = counter.completed
            counter.ready = counter.started = counter.completed + started

    def on_advance_end(self) -> None:
        hooks_done = self.resuming and self.owed == "epoch_end"
        self.resuming = False
        if not self.epoch_loop._num_ready_batches_reached() and super().done:
            self.cut = self.position()
        self.owed = "epoch_end"
        if hooks_done:
            self._finish_saved_epoch()
        else:
            self.reseed("epoch end")
            super().on_advance_end()
        self.owed = "epoch"
        if self.cut is None:
            self.at_boundary()

    def _finish_saved_epoch(self) -> None:
        """The part of ``on_advance_end`` that follows its hooks."""
        connector = self.trainer._logger_connector
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()
        connector.on_epoch_end()
        if self.epoch_loop._num_ready_batches_reached():
            self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        self.epoch_loop._batches_that_stepped -= 1
        connector.update_train_epoch_metrics()
        self.epoch_loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()

    def note_save(self, path: str) -> None:
        if self.owed == "batch_end" and is_overridden("on_train_batch_end", self.trainer.lightning_module):
            self.early_saves += (path,)

    def save_again(self) -> None:
        """Callbacks save before the module's own ``on_train_batch_end``, which may move weights."""
        paths, self.early_saves = self.early_saves, ()
        for path in paths:
            self.trainer.save_checkpoint(path, weights_only=False)

    def position(self) -> dict[str, Any]:
        """This rank's place in the run."""
        if self.cut is not None:
            return self.cut
        over = self.owed in ("epoch_end", "epoch") or self.epoch_loop._num_ready_batches_reached()
        return {
            "owed": self.owed,
            "loop": self.state_dict(),
            "reloaded": self._last_train_dl_reload_epoch,
            "skipped": self.strategy.last_step_skipped,
            "results": results.save_training_results(self.trainer),
            "loaders": [loader.position(self.unused_batches, over) for loader in self.loaders],
        }

    def load_counters(self, position: dict[str, Any]) -> None:
        self.load_state_dict(position["loop"])
        self.owed, self.resuming = position["owed"], position["owed"] != "epoch"
        self._set_epoch_progress(started=self.resuming)
        self.forget_restart()
        self.epoch_loop.val_loop.batch_progress.reset_on_run()

    def forget_restart(self) -> None:
        _Loop.restarting.fset(self, False)  # type: ignore[attr-defined]
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()

    def keep_reload_rhythm(self, position: dict[str, Any]) -> None:
        self._last_train_dl_reload_epoch = position["reloaded"]

    def move_in_epoch(self, batches_left: int) -> None:
        """Counts the epoch in batches of a new size."""
        progress = self.epoch_loop.batch_progress
        length = max(len(loader) for loader in self.loaders)  # type: ignore[arg-type]
        counter: Any = progress.current
        shift = length - batches_left - counter.ready
        counter.increment_by(shift)
        progress.is_last_batch = counter.ready >= self.max_batches

    def end_epoch_here(self) -> None:
        self.epoch_loop.batch_progress.is_last_batch = True

    def restore_callbacks(self, checkpoint: dict[str, Any]) -> None:
        call._call_callbacks_load_state_dict(self.trainer, checkpoint)


def make_exact(trainer: pl.Trainer) -> ExactFitLoop:
    loop: Any = trainer.fit_loop
    loop.__class__, loop.epoch_loop.__class__ = ExactFitLoop, ExactEpochLoop
    return loop
