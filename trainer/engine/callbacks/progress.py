"""How far a run is and how fast it goes: on the screen, and as figures for its summary."""

import logging
import math
import resource
import sys
import time
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.data import extract_batch_size
from tqdm import tqdm

from trainer.chain import Pace
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.supervisor import Supervisor

log = logging.getLogger("trainer")

_SECONDS_BETWEEN_LINES = 10


def total_steps(trainer: pl.Trainer) -> int | None:
    total = trainer.estimated_stepping_batches
    return int(total) if 0 <= total < math.inf else None


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def format_metrics(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {math.nan if value is None else value:.4f}" for name, value in metrics.items())


class Progress(pl.Callback):
    """A bar on a terminal, and a line now and then anywhere else."""

    def __init__(self, supervisor: Supervisor, show: bool) -> None:
        self.supervisor, self.show = supervisor, show
        self.bar: tqdm | None = None
        self.total: int | None = None
        self._first_step = 0
        self._began = self._line_at = 0.0
        supervisor.after_step.append(self._after_step)

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.total, self._first_step = total_steps(trainer), trainer.global_step
        self._began = self._line_at = time.monotonic()
        if self.show and trainer.is_global_zero and sys.stdout.isatty():
            self.bar = tqdm(
                total=self.total, initial=self._first_step, unit="step", file=sys.stdout, dynamic_ncols=True
            )

    def _after_step(self, trainer: Any) -> None:
        if not trainer.is_global_zero:
            return
        step, now = trainer.global_step, time.monotonic()
        due = self.show and self.bar is None and now - self._line_at >= _SECONDS_BETWEEN_LINES
        if self.bar is not None:
            self.bar.set_postfix_str(self._figures(trainer), refresh=False)
            self.bar.update(step - self.bar.n)
        if self.supervisor.validated_step == step:
            log.info(f"{self._line(trainer, now)}  |  {format_metrics(self.supervisor.metrics)}")
        elif due or (self.show and self.bar is None and step == self.total):
            log.info(self._line(trainer, now))

    def _figures(self, trainer: Any) -> str:
        loss, rate = (
            self.supervisor.loss,
            trainer.optimizers and trainer.optimizers[0].param_groups[0].get("lr"),
        )
        return "  ".join(
            [*([] if loss is None else [f"loss {loss:.4f}"]), *([f"lr {rate:.2e}"] if rate else [])]
        )

    def _line(self, trainer: pl.Trainer, now: float) -> str:
        self._line_at, step = now, trainer.global_step
        speed = (step - self._first_step) / max(now - self._began, 1e-9)
        place = f"{step}/{self.total}" if self.total else step
        line = f"step {place}  {self._figures(trainer)}  {speed:.3g} step/s"
        return (
            f"{line}  {tqdm.format_interval(max(0, self.total - step) / speed)} left"
            if self.total and speed
            else line
        )

    def _close(self, *args: Any, **kwargs: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    on_train_end = on_exception = _close


class Meter(BoundaryCallback):
    """Measures training alone: validation and saving count neither as time nor as traffic."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.samples = self.steps = 0
        self.seconds = self.bytes = self.exchange_seconds = 0.0
        self._since = 0.0, 0.0, 0, 0.0
        self._batch_size = 0
        supervisor.after_save.append(self._mark)

    def _mark(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        sent, waited = trainer.strategy.ranks.bytes_sent, trainer.strategy.chain.exchange_timer.seconds
        self._since = time.monotonic(), sent, trainer.global_step, waited

    on_train_start = on_validation_end = _mark

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        began, sent, step, waited = self._since
        self._mark(trainer)
        self.seconds += self._since[0] - began
        self.bytes += self._since[1] - sent
        self.steps += self._since[2] - step
        self.exchange_seconds += self._since[3] - waited
        # Lightning finds no size in a batch without tensors. Another worker's batch comes as None.
        with suppress(Exception):
            self._batch_size = self._batch_size if batch is None else extract_batch_size(batch)
        free = trainer.strategy.chain.pace is Pace.FREE
        self.samples += self._batch_size * (1 if free else trainer.strategy.ranks.size)

    def figures(self, trainer: pl.Trainer) -> dict[str, Any]:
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
