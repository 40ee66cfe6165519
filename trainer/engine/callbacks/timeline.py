"""timeline.csv: the training time and the traffic up to each logged step, across all resumes."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer.engine.callbacks.meter import Meter
from trainer.engine.callbacks.metrics_csv import MetricsCsv


class Timeline(pl.Callback):
    """Writes rank 0's running totals. Like throughput.csv, they would keep metrics.csv from being exact.

    Args:
        meter: Measures since this process started. It must come earlier among the callbacks.
        path: The file.
    """

    def __init__(self, meter: Meter, path: Path) -> None:
        self.meter, self.history = meter, MetricsCsv(path)
        self._earlier: tuple[float, float] | None = None
        self._first_step = 0

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._first_step = trainer.global_step
        # Without the totals of its earlier steps, which release 0.1 did not write, a run gets no timeline.
        if trainer.is_global_zero and (not self._first_step or self.history.path.exists()):
            self.history.rewind(self._first_step or -1)
            last = ([{}, *self.history.read()])[-1]
            self._earlier = float(last.get("seconds", 0)), float(last.get("bytes_sent", 0))

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % trainer.log_every_n_steps == 0:  # type: ignore[attr-defined]
            self._add_row()

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._add_row()

    def on_exception(self, trainer: pl.Trainer, module: pl.LightningModule, exception: BaseException) -> None:
        with suppress(OSError):
            self._add_row()

    def _add_row(self) -> None:
        step = self._first_step + self.meter.steps
        if self._earlier is not None and self.meter.steps and step > self.history.last_step:
            seconds, sent = self._earlier[0] + self.meter.seconds, self._earlier[1] + self.meter.bytes
            self.history.add(step, {"seconds": round(seconds, 3), "bytes_sent": round(sent)})
