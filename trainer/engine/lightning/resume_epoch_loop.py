"""Lightning's loops over batches, made to continue from exactly where a checkpoint was taken."""

from collections.abc import Container
from typing import TYPE_CHECKING, Any

from pytorch_lightning.loops.fetchers import _DataFetcher

from trainer.chain import randomness
from trainer.engine.data.base import Position
from trainer.engine.lightning import results
from trainer.engine.lightning.host import host_of
from trainer.engine.lightning.internals import is_accumulating
from trainer.engine.lightning.loops import EpochLoop, EvaluationLoop

if TYPE_CHECKING:
    from trainer.engine.lightning.resume_fit_loop import ExactFitLoop


class ExactEpochLoop(EpochLoop):
    val_loop: "ExactValidationLoop"
    saved: dict[str, Any] | None = None
    """While a resumed run finishes the checkpoint's batch: that checkpoint's position."""
    marks_before_fetch: list[Position | None]
    before_batch: dict[str, Any] | None = None
    """While a batch is under way: where the data stood before it."""

    @property
    def fit(self) -> "ExactFitLoop":
        return self.trainer.fit_loop  # type: ignore[return-value]

    @property
    def done(self) -> bool:
        if self.fit.resuming and self.fit.owed != "batch":
            return self.fit.owed == "epoch_end"
        # A request to stop waits for the update that is under way.
        waits = self.strategy.chain.window.count > 0 and not self._is_training_done
        return not waits and super().done

    def data_place(self) -> dict[str, Any]:
        """Where the loaders stand, leaving out a batch that Lightning has fetched ahead."""
        fetcher = self.fit._data_fetcher
        ahead = len(getattr(fetcher, "batches", ()))
        marks = self.marks_before_fetch if ahead else [loader.mark for loader in self.fit.loaders]
        # A step that takes the iterator may fetch any number of batches.
        fetched = self.fit.fetched if fetcher is None or self.fit.resuming else fetcher.fetched - ahead
        return {"marks": marks, "fetched": fetched}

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
            # Where shorter loaders cycle, the epoch ends once each has been through.
            finished = getattr(data_fetcher.combined_loader._iterator, "_consumed", [])
            for number, loader in enumerate(fit.loaders if finished else ()):
                finished[number] |= loader.cycle > 0
        data_fetcher.fetched += fit.fetched
        if self.batch_progress.current.ready:
            # Or else self.log takes the next batch for the epoch's first, and starts its totals again.
            self.trainer._logger_connector._first_loop_iter = False

    def _on_before_fetch(self) -> None:
        super()._on_before_fetch()
        self.marks_before_fetch = [loader.mark for loader in self.fit.loaders]

    def _on_after_fetch(self) -> None:
        super()._on_after_fetch()
        fetcher = self.fit._data_fetcher
        assert fetcher is not None
        marks = [loader.mark for loader in self.fit.loaders]
        if len(marks) == 1 and marks[0] is not None and marks[0].get("last"):
            fetcher.length = fetcher.fetched + 1
        self.fit.reseed("batch", self.total_batch_idx, fetcher.fetched)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        trainer: Any = self.trainer
        # A Trainer that validates by the clock lacks this attribute.
        interval = getattr(trainer, "val_check_interval", None)
        at_epoch_end = isinstance(interval, float) and interval == 1
        # Lightning counts up to the epoch's length, which a stream may not reach.
        if at_epoch_end and self.batch_progress.is_last_batch and not self.strategy.validate_every_n_steps:
            return super()._should_check_val_fx(data_fetcher) or self._should_check_val_epoch()
        return super()._should_check_val_fx(data_fetcher)

    def _should_accumulate(self) -> bool:
        # The batch size or the window may have changed since that batch.
        return super()._should_accumulate() if self.saved is None else self.saved["accumulating"]

    def advance(self, data_fetcher: _DataFetcher) -> None:
        fit = self.fit
        if fit.resuming and fit.owed != "batch":
            self._finish_saved_batch()
            return
        self.before_batch = self.data_place()
        fit.resuming, fit.owed, self.saved = False, "batch", None
        try:
            super().advance(data_fetcher)
        except StopIteration:
            self.before_batch = None
            raise
        fit.owed = "validation"
        fit.save_again()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        # These calls are the last thing before the hooks at a batch's end, and the first after a validation.
        if not update_plateau_schedulers:
            self.fit.owed, self.before_batch = "batch_end", None
        elif interval == "step":
            self.fit.owed = "schedulers"
            self.fit.save_again()
        super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _finish_saved_batch(self) -> None:
        saved = self.saved
        assert saved is not None
        if self.fit.owed == "batch_end":
            connector = self.trainer._logger_connector
            connector._first_loop_iter = False
            self.batch_progress.increment_completed()
            connector.update_train_step_metrics()
            self.log_health(lambda: saved["health"])
        self._skip_next_val = self.fit.owed == "schedulers"
        self.fit.owed = "schedulers" if self._skip_next_val else "validation"
        self.fit.resuming = False

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        self.fit.reseed("validation", self.total_batch_idx)
        super().on_advance_end(data_fetcher)
        self.fit.owed = "batch"
        if not self._num_ready_batches_reached() and not is_accumulating(self.trainer):
            self.fit.at_boundary()


class ExactValidationLoop(EvaluationLoop):
    before: dict[str, Any] | None = None
    """While a validation is under way: what it has changed since, as a resumed run does it again."""

    def _generators(self) -> list[Any]:
        loaders = [] if self._combined_loader is None else self._combined_loader.flattened
        return randomness.generators_in(loaders)

    def lasting_state(self) -> dict[str, Any]:
        """What one validation leaves for the next."""
        return {
            "built": self._combined_loader is not None,
            "reloaded": self._last_val_dl_reload_epoch,
            "seen": dict(self._seen_batches_per_dataloader),
            "generators": [randomness.get_state(generator) for generator in self._generators()],
        }

    def return_to(self, saved: dict[str, Any], taken: Container[int]) -> None:
        """``taken`` has the ids of the generators that the training loaders bring back themselves."""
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
            if id(generator) not in taken:
                randomness.set_state(generator, state)

    def setup_data(self) -> None:
        trainer: Any = self.trainer
        epoch = trainer.current_epoch if trainer.reload_dataloaders_every_n_epochs else 0
        with randomness.preserved():
            randomness.reseed(randomness.derive(host_of(trainer).seed, "validation data", epoch))
            super().setup_data()

    def reset(self) -> None:
        if not self.trainer.sanity_checking:
            self.before = {"lasting": self.lasting_state(), "metrics": results.metric_states(self.trainer)}
        super().reset()

    def on_run_start(self) -> None:
        # Starting persistent workers takes a random number, but only the first time.
        fit: Any = self.trainer.fit_loop
        fit.reseed("validation steps", fit.total_batch_idx)
        super().on_run_start()

    def _on_evaluation_end(self, *args: Any, **kwargs: Any) -> None:
        if not self.trainer.sanity_checking:
            self.trainer.fit_loop.owed, self.before = "schedulers", None  # type: ignore[attr-defined]
        super()._on_evaluation_end(*args, **kwargs)
