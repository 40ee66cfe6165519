"""How far a run is and how fast it goes: on the screen, and as figures for its summary."""

import logging
import math
import resource
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.data import extract_batch_size
from pytorch_lightning.utilities.types import STEP_OUTPUT
from tqdm import tqdm

from trainer.chain import Pace
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.supervisor import Supervisor, strategy_of
from trainer.engine.callbacks.throughput import Throughput

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LINES = 10


def total_steps(trainer: pl.Trainer) -> int | None:
    """Returns the step at which the run will end, or None if that is not known."""
    total = trainer.estimated_stepping_batches
    return int(total) if 0 <= total < math.inf else None


def peak_resident_bytes() -> int:
    """Returns the most host memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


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
        lr = trainer.optimizers[0].param_groups[0].get("lr") if trainer.optimizers else None
        if lr:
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


class _Counters(NamedTuple):
    """This rank's running totals at one moment."""

    seconds: float = 0.0
    steps: int = 0
    bytes_sent: float = 0.0
    exchange_seconds: float = 0.0


class Meter(BoundaryCallback):
    """Measures the throughput and communication of training alone, without validation and saving."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.samples = 0
        self.steps = 0
        self.seconds = 0.0
        self.bytes = 0.0
        self.exchange_seconds = 0.0
        self._start = _Counters()
        self._batch_size = 0
        supervisor.after_save.append(self._start_interval)

    def _start_interval(self, trainer: pl.Trainer) -> None:
        strategy = strategy_of(trainer)
        self._start = _Counters(
            time.monotonic(),
            trainer.global_step,
            strategy.world.bytes_sent,
            strategy.chain.exchange_timer.seconds,
        )

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._start_interval(trainer)

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._start_interval(trainer)

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: STEP_OUTPUT, batch: Any, index: int
    ) -> None:
        before = self._start
        self._start_interval(trainer)
        now = self._start
        self.seconds += now.seconds - before.seconds
        self.steps += now.steps - before.steps
        self.bytes += now.bytes_sent - before.bytes_sent
        self.exchange_seconds += now.exchange_seconds - before.exchange_seconds
        # In asynchronous training, another worker's batch comes as None, and counts like this one's last.
        if batch is not None:
            # Lightning finds no size in a batch without tensors.
            with suppress(Exception):
                self._batch_size = extract_batch_size(batch)
        # Ranks that split the model see the same samples, so only the data-parallel ones count.
        strategy = strategy_of(trainer)
        replicas = 1 if strategy.chain.pace is Pace.FREE else strategy.ranks.size
        self.samples += self._batch_size * replicas

    def figures(self, trainer: pl.Trainer) -> dict[str, float]:
        """Returns the measurements by their names in summary.json. Before the first step there are none."""
        if not self.steps:
            return {}
        device = trainer.strategy.root_device
        peak = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak_resident_bytes()
        return {
            "samples_per_second": round(self.samples / self.seconds, 2),
            "peak_memory_bytes": peak,
            "bytes_sent_per_step": round(self.bytes / self.steps),
            "exchange_seconds_per_step": round(self.exchange_seconds / self.steps, 6),
        }
