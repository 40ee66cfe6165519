"""The Lightning logger that writes metrics.csv."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loggers import Logger

from trainer.engine.callbacks.metrics_csv import MetricsCsv


class MetricsLogger(Logger):
    """Gathers what is logged for one optimizer step into one row. Only rank 0 writes."""

    is_reproducible = True
    """The engine gives such a logger no timings, so that a resumed run writes the same file."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.history = MetricsCsv(path)
        self.trainer: pl.Trainer | None = None
        self.row: dict[str, Any] = {}
        self.step = 0

    @property
    def name(self) -> str:
        return "lightning_logs"

    @property
    def version(self) -> int:
        return 0

    def start(self, trainer: pl.Trainer) -> None:
        """Starts logging at the Trainer's step, and drops any later rows from the file."""
        if trainer.is_global_zero:
            self.trainer = trainer
            self.history.rewind(trainer.global_step or -1)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because config.yaml holds them."""

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self.trainer is None:
            return
        # Lightning's own step counts from zero, and counts batches during validation.
        if self.trainer.global_step != self.step:
            self.flush()
            self.step = self.trainer.global_step
        self.row.update({name: v if isinstance(v, int) else float(v) for name, v in metrics.items()})

    def flush(self) -> None:
        """Writes the row that has been gathered, unless it holds only the epoch."""
        row, self.row = self.row, {}
        if row.keys() - {"epoch"}:
            self.history.add(self.step, row)
