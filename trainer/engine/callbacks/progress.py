"""Shows how far a run is and how fast it goes."""

import logging
import math
import sys
import time
from collections.abc import Mapping

import pytorch_lightning as pl
from tqdm import tqdm

from trainer.engine.callbacks.supervisor import Supervisor, strategy_of
from trainer.engine.callbacks.throughput import Throughput

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LINES = 10


def total_steps(trainer: pl.Trainer) -> int | None:
    """Returns the step at which the run will end, or None if that is not known."""
    total = trainer.estimated_stepping_batches
    return int(total) if 0 <= total < math.inf else None


def format_metrics(metrics: Mapping[str, float | None]) -> str:
    """Returns the metrics as one line. None is shown as NaN, which JSON cannot hold."""
    return ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in metrics.items())


class Progress(pl.Callback):
    """Shows a progress bar on a terminal, and elsewhere logs a line now and then.

    Args:
        supervisor: Gives the latest loss and validation.
        show: If False, only the line after each validation is logged.
        throughput: Gives the speed in tokens, for a run that counts them.
    """

    def __init__(self, supervisor: Supervisor, show: bool, throughput: Throughput | None = None) -> None:
        self.supervisor = supervisor
        self.show = show
        self.throughput = throughput
        self.bar: tqdm | None = None
        self.total: int | None = None
        self._first_step = 0
        self._start_time = 0.0
        self._last_line_time = 0.0
        supervisor.after_step.append(self._after_step)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.total = total_steps(trainer)
        self._first_step = trainer.global_step
        self._start_time = self._last_line_time = time.monotonic()
        if self.show and trainer.is_global_zero and sys.stdout.isatty():
            self.bar = tqdm(
                total=self.total, initial=self._first_step, unit="step", file=sys.stdout, dynamic_ncols=True
            )

    def _after_step(self, trainer: pl.Trainer) -> None:
        if not trainer.is_global_zero:
            return
        step = trainer.global_step
        if self.bar is not None:
            # The bar changes at every step, so it shows a loss that is already on the host.
            figures = self._loss_and_lr(trainer, self.supervisor.loss) + self._token_speed(trainer)
            self.bar.set_postfix_str(figures, refresh=False)
            self.bar.update(step - self.bar.n)
        due = step == self.total or time.monotonic() - self._last_line_time >= _SECONDS_BETWEEN_LINES
        if self.supervisor.validated_step == step:
            log.info(f"{self._line(trainer)}  |  {format_metrics(self.supervisor.metrics)}")
        elif due and self.show and self.bar is None:
            log.info(self._line(trainer))

    def _loss_and_lr(self, trainer: pl.Trainer, loss: float | None) -> str:
        parts = []
        if loss is not None:
            parts.append(f"loss {loss:.4f}")
        # The optimizer already holds the next step's.
        if (lr := strategy_of(trainer).chain.learning_rates.get("lr")) is not None:
            parts.append(f"lr {lr:.2e}")
        return "  ".join(parts)

    def _token_speed(self, trainer: pl.Trainer) -> str:
        speed = self.throughput and self.throughput.describe(trainer)
        return f"  {speed}" if speed else ""

    def _line(self, trainer: pl.Trainer) -> str:
        self._last_line_time = time.monotonic()
        step = trainer.global_step
        speed = (step - self._first_step) / max(self._last_line_time - self._start_time, 1e-9)
        position = f"{step}/{self.total}" if self.total else step
        figures = self._loss_and_lr(trainer, self.supervisor.current_loss())
        line = f"step {position}  {figures}  {speed:.3g} step/s{self._token_speed(trainer)}"
        if self.total and speed:
            line += f"  {tqdm.format_interval(max(0, self.total - step) / speed)} left"
        return line

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, module)
