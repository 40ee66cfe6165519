"""Lightning's loops over batches, extended to continue from exactly where a checkpoint was taken."""

from collections.abc import Container
from typing import Any, Literal, NamedTuple, Protocol, cast

from pytorch_lightning.loops.fetchers import _DataFetcher

from trainer.chain import randomness
from trainer.chain.seeds import derive
from trainer.engine.data.base import Position, ResumableLoader
from trainer.engine.lightning import results
from trainer.engine.lightning.internals import is_accumulating
from trainer.engine.lightning.loops import EpochLoop, EvaluationLoop
from trainer.engine.lightning.protocols import loop_strategy

Stage = Literal["epoch", "batch", "batch_end", "validation", "schedulers", "epoch_end"]
"""The first piece of work that a run resumed from this moment has to do. Checkpoints hold these values.

- ``epoch``: start a new epoch.
- ``batch``: train on the next batch.
- ``batch_end``: count and log the batch, whose ``on_train_batch_end`` hooks have begun.
- ``validation``: validate, if that is due.
- ``schedulers``: step the plateau schedulers, which follow a validation.
- ``epoch_end``: count and log the epoch, whose ``on_train_epoch_end`` hooks have begun.
"""


class DataCursors(NamedTuple):
    """Where the training loaders stand."""

    cursors: list[Position | None]
    fetched: int
    """The number of batches that were taken from the loaders in this epoch."""


class ParentLoop(Protocol):
    """``ExactFitLoop``, as the loops that it runs see it. The members are documented there."""

    pending: Stage
    resuming: bool
    fetched: int

    @property
    def loaders(self) -> list[ResumableLoader]: ...

    @property
    def data_fetcher(self) -> _DataFetcher | None: ...

    @property
    def total_batch_idx(self) -> int: ...

    def reseed(self, purpose: str, *position: int) -> None: ...

    def at_boundary(self) -> None: ...

    def rewrite_early_saves(self) -> None: ...


class ExactValidationLoop(EvaluationLoop):
    """The validation loop of a fit. A validation that a checkpoint interrupts is repeated as a whole."""

    state_at_start: dict[str, Any] | None = None
    """During a validation: the state from before it, which a checkpoint saves in place of the present one."""

    @property
    def fit(self) -> ParentLoop:
        return cast(ParentLoop, self.trainer.fit_loop)

    def _generators(self) -> list[randomness.AnyGenerator]:
        loaders = [] if self._combined_loader is None else self._combined_loader.flattened
        return randomness.generators_in(loaders)

    def lasting_state(self) -> dict[str, Any]:
        """Returns what one validation leaves for the next."""
        return {
            "built": self._combined_loader is not None,
            "reloaded": self._last_val_dl_reload_epoch,
            "seen": dict(self._seen_batches_per_dataloader),
            "generators": [randomness.get_state(generator) for generator in self._generators()],
        }

    def return_to(self, saved: dict[str, Any], skipped_generators: Container[int]) -> None:
        """Builds the loaders if the saved run had them, and restores its ``lasting_state``.

        Args:
            saved: That state.
            skipped_generators: The ids of the generators that the training loaders restore themselves.
        """
        trainer = self.trainer
        self.batch_progress.reset_on_run()
        if not (saved["built"] and trainer.enable_validation):
            return
        trainer.validating = True
        self.setup_data()
        trainer.training = True
        self._last_val_dl_reload_epoch = saved["reloaded"]
        self._seen_batches_per_dataloader.update(saved["seen"])
        for generator, state in zip(self._generators(), saved["generators"], strict=False):
            if id(generator) not in skipped_generators:
                randomness.set_state(generator, state)

    def setup_data(self) -> None:
        trainer = self.trainer
        epoch = trainer.current_epoch if trainer.reload_dataloaders_every_n_epochs else 0  # type: ignore[attr-defined]
        with randomness.preserved():
            randomness.reseed(derive(loop_strategy(trainer).seed, "validation data", epoch))
            super().setup_data()

    def reset(self) -> None:
        if not self.trainer.sanity_checking:
            metrics = results.metric_states(self.trainer)
            self.state_at_start = {"lasting": self.lasting_state(), "metrics": metrics}
        super().reset()

    def on_run_start(self) -> None:
        # Starting persistent workers has drawn a random number by now, but only in the first validation.
        self.fit.reseed("validation steps", self.fit.total_batch_idx)
        super().on_run_start()

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.trainer.sanity_checking:
            self.fit.pending = "schedulers"
            self.state_at_start = None
        super()._on_evaluation_end(*args, **kwargs)


class ExactEpochLoop(EpochLoop):
    """Keeps the fit loop's ``pending`` stage up to date, and enters a batch at that stage after a resume."""

    val_loop: ExactValidationLoop
    saved: dict[str, Any] | None = None
    """While a resumed run finishes the checkpoint's batch: the position in that checkpoint."""
    before_batch: DataCursors | None = None
    """During a batch: where the loaders stood before it."""
    _cursors_before_fetch: list[Position | None]

    @property
    def fit(self) -> ParentLoop:
        return cast(ParentLoop, self.trainer.fit_loop)

    @property
    def done(self) -> bool:
        if self.finishes_saved_batch:
            return self.fit.pending == "epoch_end"
        # A request to stop waits for the update that is under way.
        at_limit = self.reached_max_steps or self._num_ready_batches_reached()
        if self.is_mid_update() and not at_limit:
            return False
        return super().done

    @property
    def finishes_saved_batch(self) -> bool:
        """Whether the checkpoint's last batch has work left, which comes before any new batch."""
        return self.fit.resuming and self.fit.pending != "batch"

    @property
    def reached_max_steps(self) -> bool:
        return 0 <= self.max_steps <= self.global_step

    def is_mid_update(self) -> bool:
        """Whether gradients have been accumulated for an update that is yet to be made."""
        return self.strategy.chain.window.count > 0

    def data_cursors(self) -> DataCursors:
        """Returns where the loaders stand, leaving out a batch that Lightning has prefetched."""
        fit = self.fit
        fetcher = fit.data_fetcher
        prefetched = len(getattr(fetcher, "batches", ()))
        cursors = self._cursors_before_fetch if prefetched else [loader.cursor for loader in fit.loaders]
        if fetcher is None or fit.resuming:
            return DataCursors(cursors, fit.fetched)
        # This may differ from the number of steps: one that takes dataloader_iter fetches any number.
        return DataCursors(cursors, fetcher.fetched - prefetched)

    def reset(self) -> None:
        if not self.fit.resuming:
            super().reset()

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        fit = self.fit
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch
        if not fit.resuming:
            for loader in fit.loaders:
                loader.begin_epoch(self.trainer.current_epoch)
            iter(data_fetcher)
            return
        if not self._num_ready_batches_reached():
            iter(data_fetcher)
            # In the mode in which shorter loaders cycle, the epoch ends once each has been exhausted.
            if exhausted := getattr(data_fetcher.combined_loader._iterator, "_consumed", None):
                for number, loader in enumerate(fit.loaders):
                    exhausted[number] |= loader.cycle > 0
        data_fetcher.fetched += fit.fetched
        if self.batch_progress.current.ready:
            self.keep_logged_totals()

    def keep_logged_totals(self) -> None:
        """Keeps ``self.log`` from taking the next batch for the epoch's first, and resetting its totals."""
        self.trainer._logger_connector._first_loop_iter = False

    def _on_before_fetch(self) -> None:
        super()._on_before_fetch()
        self._cursors_before_fetch = [loader.cursor for loader in self.fit.loaders]

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        fetcher = self.fit.data_fetcher
        assert fetcher is not None
        cursors = [loader.cursor for loader in self.fit.loaders]
        if len(cursors) == 1 and cursors[0] is not None and cursors[0].get("last"):
            # The stream ends here, perhaps before its length.
            fetcher.length = fetcher.fetched + 1
        self.fit.reseed("batch", self.total_batch_idx, fetcher.fetched)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        if super()._should_check_val_fx(data_fetcher):
            return True
        if self.strategy.validate_every_n_steps or not self.batch_progress.is_last_batch:
            return False
        # To validate at an epoch's end, Lightning counts up to its length, which a stream may not reach.
        trainer = self.trainer
        interval = getattr(trainer, "val_check_interval", None)  # Absent if it validates by time.
        every = trainer.check_val_every_n_epoch
        epoch_is_due = every is None or (trainer.current_epoch + 1) % every == 0
        return isinstance(interval, float) and interval == 1 and trainer.enable_validation and epoch_is_due

    def _should_accumulate(self) -> bool:
        # The batch size or the number of batches per update may have changed since the checkpoint's batch.
        return super()._should_accumulate() if self.saved is None else self.saved["accumulating"]

    def advance(self, data_fetcher: _DataFetcher) -> None:
        if self.finishes_saved_batch:
            self._finish_saved_batch()
            return
        fit = self.fit
        self.before_batch = self.data_cursors()
        self.saved = None
        fit.resuming = False
        fit.pending = "batch"
        try:
            super().advance(data_fetcher)
        except StopIteration:
            self.before_batch = None
            raise
        fit.pending = "validation"
        fit.rewrite_early_saves()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # These calls are the last thing before the hooks at a batch's end, and the first after a validation.
        if not update_plateau_schedulers:
            self.fit.pending = "batch_end"
            self.before_batch = None
        elif interval == "step":
            self.fit.pending = "schedulers"
            self.fit.rewrite_early_saves()
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _finish_saved_batch(self) -> None:
        """Does the part of Lightning's ``advance`` that follows its hooks, if the saved run had not."""
        fit, saved = self.fit, self.saved
        assert saved is not None
        if fit.pending == "batch_end":
            self.keep_logged_totals()
            self.batch_progress.increment_completed()
            self.trainer._logger_connector.update_train_step_metrics()
            self.log_step_metrics(lambda: saved["health"])
        has_validated = fit.pending == "schedulers"
        self._skip_next_val = has_validated
        fit.pending = "schedulers" if has_validated else "validation"
        fit.resuming = False

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        self.fit.reseed("validation", self.total_batch_idx)
        super().on_advance_end(data_fetcher)
        self.fit.pending = "batch"
        # After an epoch's last batch, the boundary follows the end of the epoch.
        if not self._num_ready_batches_reached() and not is_accumulating(self.trainer):
            self.fit.at_boundary()
