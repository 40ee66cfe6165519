"""Lightning's fit loop, made to continue from exactly where a checkpoint was taken.

Lightning guesses that place from its counters. Here a checkpoint records it, as the first piece of
work still owed, and a resumed run does that work through Lightning's own methods.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import pytorch_lightning as pl

from trainer.chain import randomness
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.data.base import ResumableLoader
from trainer.engine.lightning import results
from trainer.engine.lightning.host import LoopHost, ResumeHooks, host_of
from trainer.engine.lightning.loops import EpochLoop, FitLoop
from trainer.engine.lightning.resume_epoch_loop import ExactEpochLoop, ExactValidationLoop
from trainer.engine.lightning.running_hook import RunningHook

Owed = Literal["batch_end", "validation", "schedulers", "batch", "epoch_end", "epoch"]


class ExactFitLoop(FitLoop):
    epoch_loop: ExactEpochLoop
    owed: Owed = "epoch"
    resuming = False
    """Whether the epoch under way began in the run that wrote the checkpoint."""
    fetched = 0
    """The batches that that run took from the loaders in this epoch."""
    early_saves: tuple[str, ...] = ()
    owes_end = False
    """Whether the run has nothing left to train, but has yet to run the hooks that end it."""
    running_hook: RunningHook

    @property
    def strategy(self) -> LoopHost:
        return host_of(self.trainer)

    @property
    def resume_state(self) -> ResumeHooks:
        assert self.strategy.resume_state is not None
        return self.strategy.resume_state

    @property
    def loaders(self) -> list[ResumableLoader]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def boundary_callbacks(self) -> list[BoundaryCallback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in callbacks if isinstance(callback, BoundaryCallback)]

    @property
    def share(self) -> float:
        """The size of this rank's current batch against the mean over ranks."""
        marks = self.epoch_loop.data_place()["marks"]
        return marks[0].get("share", 1.0) if len(marks) == 1 else 1.0

    @property
    def done(self) -> bool:
        return not self._owes_work() and super().done

    @property
    def skip(self) -> bool:
        return not self.owes_end and super().skip

    def _owes_work(self) -> bool:
        return self.resuming and (
            self.owes_end or self.owed != "batch" or self.epoch_loop._num_ready_batches_reached()
        )

    def reseed(self, moment: str, *position: int) -> None:
        """Randomness follows from the position, so there is none to save, and validation uses none up."""
        seed = randomness.derive(self.strategy.seed, self.strategy.ranks.rank, moment, position)
        randomness.reseed(seed, device=self.trainer.strategy.root_device)

    def at_boundary(self) -> None:
        for callback in self.boundary_callbacks:
            callback.on_boundary(self.trainer)
        self.strategy.deliver_signals()

    def run(self) -> None:
        self.start_afresh()
        self.resume_state.before_fit()
        if self.loaders and any(loader.length is None for loader in self.loaders):
            self.max_batches = _length_of(self._combined_loader)
        with self.running_hook.watching():
            super().run()

    def on_run_end(self) -> None:
        with self.resume_state.ending():
            super().on_run_end()

    def start_afresh(self) -> None:
        self.owed, self.resuming, self.fetched, self.early_saves = "epoch", False, 0, ()
        self.owes_end = False
        self.epoch_loop.saved = self.epoch_loop.before_batch = self.epoch_loop.val_loop.before = None

    def teardown(self) -> None:
        self.fetched = self.epoch_loop.data_place()["fetched"]
        super().teardown()
        for loader in self.loaders:
            loader.close()

    def setup_data(self) -> None:
        if self._combined_loader is not None and not self._reloads_after(self._last_train_dl_reload_epoch):
            return
        with randomness.preserved():
            # The same on every rank, as a random split needs.
            randomness.reseed(randomness.derive(self.strategy.seed, "data", self.trainer.current_epoch))
            super().setup_data()
        limits = getattr(self._combined_loader, "limits", None) or ()
        for number, (loader, limit) in enumerate(zip(self.loaders, limits, strict=True)):
            loader.number, loader.limit = number, limit
        if self.strategy.resume_state is None and len(self.loaders) == 1 and self.max_batches == float("inf"):
            # Until the loop runs, the count only serves to estimate the length of a schedule.
            self.max_batches = self.loaders[0].estimate or self.max_batches

    def _reloads_after(self, built_in: float) -> bool:
        """Whether this epoch needs new training loaders, if the present ones are from epoch ``built_in``."""
        every = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        return bool(every) and self.trainer.current_epoch - built_in >= every

    def on_advance_start(self) -> None:
        continuation = self.resume_state
        if self.resuming:
            # The hooks may set things that no checkpoint holds, such as an annealed temperature.
            self._set_epoch_progress(started=False)
        else:
            self.epoch_loop.saved = None
            self._settle_loaders()
        self.setup_data()
        continuation.take_fingerprint()
        self.reseed("epoch", self.trainer.current_epoch)
        with continuation.starting_epoch():
            super().on_advance_start()
        self._settle_loaders()
        if not self.resuming:
            self.owed = "batch"

    def _settle_loaders(self) -> None:
        for loader in self.loaders:
            loader.settle()

    def _set_epoch_progress(self, started: bool) -> None:
        for tracker in (self.epoch_progress.total, self.epoch_progress.current):
            counter: Any = tracker
            counter.processed = counter.completed
            counter.ready = counter.started = counter.completed + started

    def on_advance_end(self) -> None:
        hooks_done = self.resuming and self.owed == "epoch_end"
        cut = not hooks_done and not self.epoch_loop._num_ready_batches_reached() and self.epoch_loop.done
        if cut:
            # Lightning goes on to end the epoch, but a longer run would not have.
            self.resume_state.note_cut()
        self.resuming, self.owed = False, "epoch_end"
        self.strategy.chain.window.reset()
        if hooks_done:
            self._finish_saved_epoch()
        else:
            self.reseed("epoch end", self.total_batch_idx)
            super().on_advance_end()
        self.owed = "epoch"
        self.save_again()
        if not cut:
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

    # Saving

    def note_save(self, path: str) -> bool:
        """Whether hooks that may change the state have yet to run. The file is then written again."""
        early = self.running_hook.hooks_follow()
        if early:
            self.early_saves += (path,)
        return early

    def save_again(self) -> None:
        paths, self.early_saves = self.early_saves, ()
        for path in dict.fromkeys(paths):
            if self.strategy.world.broadcast_object("://" in path or os.path.exists(path)):
                self.trainer.save_checkpoint(path, weights_only=False)

    def position(self) -> dict[str, Any]:
        """This rank's place in the run."""
        loop, counters = self.epoch_loop, self.state_dict()
        place, validating = loop.before_batch or loop.data_place(), loop.val_loop.before
        progress = counters["epoch_loop.batch_progress"]
        disturbed = False
        if loop.before_batch is not None:
            # A resumed run does this batch again.
            disturbed = progress["total"]["started"] > progress["total"]["processed"]
            progress["is_last_batch"] = False
            for counter in (progress["total"], progress["current"]):
                counter["ready"] = counter["started"] = counter["processed"]
        over = self.owed in ("epoch_end", "epoch") or (
            not loop.before_batch and loop._num_ready_batches_reached()
        )
        logged = results.save_training_results(self.trainer)
        if validating is not None:
            logged["metrics"] = validating["metrics"]
        return {
            "owed": self.owed,
            "loop": counters,
            "disturbed": disturbed,
            "accumulating": loop._should_accumulate(),
            "step_before": loop.step_before,
            "fetched": place["fetched"],
            "reloaded": self._last_train_dl_reload_epoch,
            "skipped": self.strategy.chain.last_step_skipped,
            "health": self.strategy.step_metrics() if self.owed == "batch_end" else {},
            "results": logged,
            "validation": loop.val_loop.lasting_state() if validating is None else validating["lasting"],
            "loaders": [
                loader.position(None if over else mark)
                for loader, mark in zip(self.loaders, place["marks"], strict=True)
            ],
        }

    def training_modes(self) -> dict[str, bool]:
        """Which modules are in training mode when no validation runs."""
        modes = {name: module.training for name, module in self.trainer.lightning_module.named_modules()}
        return modes | (self.epoch_loop.val_loop._module_mode.mode if self.trainer.validating else {})

    # Resuming

    def skip_sanity_check(self) -> None:
        """The run has had one, and a second could change what the module keeps."""
        self.epoch_loop.val_loop.restarting = True

    def begin_new_epoch(self) -> None:
        """From Lightning's own counters: an epoch whose closing hooks had begun counts as done."""
        for tracker in (self.epoch_progress.total, self.epoch_progress.current):
            counter: Any = tracker
            counter.completed = counter.processed
        self._set_epoch_progress(started=False)

    def return_to(self, position: dict[str, Any]) -> bool:
        """Sets the counters and builds the loaders. False if the next epoch builds new ones anyway."""
        self.load_state_dict(position["loop"])
        self.forget_restart()
        self.owed, self.resuming, self.fetched = (
            position["owed"],
            position["owed"] != "epoch",
            position["fetched"],
        )
        self._set_epoch_progress(started=self.resuming)
        loop = self.epoch_loop
        loop.saved, loop.step_before = position, position["step_before"]
        built_in = max(0, position["reloaded"])
        goes_on = self.resuming or not self._reloads_after(built_in)
        with self.as_in_epoch(built_in if goes_on else self.trainer.current_epoch):
            self.setup_data()
        with self.as_in_epoch(max(0, position["validation"]["reloaded"])):
            loop.val_loop.return_to(position["validation"], self.loaders_generators)
        return goes_on

    @property
    def loaders_generators(self) -> set[int]:
        """The ids of the generators that the loaders bring back themselves, some from their first state."""
        return {id(generator) for loader in self.loaders for generator in loader.generators()}

    @contextmanager
    def as_in_epoch(self, epoch: int) -> Iterator[None]:
        counter: Any = self.epoch_progress.current
        now, counter.completed = counter.completed, epoch
        try:
            yield
        finally:
            counter.completed = now

    def forget_restart(self) -> None:
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()

    def move_in_epoch(self, batches_left: int) -> None:
        """Counts the epoch in batches of a new size."""
        length = max(loader.length or 0 for loader in self.loaders)
        counter: Any = self.epoch_loop.batch_progress.current
        was_over = self.epoch_loop.batch_progress.is_last_batch
        counter.increment_by(min(length - batches_left, self.max_batches) - counter.ready)
        self.fetched = counter.ready
        if not was_over and counter.ready >= self.max_batches:
            self.end_epoch_here()

    def end_epoch_here(self) -> None:
        loop = self.epoch_loop
        if self.resuming and self.owed != "epoch_end" and not loop.batch_progress.is_last_batch:
            loop.batch_progress.is_last_batch = True
            # Lightning does this in the epoch's last batch, which will not come.
            EpochLoop.update_lr_schedulers(loop, "epoch", update_plateau_schedulers=False)


def _length_of(loader: Any) -> float:
    try:
        return len(loader)
    except TypeError:
        return float("inf")


def make_exact(trainer: pl.Trainer) -> ExactFitLoop:
    loop: Any = trainer.fit_loop
    loop.__class__, loop.epoch_loop.__class__ = ExactFitLoop, ExactEpochLoop
    loop.epoch_loop.val_loop.__class__ = ExactValidationLoop
    loop.running_hook = RunningHook(trainer)
    loop.start_afresh()
    return loop
