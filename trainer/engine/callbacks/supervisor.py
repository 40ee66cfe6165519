"""Decides between updates when a run saves a checkpoint and when it stops."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import pytorch_lightning as pl
from pytorch_lightning.utilities.types import STEP_OUTPUT

from trainer.chain import Pace, Refused
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Diverged, suggest
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.divergence import DivergenceWatch, PendingLoss, is_bad
from trainer.engine.callbacks.metrics_logger import MetricsLogger
from trainer.engine.callbacks.signals import Stopped, StopRequests
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.files.remote import Location, for_lightning, location
from trainer.engine.checkpoint.io import CheckpointNotWritten
from trainer.engine.checkpoint.manager import Best, CheckpointManager, best_of
from trainer.engine.checkpoint.policy import DEFAULT_MONITOR, CheckpointPolicy, monitored
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.supervision import agree, validation_metrics
from trainer.engine.strategy import ChainStrategy

log = logging.getLogger("trainer")


class Supervisor(BoundaryCallback):
    """Saves the last and the best checkpoint, and stops the run on a signal or when it diverges.

    All ranks of the run make each decision together, whatever mesh they form. It needs a ``ChainStrategy``
    with ``exact_resume``.

    Args:
        folder: The run's folder.
        policy: When to save, which checkpoints to keep, and which metric picks the best.
        requests: This process's stop signals.
        source: The checkpoint that the run resumes from.
        writer: Writes checkpoints in the background.
    """

    def __init__(
        self,
        folder: Path,
        policy: CheckpointPolicy,
        requests: StopRequests,
        source: Location | None,
        writer: AsyncWriter | None = None,
    ) -> None:
        self.policy = policy
        self.requests = requests
        self.source = source
        self.writer = writer or AsyncWriter()
        self.manager = CheckpointManager(
            location(policy.url or folder / "checkpoints"), folder / "metrics.csv"
        )
        self.logger = MetricsLogger(folder / "metrics.csv")
        self.watch = DivergenceWatch()
        self.best: Best | None = None
        self.metrics: dict[str, float] = {}
        """The results of the latest validation, which ran at ``validated_step``."""
        self.validated_step: int | None = None
        self.loss: float | None = None
        """This rank's latest training loss that has reached the host."""
        self.started = False
        """Whether training has started."""
        self.after_step: list[Callable[[pl.Trainer], None]] = []
        """Functions to call after each update."""
        self.after_save: list[Callable[[pl.Trainer], None]] = []
        """Functions to call after each checkpoint."""
        self._step = 0
        self._logged_step = -1
        self._save_is_due = False
        self._pending_loss: PendingLoss | None = None
        # The step and a hash of the weights, if the latest checkpoint was saved as the run was ending.
        self._final_save: tuple[int, str] | None = None
        self._last_save_time = time.monotonic()

    def current_loss(self) -> float | None:
        """Returns this rank's loss in the step that has just ended. This waits for the device."""
        loss = self._pending_loss.read() if self._pending_loss is not None else None
        return self.loss if loss is None else loss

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
            self.best = best_of(checkpoint)
            self.watch.streak = saved["streak"]
            self.metrics = saved["metrics"]
            self.validated_step = saved["validated_step"]
            self._logged_step = saved.get("logged_step", -1)

    def take_over_folder(self, trainer: pl.Trainer) -> None:
        """Rewinds the folder's checkpoints and metrics.csv to the Trainer's step.

        This is the first change to them, so it must wait until nothing can refuse the run any more.
        """
        self._step = step = trainer.global_step
        if trainer.is_global_zero:
            self.manager.folder.mkdir(exist_ok=True)
            if self.source is not None:
                self.manager.continue_from(self.source, step)
                rule = self.policy.monitor or "", self.policy.mode
                self.best = self.manager.recover_best(self.best, self.source, step, rule, self.policy.trust)
        self.best = _world(trainer).broadcast_object(self.best)
        self.logger.start(trainer)
        if trainer.is_global_zero and self.logger.history.last_step < self._logged_step:
            log.warning(f"{self.logger.history.path} lacks earlier rows, up to step {self._logged_step}.")

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.requests.deferred = True
        self.started = True
        self.take_over_folder(trainer)
        strategy_of(trainer).writer = self.writer
        self.watch.start(module)
        self._last_save_time = time.monotonic()

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: STEP_OUTPUT, batch: Any, index: int
    ) -> None:
        self.watch.note(outputs)
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        if 0 <= trainer.max_steps <= trainer.global_step or (last_epoch and trainer.is_last_batch):
            # Lightning then logs this step and validates, whatever their intervals.
            trainer.should_stop = True

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.metrics = validation_metrics(trainer)
            self.validated_step = trainer.global_step

    def on_boundary(self, trainer: pl.Trainer) -> None:
        previous_step = self._step
        self._step = step = trainer.global_step
        self.logger.flush()
        self.writer.check()
        stops_early = trainer.should_stop and not trainer.min_steps and not trainer.min_epochs
        ending = trainer.fit_loop.done or stops_early
        # A run without validation looks for its best checkpoint at the end of each epoch.
        may_be_best = self.validated_step == step or (
            not trainer.enable_validation and (trainer.is_last_batch or ending)
        )
        if _crossed(previous_step, step, self.policy.every_n_steps):
            self._save_is_due = True
        signal = self._agree_on_step(trainer, may_save=ending or may_be_best)
        for listener in self.after_step:
            listener(trainer)
        self._check_divergence(trainer, previous_step)
        candidate = self._candidate(trainer) if may_be_best else None
        best = candidate if candidate is not None and candidate.beats(self.best) else None
        if ending:
            self._check_end(trainer)
        if signal or ending:
            self._save(trainer, best)
        elif (best or self._save_is_due) and not self.watch.streak:
            self._save(trainer, best, continues=True)
        if (may_be_best or ending) and candidate is None:
            self._check_monitor(trainer, ending)
        if signal and not ending:
            raise Stopped(signal)

    def _agree_on_step(self, trainer: pl.Trainer, may_save: bool) -> int:
        """Tells all ranks of a loss that is not finite, a save that is due, and a signal, which it returns.

        Reading this step's loss would make the host wait for the device before it loads the next batch. So a
        loss is checked one step late, unless the run is about to save or the last loss was not finite.
        """
        asynchronous = strategy_of(trainer).chain.pace is Pace.FREE
        to_check = self._pending_loss
        self._pending_loss = self.watch.end_update()
        if asynchronous:
            to_check, self._pending_loss = self._pending_loss, None
        if to_check is not None:
            loss = to_check.read()
            # An asynchronous worker has no loss on the others' steps, and keeps its latest.
            if loss is not None or not asynchronous:
                self.loss = loss
        interval = self.policy.every_minutes
        overdue = interval is not None and (time.monotonic() - self._last_save_time) / 60 >= interval
        bad = to_check is not None and is_bad(self.loss)
        # Asynchronous workers synchronize when any value is set, so the streak is among them.
        agreed = agree(trainer, [self.requests.received, overdue, bad, self.watch.streak])
        if agreed is None:
            return 0
        signal, overdue_somewhere, bad_somewhere, _ = agreed
        if overdue_somewhere:
            self._save_is_due = True
        if to_check is not None:
            self.watch.count(bool(bad_somewhere))
        if self._pending_loss is not None and (may_save or signal or self._save_is_due or self.watch.streak):
            self.loss = self._pending_loss.read()
            self._pending_loss = None
            self.watch.count(_on_any_rank(trainer, is_bad(self.loss)))
        return int(signal)

    # The best checkpoint

    def _candidate(self, trainer: pl.Trainer) -> Best | None:
        """Returns this step with rank 0's value of the monitored metric, or None if it has no finite one."""
        monitor = self.policy.monitor or ""
        score = monitored({**trainer.callback_metrics, **self.metrics}, monitor)
        score = _world(trainer).broadcast_object(math.nan if score is None else float(score))
        return Best(monitor, self.policy.mode, score, trainer.global_step) if math.isfinite(score) else None

    def _check_monitor(self, trainer: pl.Trainer, ending: bool) -> None:
        """Saves and refuses the run if the user has asked to monitor a metric that is not logged.

        If the metric is only the default one, the run warns at its end.
        """
        monitor = self.policy.monitor
        logged = _world(trainer).broadcast_object([*trainer.callback_metrics])
        if monitor is None or monitored(dict.fromkeys(logged, True), monitor):
            return
        if monitor != DEFAULT_MONITOR:
            self._save(trainer, None)
            raise Refused(
                f"checkpoint.monitor: the task has not logged {monitor}. "
                f"{suggest(str(monitor), logged, 'It logs')} "
                f"Step {trainer.global_step} is saved: resume with the right name."
            )
        if ending and self.best is None and trainer.is_global_zero:
            log.warning(
                f"There is no best.ckpt, because the run never logged {monitor}. It logged: "
                f"{', '.join(logged) or 'nothing'}. Set checkpoint.monitor to another metric, or to null."
            )

    # Divergence

    def _check_divergence(self, trainer: pl.Trainer, previous_step: int) -> None:
        patience = self.policy.max_nonfinite_steps
        if patience is not None and self.watch.streak >= patience:
            self._fail(f"The loss has not been finite for {self.watch.streak} steps", trainer)
        # Under manual optimization a step need not return its loss, so the weights are checked now and then.
        manual = not trainer.lightning_module.automatic_optimization
        due = manual and _crossed(previous_step, trainer.global_step, patience)
        if due and not self._weights_are_finite(trainer):
            self._fail("The weights are not finite", trainer)

    def _check_end(self, trainer: pl.Trainer) -> None:
        """Fails a run that ends with non-finite weights, or on such losses without a finite validation."""
        if not self._weights_are_finite(trainer):
            self._fail("The run ended with weights that are not finite", trainer)
        validated = self.validated_step == trainer.global_step
        confirmed = validated and all(map(math.isfinite, self.metrics.values()))
        if self.watch.streak > 1 and not _world(trainer).broadcast_object(confirmed):
            self._fail(f"The run ended on {self.watch.streak} steps whose loss is not finite", trainer)
        elif self.watch.streak:
            log.warning(
                f"The loss of the last {self.watch.streak} steps was not finite, but the weights are."
            )

    def check_last_validation(self, trainer: pl.Trainer) -> None:
        """Fails a run whose last validation gave a loss, or the monitored metric, that is not finite."""
        validated = self.validated_step == trainer.global_step
        metrics = _world(trainer).broadcast_object(self.metrics if validated else {})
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

    def _fail(self, what: str, trainer: pl.Trainer) -> NoReturn:
        self.writer.finish()
        kept = f"{self.manager.last} is the last good checkpoint. " if self.manager.last.exists() else ""
        raise Diverged(
            f"{what}, at step {trainer.global_step}. {kept}Lower optimizer.lr, or add +strategy=clip."
        )

    def _weights_are_finite(self, trainer: pl.Trainer) -> bool:
        return not _on_any_rank(trainer, not self.watch.weights_are_finite(trainer.lightning_module))

    # Saving

    def _save(self, trainer: pl.Trainer, best: Best | None, continues: bool = False) -> None:
        """Saves a checkpoint, also as the best if given. A run that ``continues`` need not wait for it."""
        writer = self.writer
        step = trainer.global_step
        writer.finish()
        if not self._weights_are_finite(trainer):
            log.warning(f"Step {step} is not saved, because its weights are not finite.")
            return
        self.best = best or self.best
        self._final_save = (step, _weights_digest(trainer)) if trainer.should_stop else None
        in_background = continues and self.policy.background and not strategy_of(trainer).has_io_plugin
        with writer.deferring() if in_background else nullcontext():
            if trainer.is_global_zero:
                writer.run(partial(self._report_disk_errors, self.logger.history.sync))
            trainer.save_checkpoint(for_lightning(self.manager.last), weights_only=False)
            if trainer.is_global_zero:
                record = partial(self.manager.record, step, best is not None, self.policy.keep)
                writer.run(partial(self._report_disk_errors, record))
            for listener in self.after_save:
                listener(trainer)
        self._save_is_due = False
        self._last_save_time = time.monotonic()

    def _report_disk_errors(self, task: Callable[[], None]) -> None:
        try:
            task()
        except OSError as error:
            raise CheckpointNotWritten(self.manager.folder, error) from error

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.logger.flush()
        # Hooks after the last update may have moved the weights, as weight averaging does.
        unsaved = self._final_save != (trainer.global_step, _weights_digest(trainer))
        if _world(trainer).broadcast_object(unsaved):
            self._check_end(trainer)
            self._save(trainer, None)
        self.writer.finish()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self.writer.wait()


def strategy_of(trainer: pl.Trainer) -> ChainStrategy:
    """Returns the strategy of a Trainer that these callbacks are part of."""
    return cast(ChainStrategy, trainer.strategy)


def _world(trainer: pl.Trainer) -> Ranks:
    return strategy_of(trainer).world


def _on_any_rank(trainer: pl.Trainer, condition: bool) -> bool:
    return bool(_world(trainer).all_reduce_numbers([condition], "max")[0])


def _crossed(before: int, step: int, interval: int | None) -> bool:
    """Whether a multiple of ``interval`` was reached. With several optimizers, the count skips numbers."""
    return interval is not None and step // interval > before // interval


def _weights_digest(trainer: pl.Trainer) -> str:
    return digest(list(trainer.lightning_module.parameters()))
