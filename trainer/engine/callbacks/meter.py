"""Measures a run's speed, traffic and peak memory, for its summary."""

import resource
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.data import extract_batch_size
from pytorch_lightning.utilities.types import STEP_OUTPUT

from trainer.chain import Pace
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.supervisor import Supervisor, strategy_of


def peak_resident_bytes() -> int:
    """Returns the most host memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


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
