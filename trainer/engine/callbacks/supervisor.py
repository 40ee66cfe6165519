"""Decides, between updates, when a run saves and when it stops. All ranks decide alike."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer.chain import Pace, Refused
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Diverged, suggest
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.divergence import DivergenceWatch, PendingLoss, is_bad
from trainer.engine.callbacks.metrics_logger import MetricsLogger
from trainer.engine.callbacks.signals import Stopped, StopRequests
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.io import CheckpointNotWritten
from trainer.engine.checkpoint.manager import Best, CheckpointManager, best_of
from trainer.engine.checkpoint.policy import DEFAULT_MONITOR, CheckpointPolicy, monitored
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.supervision import agree, validation_metrics

log = logging.getLogger("trainer")


class Supervisor(BoundaryCallback):
    def __init__(
        self,
        folder: Path,
        policy: CheckpointPolicy,
        requests: StopRequests,
        source: Path | None,
        writer: AsyncWriter | None = None,
    ) -> None:
        """``source`` is the checkpoint that the run resumes from."""
        self.policy, self.requests, self.source = policy, requests, source
        self.writer = writer or AsyncWriter()
        self.manager = CheckpointManager(folder / "checkpoints")
        self.logger = MetricsLogger(folder / "metrics.csv")
        self.watch = DivergenceWatch()
        self.best: Best | None = None
        self.metrics: dict[str, float] = {}
        """The latest validation, which ran at ``validated_step``."""
        self.validated_step: int | None = None
        self.loss: float | None = None
        self.started = False
        self.after_step: list[Callable[[pl.Trainer], None]] = []
        self.after_save: list[Callable[[pl.Trainer], None]] = []
        self._step, self._logged_step = 0, -1
        self._owes_save = False
        self._pending: PendingLoss | None = None
        self._saved: tuple[int, str] | None = None
        self._saved_at = time.monotonic()

    def on_save_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        checkpoint["supervisor"] = {
            "best": self.best and asdict(self.best),
            "metrics": self.metrics,
            "validated_step": self.validated_step,
            "streak": self.watch.streak,
            "logged_step": self.logger.history.last_step,
        }

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        if saved := checkpoint.get("supervisor"):
            self.best, self.watch.streak = best_of(checkpoint), saved["streak"]
            self.metrics, self.validated_step = saved["metrics"], saved["validated_step"]
            self._logged_step = saved.get("logged_step", -1)

    def take_over_folder(self, trainer: pl.Trainer) -> None:
        """The first change to the folder's checkpoints and history. Nothing can refuse the run any more."""
        self._step = step = trainer.global_step
        if trainer.is_global_zero:
            self.manager.folder.mkdir(exist_ok=True)
            if self.source is not None:
                self.manager.continue_from(self.source, step)
                rule = self.policy.monitor or "", self.policy.mode
                self.best = self.manager.recover_best(self.best, self.source, step, rule, self.policy.trust)
        self.best = _ranks(trainer).broadcast_object(self.best)
        self.logger.start(trainer)
        if trainer.is_global_zero and self.logger.history.last_step < self._logged_step:
            log.warning(f"{self.logger.history.path} lacks earlier rows, up to step {self._logged_step}.")

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.requests.deferred = self.started = True
        self.take_over_folder(trainer)
        trainer.strategy.writer = self.writer  # type: ignore[attr-defined]
        self.watch.start(module)
        self._saved_at = time.monotonic()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self.watch.note(outputs)
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 <= trainer.max_steps <= trainer.global_step or (last_epoch and trainer.is_last_batch):
            # Lightning then logs this step and validates, whatever their intervals.
            trainer.should_stop = True

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.metrics, self.validated_step = validation_metrics(trainer), trainer.global_step

    def on_boundary(self, trainer: pl.Trainer) -> None:
        step, before, policy = trainer.global_step, self._step, self.policy
        self._step = step
        self.logger.flush()
        self.writer.check()
        ending = trainer.fit_loop.done or (
            trainer.should_stop and not trainer.min_steps and not trainer.min_epochs
        )
        validated = self.validated_step == step
        judged = validated or (not trainer.enable_validation and (trainer.is_last_batch or ending))
        self._owes_save |= _crossed(before, step, policy.every_n_steps)
        signal = self._agree_on_step(trainer, may_save=ending or judged)
        for listener in self.after_step:
            listener(trainer)
        self._check_divergence(trainer, before)
        candidate = self._candidate(trainer) if judged else None
        best = candidate if candidate is not None and candidate.beats(self.best) else None
        if ending:
            self._check_end(trainer)
        if signal or ending or (not self.watch.streak and (best or self._owes_save)):
            self._save(trainer, best, goes_on=not (signal or ending))
        if judged and candidate is None:
            self._check_monitor(trainer)
        if signal and not ending:
            raise Stopped(signal)

    def _agree_on_step(self, trainer: Any, may_save: bool) -> int:
        """Tells all ranks of a loss that is not finite, a save that is due, and a signal, which it returns.

        Reading this step's loss would make the host wait for the device before it loads the next batch. So a
        loss is judged one step late, unless the run is about to save or already has a bad one.
        """
        earlier, self._pending = self._pending, self.watch.end_update()
        asynchronous = trainer.strategy.chain.pace is Pace.FREE
        if asynchronous:
            earlier, self._pending = self._pending, None
        # An asynchronous worker has no loss on the others' steps, and keeps its latest.
        if earlier is not None and ((loss := earlier.read()) is not None or not asynchronous):
            self.loss = loss
        minutes, limit = (time.monotonic() - self._saved_at) / 60, self.policy.every_minutes
        overdue = limit is not None and minutes >= limit
        bad = earlier is not None and is_bad(self.loss)
        agreed = agree(trainer, [self.requests.received, overdue, bad, self.watch.streak])
        if agreed is None:
            return 0
        signal, overdue_somewhere, bad_somewhere, _ = agreed
        self._owes_save |= bool(overdue_somewhere)
        if earlier is not None:
            self.watch.count(bool(bad_somewhere))
        if self._pending is not None and (may_save or signal or self._owes_save or self.watch.streak):
            self.loss, self._pending = self._pending.read(), None
            self.watch.count(bool(_ranks(trainer).all_reduce_numbers([is_bad(self.loss)], "max")[0]))
        return int(signal)

    def _candidate(self, trainer: pl.Trainer) -> Best | None:
        monitor = self.policy.monitor or ""
        score = monitored({**trainer.callback_metrics, **self.metrics}, monitor)
        score = _ranks(trainer).broadcast_object(math.nan if score is None else float(score))
        return Best(monitor, self.policy.mode, score, trainer.global_step) if math.isfinite(score) else None

    def _check_monitor(self, trainer: pl.Trainer) -> None:
        monitor, logged = self.policy.monitor, _ranks(trainer).broadcast_object([*trainer.callback_metrics])
        if monitor not in (None, DEFAULT_MONITOR) and not monitored(dict.fromkeys(logged, True), monitor):
            self._save(trainer, None)
            raise Refused(
                f"checkpoint.monitor: the task has not logged {monitor}. "
                f"{suggest(str(monitor), logged, 'It logs')} "
                f"Step {trainer.global_step} is saved: resume with the right name."
            )

    def _check_divergence(self, trainer: pl.Trainer, before: int) -> None:
        patience = self.policy.max_nonfinite_steps
        if patience is not None and self.watch.streak >= patience:
            self._give_up(f"The loss has not been finite for {self.watch.streak} steps", trainer)
        manual = not trainer.lightning_module.automatic_optimization
        # Under manual optimization a step need not return its loss.
        if manual and _crossed(before, trainer.global_step, patience) and not self._finite(trainer):
            self._give_up("The weights are not finite", trainer)

    def _check_end(self, trainer: pl.Trainer) -> None:
        if not self._finite(trainer):
            self._give_up("The run ended with weights that are not finite", trainer)
        confirmed = self.validated_step == trainer.global_step and all(
            map(math.isfinite, self.metrics.values())
        )
        if self.watch.streak > 1 and not _ranks(trainer).broadcast_object(confirmed):
            self._give_up(f"The run ended on {self.watch.streak} steps whose loss is not finite", trainer)
        elif self.watch.streak:
            log.warning(
                f"The loss of the last {self.watch.streak} steps was not finite, but the weights are."
            )

    def check_last_validation(self, trainer: pl.Trainer) -> None:
        """Fails a run whose last validation gave a loss, or the monitored metric, that is not finite."""
        metrics = _ranks(trainer).broadcast_object(
            self.metrics if self.validated_step == trainer.global_step else {}
        )
        names = [name for name, value in metrics.items() if not math.isfinite(value)]
        for name in names:
            if "loss" in name.lower() or name.partition("/dataloader_idx_")[0] == self.policy.monitor:
                raise Diverged(
                    f"The run ended with {name}={metrics[name]}, which is not finite, at step "
                    f"{trainer.global_step}. The weights are finite, and saved. Check the validation data "
                    "and validation_step, or lower optimizer.lr."
                )
        if names:
            log.warning(f"The last validation gave values that are not finite: {', '.join(names)}.")

    def _give_up(self, what: str, trainer: pl.Trainer) -> None:
        self.writer.finish()
        kept = f"{self.manager.last} is the last good checkpoint. " if self.manager.last.exists() else ""
        raise Diverged(
            f"{what}, at step {trainer.global_step}. {kept}Lower optimizer.lr, or add +strategy=clip."
        )

    def _finite(self, trainer: pl.Trainer) -> bool:
        return bool(
            _ranks(trainer).all_reduce_numbers(
                [self.watch.weights_are_finite(trainer.lightning_module)], "min"
            )[0]
        )

    def _save(self, trainer: Any, best: Best | None, goes_on: bool = False) -> None:
        self.writer.finish()
        if not self._finite(trainer):
            log.warning(f"Step {trainer.global_step} is not saved, because its weights are not finite.")
            return
        self.best = best or self.best
        step, writer = trainer.global_step, self.writer
        self._saved = (step, _digest(trainer)) if trainer.should_stop else None
        defers = goes_on and self.policy.background and not trainer.strategy.has_io_plugin
        with writer.deferring() if defers else nullcontext():
            if trainer.is_global_zero:
                writer.run(partial(self._on_disk, self.logger.history.sync))
            trainer.save_checkpoint(self.manager.last, weights_only=False)
            if trainer.is_global_zero:
                file_it = partial(self.manager.record, step, best is not None, self.policy.keep)
                writer.run(partial(self._on_disk, file_it))
            for listener in self.after_save:
                listener(trainer)
        self._owes_save, self._saved_at = False, time.monotonic()

    def _on_disk(self, task: Callable[[], None]) -> None:
        try:
            task()
        except OSError as error:
            raise CheckpointNotWritten(self.manager.folder, error) from error

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.logger.flush()
        # Hooks after the last update may have moved the weights, as weight averaging does.
        if _ranks(trainer).broadcast_object(self._saved != (trainer.global_step, _digest(trainer))):
            self._check_end(trainer)
            self._save(trainer, None)
        self.writer.finish()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self.writer.wait()


def _ranks(trainer: Any) -> Ranks:
    return trainer.strategy.world


def _crossed(before: int, step: int, interval: int | None) -> bool:
    """With several optimizers the step count moves by more than one."""
    return interval is not None and step // interval > before // interval


def _digest(trainer: pl.Trainer) -> str:
    return digest(list(trainer.lightning_module.parameters()))
