"""What the report reads from one run's folder."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from trainer.app.config.compose import leaves
from trainer.app.run.folder import RunFolder, read_json
from trainer.engine.callbacks.metrics_csv import MetricsCsv
from trainer.engine.checkpoint.policy import monitored

Curve = list[tuple[float, float]]


@dataclass(eq=False)
class Run:
    """One run.

    Attributes:
        name: Its folder, relative to those of the others.
        summary: Its summary.json.
        settings: Its config, by dotted key.
        curves: Each metric's (step, value) points.
        totals: The same for the running totals ``tokens``, ``seconds`` and ``bytes_sent``, where known.
    """

    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]
    curves: dict[str, Curve]
    totals: dict[str, Curve]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        saved_config = folder.read_saved_config()
        config = {**saved_config.config, "resume": None} if saved_config else {}
        blocks = "+".join(sorted(config.get("strategy") or ())) or "none"
        choices = saved_config.choices if saved_config else {}
        groups: dict[str, Any] = {
            key: choices[key] for key in ("task", "model", "data", "optimizer", "scheduler") if key in choices
        }
        settings: dict[str, Any] = {**groups, "blocks": blocks, **dict(leaves(config))}
        settings.pop("strategy", None)
        summary = read_json(folder.summary)
        curves = _curves(folder, "metrics.csv") | _curves(folder, "throughput.csv")
        totals = _curves(folder, "timeline.csv") or _even_totals(summary)
        if "tokens" in curves:
            totals["tokens"] = curves.pop("tokens")
            if summary.get("tokens") and summary.get("step", 0) > totals["tokens"][-1][0]:
                totals["tokens"].append((summary["step"], summary["tokens"]))
        return cls(name, summary, settings, curves, {key: own for key, own in totals.items() if own[-1][1]})

    @property
    def error(self) -> str:
        return str(self.summary.get("error") or "")

    @property
    def monitor(self) -> str:
        return self.settings.get("checkpoint.monitor") or "val_loss"

    @property
    def maximizes(self) -> bool:
        return self.settings.get("checkpoint.mode") == "max"

    @property
    def best(self) -> float | None:
        """The best value of the monitored metric."""
        values = (value for _, value in monitored(self.curves, self.monitor) or ())
        return (max if self.maximizes else min)(values, default=None)

    def curve(self, metric: str, axis: str) -> Curve:
        """Returns a metric against ``axis``, which is "step" or one of the totals. It may be empty."""
        points = self.curves.get(metric, [])
        if axis == "step":
            return points
        totals = [(0.0, 0.0), *self.totals[axis]] if axis in self.totals else []
        return [(_interpolated(totals, step), value) for step, value in points] if totals else []


def _curves(folder: RunFolder, file: str) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for row in MetricsCsv(folder.path / file).read():
        for column in row.keys() - {"step", "epoch"}:
            try:
                value = float(row[column])
            except ValueError:
                continue
            if math.isfinite(value):
                curves.setdefault(column, []).append((int(row["step"]), value))
    return curves


def _even_totals(summary: dict[str, Any]) -> dict[str, Curve]:
    """The totals of a run from before timeline.csv, if all its steps were alike."""
    if not (step := summary.get("step")):
        return {}
    sent = step * (summary.get("bytes_sent_per_step") or 0)
    return {"seconds": [(step, summary.get("seconds") or 0)], "bytes_sent": [(step, sent)]}


def _interpolated(totals: Curve, step: float) -> float:
    """The total at ``step``. Beyond the last point it grows as it did before that."""
    at = min(max(1, bisect_left(totals, (step,))), len(totals) - 1)
    (step0, total0), (step1, total1) = totals[at - 1], totals[at]
    return total0 + (total1 - total0) * (step - step0) / max(1, step1 - step0)
