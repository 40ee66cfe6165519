"""Lightning's fit loop, extended to continue from exactly where a checkpoint was taken.

Lightning infers that point from its counters. Here a checkpoint records it as the pending ``Stage``, and a
resumed run does the work of that stage through Lightning's own methods.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import pytorch_lightning as pl
from pytorch_lightning.loops.fetchers import _DataFetcher

from trainer.chain import randomness
from trainer.chain.distributed.mesh import DATA_AXES
from trainer.chain.seeds import derive
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.checkpoint.files.remote import location
from trainer.engine.data.base import ResumableLoader
from trainer.engine.lightning import results
from trainer.engine.lightning.internals import callbacks_of
from trainer.engine.lightning.loops import EpochLoop, FitLoop
from trainer.engine.lightning.packages import extend
from trainer.engine.lightning.protocols import LoopStrategy, ResumeHooks, loop_strategy
from trainer.engine.lightning.resume_epoch_loop import ExactEpochLoop, ExactValidationLoop, Stage
from trainer.engine.lightning.running_hook import RunningHook


class ExactFitLoop(FitLoop):
    """Knows at every moment how far the run has come, and can return to such a position."""

    epoch_loop: ExactEpochLoop
    running_hook: RunningHook
    pending: Stage = "epoch"
    """What a run that is resumed from this moment has to do first."""
    resuming = False
    """Whether the run is still returning into the epoch that the checkpoint interrupted."""
    fetched = 0
    """The number of batches that the checkpoint's run had taken from the loaders in that epoch."""
    only_end_hooks_left = False
    """Whether the run has nothing left to train, but has yet to run the hooks that end it."""
    _early_saves: tuple[str, ...] = ()

    @property
    def strategy(self) -> LoopStrategy:
        return loop_strategy(self.trainer)

    @property
    def resume_state(self) -> ResumeHooks:
        assert self.strategy.resume_state is not None
        return self.strategy.resume_state

    @property
    def loaders(self) -> list[ResumableLoader]:
        """The training loaders, once they are built."""
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def data_fetcher(self) -> _DataFetcher | None:
        return self._data_fetcher

    @property
    def share(self) -> float:
        """The size of this rank's current batch, relative to the mean over the ranks."""
        cursors = self.epoch_loop.data_cursors().cursors
        if len(cursors) != 1 or cursors[0] is None:
            return 1.0
        return cursors[0].get("share", 1.0)

    @property
    def done(self) -> bool:
        # A checkpoint from the last step may leave a validation, or the end of the epoch, to be done.
        if self.resuming and (
            self.only_end_hooks_left
            or self.pending != "batch"
            or self.epoch_loop._num_ready_batches_reached()
        ):
            return False
        return super().done

    @property
    def skip(self) -> bool:
        return not self.only_end_hooks_left and super().skip

    def reseed(self, purpose: str, *position: int) -> None:
        """Seeds the global generators from the run's seed, the data-parallel rank and the arguments.

        So there is no random state to save, and a validation does not change the random numbers of training.
        """
        seed = derive(self.strategy.seed, self.strategy.ranks.rank, purpose, position)
        randomness.reseed(seed, device=self.trainer.strategy.root_device)

    def at_boundary(self) -> None:
        """Runs what may only happen between updates: the boundary callbacks and the signal handlers."""
        for callback in callbacks_of(self.trainer, BoundaryCallback):
            callback.on_boundary(self.trainer)
        self.strategy.deliver_signals()

    # Running

    def run(self) -> None:
        self.clear_position()
        self.resume_state.before_fit()
        if any(loader.length is None for loader in self.loaders):
            # This replaces the estimate of setup_data.
            self.max_batches = self.loader_length()
        with self.running_hook.watching():
            super().run()

    def clear_position(self) -> None:
        """Forgets the position of any earlier fit by the same Trainer."""
        self.pending = "epoch"
        self.resuming = False
        self.fetched = 0
        self.only_end_hooks_left = False
        self._early_saves = ()
        self.epoch_loop.saved = None
        self.epoch_loop.before_batch = None
        self.epoch_loop.val_loop.state_at_start = None

    def loader_length(self) -> float:
        """Returns the number of batches in one pass over this rank's loaders, or infinity if unknown."""
        assert self._combined_loader is not None
        try:
            return len(self._combined_loader)
        except TypeError:
            return math.inf

    def setup_data(self) -> None:
        if self._combined_loader is not None and not self._needs_reload(self._last_train_dl_reload_epoch):
            return
        with randomness.preserved():
            # The seed is the same on every rank, as a random split needs.
            randomness.reseed(derive(self.strategy.seed, "data", self.trainer.current_epoch))
            super().setup_data()
        limits = getattr(self._combined_loader, "limits", None) or ()
        for number, (loader, limit) in enumerate(zip(self.loaders, limits, strict=True)):
            loader.number = number
            loader.limit = limit
        if self.strategy.mesh.splits_model:
            self._synchronize_loader_generators()
        if self.strategy.resume_state is None and len(self.loaders) == 1 and self.max_batches == math.inf:
            # Until the loop runs, the count only serves to estimate the length of a schedule.
            self.max_batches = self.loaders[0].estimate or self.max_batches

    def _synchronize_loader_generators(self) -> None:
        """Makes the ranks that split one model read the same batches, even if the user seeded nothing."""
        mesh = self.strategy.mesh
        replica = mesh[tuple(axis for axis in mesh.shape if axis not in DATA_AXES)]
        for loader in self.loaders:
            generators = [*loader.generators(), *randomness.generators_in(loader.given)]
            states = replica.broadcast_object([randomness.get_state(generator) for generator in generators])
            for generator, state in zip(generators, states, strict=False):
                randomness.set_state(generator, state)

    def _needs_reload(self, built_in_epoch: float) -> bool:
        """Whether this epoch needs new training loaders, given the epoch in which they were last built."""
        every = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return bool(every) and self.trainer.current_epoch - built_in_epoch >= every

    def on_advance_start(self) -> None:
        if self.resuming:
            # The epoch's hooks run again: they may set what no checkpoint holds, such as a temperature.
            self._set_epoch_progress(started=False)
        else:
            self.epoch_loop.saved = None
            self._finish_loading_loaders()
        self.setup_data()
        self.resume_state.take_fingerprint()
        self.reseed("epoch", self.trainer.current_epoch)
        with self.resume_state.starting_epoch():
            super().on_advance_start()
        # A position from inside the epoch already includes what those hooks did to the loaders.
        self._finish_loading_loaders()
        if not self.resuming:
            self.pending = "batch"

    def _finish_loading_loaders(self) -> None:
        for loader in self.loaders:
            loader.finish_load()

    def _epoch_counters(self) -> tuple[Any, Any]:
        # Lightning declares these with a base class that lacks two of their counters.
        return self.epoch_progress.total, self.epoch_progress.current

    def _set_epoch_progress(self, started: bool) -> None:
        """Sets the epoch counters to just before, or just after, the start of the first incomplete epoch."""
        for counter in self._epoch_counters():
            counter.processed = counter.completed
            counter.ready = counter.started = counter.completed + int(started)

    def on_advance_end(self) -> None:
        loop = self.epoch_loop
        hooks_done = self.resuming and self.pending == "epoch_end"
        stopped_mid_epoch = not hooks_done and not loop._num_ready_batches_reached() and loop.done
        if stopped_mid_epoch:
            # Lightning goes on to end the epoch, but a longer run would not have.
            self.resume_state.note_stop()
        self.resuming = False
        self.pending = "epoch_end"
        self.strategy.chain.window.reset()
        if hooks_done:
            self._finish_saved_epoch()
        else:
            self.reseed("epoch end", self.total_batch_idx)
            super().on_advance_end()
        self.pending = "epoch"
        self.rewrite_early_saves()
        if not stopped_mid_epoch:
            self.at_boundary()

    def _finish_saved_epoch(self) -> None:
        """Does the part of Lightning's ``on_advance_end`` that follows its hooks."""
        connector = self.trainer._logger_connector
        connector.epoch_end_reached()
        self.epoch_progress.increment_processed()
        connector.on_epoch_end()
        if self.epoch_loop._num_ready_batches_reached():
            self.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        # The epoch's metrics are logged under its last step.
        self.epoch_loop._batches_that_stepped -= 1
        connector.update_train_epoch_metrics()
        self.epoch_loop._batches_that_stepped += 1
        self.epoch_progress.increment_completed()

    def on_run_end(self) -> None:
        with self.resume_state.ending():
            super().on_run_end()

    def teardown(self) -> None:
        # Lightning drops the fetcher, but a checkpoint may still be saved after the fit.
        self.fetched = self.epoch_loop.data_cursors().fetched
        super().teardown()
        for loader in self.loaders:
            loader.close()

    # Saving

    def note_save(self, path: str) -> bool:
        """Returns whether hooks that may change the state follow this save. If so, it is repeated later."""
        early = self.running_hook.hooks_follow()
        if early:
            self._early_saves += (path,)
        return early

    def rewrite_early_saves(self) -> None:
        """Writes again the checkpoints that were saved before the last hook, unless they were deleted."""
        paths, self._early_saves = self._early_saves, ()
        for path in dict.fromkeys(paths):
            if self.strategy.world.broadcast_object(location(path).exists()):
                self.trainer.save_checkpoint(path, weights_only=False)

    def position(self) -> dict[str, Any]:
        """Returns this rank's position in the run, for a checkpoint.

        Checkpoints fix its keys. ``owed`` is the pending stage, ``disturbed`` says that a training step was
        interrupted, ``health`` holds the chain's metrics that are yet to be logged, and ``reloaded`` is the
        epoch in which the loaders were built.
        """
        loop = self.epoch_loop
        counters = self.state_dict()
        in_training_step = False
        if loop.before_batch is not None:
            # A batch is under way, which a resumed run does again.
            data = loop.before_batch
            progress = counters["epoch_loop.batch_progress"]
            in_training_step = progress["total"]["started"] > progress["total"]["processed"]
            progress["is_last_batch"] = False
            for counter in (progress["total"], progress["current"]):
                counter["ready"] = counter["started"] = counter["processed"]
            data_is_over = False
        else:
            data = loop.data_cursors()
            data_is_over = loop._num_ready_batches_reached()
        if self.pending in ("epoch_end", "epoch"):
            data_is_over = True

        logged = results.save_training_results(self.trainer)
        before_validation = loop.val_loop.state_at_start
        if before_validation is None:
            validation = loop.val_loop.lasting_state()
        else:
            validation = before_validation["lasting"]
            logged["metrics"] = before_validation["metrics"]
        return {
            "owed": self.pending,
            "loop": counters,
            "disturbed": in_training_step,
            "accumulating": loop._should_accumulate(),
            "step_before": loop.step_before,
            "fetched": data.fetched,
            "reloaded": self._last_train_dl_reload_epoch,
            "skipped": self.strategy.chain.last_step_skipped,
            "health": self.strategy.step_metrics() if self.pending == "batch_end" else {},
            "results": logged,
            "validation": validation,
            "loaders": [
                loader.position(None if data_is_over else cursor)
                for loader, cursor in zip(self.loaders, data.cursors, strict=True)
            ],
        }

    def training_modes(self) -> dict[str, bool]:
        """Returns, by name, whether each module is in training mode while no validation runs."""
        modes = {name: module.training for name, module in self.trainer.lightning_module.named_modules()}
        if self.trainer.validating:
            modes.update(self.epoch_loop.val_loop._module_mode.mode)
        return modes

    # Resuming

    def skip_sanity_check(self) -> None:
        """Skips the sanity check. The run has had one, and a second could change the module's state."""
        self.epoch_loop.val_loop.restarting = True

    def begin_new_epoch(self) -> None:
        """Resumes a checkpoint that has no position. An epoch whose last hooks had begun counts as done."""
        for counter in self._epoch_counters():
            counter.completed = counter.processed
        self._set_epoch_progress(started=False)

    def return_to(self, position: dict[str, Any]) -> bool:
        """Sets the counters to ``position`` and builds the loaders, without moving them.

        Returns:
            Whether they stand for the saved run's loaders. They do not if the next epoch reloads them.
        """
        self.load_state_dict(position["loop"])
        self.disable_restart_logic()
        self.pending = position["owed"]
        self.resuming = self.pending != "epoch"
        self.fetched = position["fetched"]
        self._set_epoch_progress(started=self.resuming)
        self.epoch_loop.saved = position
        self.epoch_loop.step_before = position["step_before"]
        built_in_epoch = max(0, position["reloaded"])
        same_loaders = self.resuming or not self._needs_reload(built_in_epoch)
        with self.as_in_epoch(built_in_epoch if same_loaders else self.trainer.current_epoch):
            self.setup_data()
        with self.as_in_epoch(max(0, position["validation"]["reloaded"])):
            self.epoch_loop.val_loop.return_to(position["validation"], self.loader_generator_ids)
        return same_loaders

    @property
    def loader_generator_ids(self) -> set[int]:
        """The ids of the generators that the loaders restore, some by replaying from their first state."""
        return {id(generator) for loader in self.loaders for generator in loader.generators()}

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        """Makes ``trainer.current_epoch`` report ``epoch`` for the duration."""
        counter = self.epoch_progress.current
        present = counter.completed
        counter.completed = epoch
        try:
            yield
        finally:
            counter.completed = present

    def disable_restart_logic(self) -> None:
        """Clears Lightning's ``restarting`` flags, so that it does not adjust the counters itself."""
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()

    def recount_batches(self, batches_left: int) -> None:
        """After a change of the batch size, sets the epoch's batch counter to leave ``batches_left``."""
        progress = self.epoch_loop.batch_progress
        length = max(loader.length or 0 for loader in self.loaders)
        counter: Any = progress.current
        counter.increment_by(min(length - batches_left, self.max_batches) - counter.ready)
        self.fetched = counter.ready
        if counter.ready >= self.max_batches:
            self.end_epoch_here()

    def end_epoch_here(self) -> None:
        """Makes the checkpoint's batch the last one of its epoch, unless it is that already."""
        loop = self.epoch_loop
        if self.resuming and self.pending != "epoch_end" and not loop.batch_progress.is_last_batch:
            loop.batch_progress.is_last_batch = True
            # Lightning does this in the epoch's last batch. The override would change the pending stage.
            EpochLoop.update_lr_schedulers(loop, "epoch", update_plateau_schedulers=False)


def make_exact(trainer: pl.Trainer) -> ExactFitLoop:
    """Gives the Trainer's fit loop, and the loops that it runs, the classes for exact resume."""
    loop = cast(ExactFitLoop, trainer.fit_loop)
    extend(loop, ExactFitLoop)
    extend(loop.epoch_loop, ExactEpochLoop)
    extend(loop.epoch_loop.val_loop, ExactValidationLoop)
    loop.running_hook = RunningHook(trainer)
    loop.clear_position()
    return loop
