"""``command=report``: what a run, or each job of a sweep, did. It reads files only, and needs no torch."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from trainer.app.commands import report_html
from trainer.app.config.compose import leaves
from trainer.app.config.overrides import key_of
from trainer.app.console import format_table
from trainer.app.run.folder import RunFolder, read_json, runs_under
from trainer.chain import Refused
from trainer.chain.errors import suggest
from trainer.engine.callbacks.metrics_csv import MetricsCsv
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.policy import monitored

log = logging.getLogger("trainer")

# The heading and the format of each figure that a run on tokens adds to summary.json.
_TOKEN_COLUMNS = {"tokens": ("tokens", ","), "tokens_per_second": ("tokens/s", ",.0f"), "mfu": ("MFU", ".1%")}


@dataclass
class Run:
    """What the report shows of one run. ``settings`` has dotted keys, and a curve holds (step, value)."""

    name: str
    summary: dict[str, Any]
    settings: dict[str, Any]
    curves: dict[str, list[tuple[int, float]]]

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        saved_config = folder.read_saved_config()
        config = {**saved_config.config, "resume": None} if saved_config else {}
        curves: dict[str, list[tuple[int, float]]] = {}
        histories = (MetricsCsv(folder.path / name).read() for name in ("metrics.csv", "throughput.csv"))
        for row in chain.from_iterable(histories):
            for column in row.keys() - {"step", "epoch"}:
                value = _number(row[column])
                if math.isfinite(value):
                    curves.setdefault(column, []).append((int(row["step"]), value))
        settings = {
            **dict(leaves(config)),
            "blocks": ", ".join(sorted(config.get("strategy") or ())) or "none",
        }
        return cls(name, read_json(folder.summary), settings, curves)

    @property
    def monitor(self) -> str:
        return self.settings.get("checkpoint.monitor") or "val_loss"

    @property
    def best(self) -> float | None:
        choose = max if self.settings.get("checkpoint.mode") == "max" else min
        return choose((value for _, value in monitored(self.curves, self.monitor) or ()), default=None)


def report(name: str, overrides: Sequence[str]) -> int:
    """Prints a table of the runs in the folder ``name``, and writes report.html. Returns exit code 0.

    Raises:
        Refused: If the folder holds no run, or one of ``overrides`` would have no effect.
    """
    for line in overrides:
        if key_of(line) not in ("command", "run"):
            raise Refused(f"{key_of(line)} would have no effect on command=report. Leave it out.")
    root = Path(os.path.abspath(os.path.expanduser(name)))
    if not root.is_dir():
        raise Refused(
            f"run: {name} is not a folder. "
            f"{suggest(root.name, [p.name for p in root.parent.glob('*/')], 'Beside it')}"
        )
    folders = runs_under(root)
    if not folders:
        raise Refused(f"run: {name} holds no run. Name the folder of a run or of a sweep.")
    runs = []
    for folder in folders:
        label = root.name if folder.path == root else str(folder.path.relative_to(root))
        runs.append(Run.read(folder, label))
    varied = _varied_settings(runs)
    table = _table(runs, varied)
    log.info(format_table(table))
    errors = {run.name: run.summary["error"] for run in runs if run.summary.get("error")}
    for job, error in errors.items():
        log.info(f"{job}: {error.splitlines()[0]}")
    charts = {
        metric: {run.name: run.curves.get(metric, []) for run in runs}
        for metric in sorted(
            {metric for run in runs for metric in run.curves}, key=lambda m: _chart_order(m, runs)
        )
    }
    shared = {key: _text(value) for key, value in runs[0].settings.items() if key not in varied}
    try:
        atomic.write_text(root / "report.html", report_html.render(root.name, table, errors, charts, shared))
    except OSError as error:
        raise Refused(f"run: {root / 'report.html'} cannot be written: {error.strerror}.") from error
    log.info(f"The report is {RunFolder(root)}/report.html")
    return 0


def _chart_order(metric: str, runs: list[Run]) -> tuple[bool, bool, str]:
    """The sort key that puts the monitored metric first, then the losses, then the rest."""
    return metric != runs[0].monitor, "loss" not in metric.replace("loss_scale", ""), metric


def _varied_settings(runs: list[Run]) -> list[str]:
    """Returns the keys that differ between runs. A block's keys are compared among the runs that have it."""
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    absent = object()

    def values(key: str) -> set[str]:
        found = [run.settings.get(key, absent) for run in runs]
        return {repr(value) for value in found if value is not absent or not key.startswith("strategy")}

    return [key for key in keys if len(values(key)) > 1]


def _table(runs: list[Run], varied: list[str]) -> list[list[str]]:
    monitors = " / ".join(dict.fromkeys(run.monitor for run in runs))
    token_keys = [key for key in _TOKEN_COLUMNS if any(run.summary.get(key) is not None for run in runs)]
    speeds = ["samples/s", *(_TOKEN_COLUMNS[key][0] for key in token_keys)]
    table = [["job", "status", "step", f"best {monitors}", *speeds, "peak memory", "sent/step", *varied]]
    for run in runs:
        summary = run.summary
        table.append(
            [
                run.name,
                str(summary.get("status", "unknown")),
                _text(summary.get("step")),
                "-" if run.best is None else f"{run.best:.4f}",
                _formatted(summary.get("samples_per_second"), ",.1f"),
                *(_formatted(summary.get(key), _TOKEN_COLUMNS[key][1]) for key in token_keys),
                _size(summary.get("peak_memory_bytes")),
                _size(summary.get("bytes_sent_per_step")),
                *(_text(run.settings.get(key)) for key in varied),
            ]
        )
    return table


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _formatted(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _text(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    power = min(3, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
