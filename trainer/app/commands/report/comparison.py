"""What differs between runs, which is the best, and their table."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trainer.app.commands.report.run import Run

# The heading and the format of each figure that a run on tokens adds to summary.json.
_TOKEN_COLUMNS = {"tokens": ("tokens", ","), "tokens_per_second": ("tokens/s", ",.0f"), "mfu": ("MFU", ".1%")}
_KEYS_IN_A_LABEL = 4
_LONGEST_VALUE = 32


class Comparison:
    """Runs side by side.

    Attributes:
        varied: The settings that differ.
        shared: The other settings, as text.
        ranked: The runs from the best to the worst, or in their own order if they cannot be compared.
        best: The first of those. It is None for one run, and for runs that monitor different things.
        labels: A name for each run, made of the settings that tell it from the others.
    """

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        settings = {key: value for run in reversed(runs) for key, value in run.settings.items()}
        self.varied = [key for key in settings if self._varies(key)]
        self.shared = {key: _text(value) for key, value in settings.items() if key not in self.varied}
        scores = {run: -best if run.maximizes else best for run in runs if (best := run.best) is not None}
        comparable = len(runs) > 1 and len({(run.monitor, run.maximizes) for run in scores}) == 1
        self.ranked = sorted(runs, key=lambda run: scores.get(run, math.inf)) if comparable else runs
        self.best = self.ranked[0] if comparable else None
        self.labels = self._labels()

    def _varies(self, key: str) -> bool:
        """The keys of a block, or of a choice such as a model, are compared among the runs that have it."""
        section = key.partition(".")[0]
        owner = "blocks" if section == "strategy" else section
        if "." in key and len({run.settings.get(owner) for run in self.runs}) > 1:
            if key == f"{section}._target_" and self._groups([owner, key]) == self._groups([owner]):
                return False
            return len({repr(run.settings[key]) for run in self.runs if key in run.settings}) > 1
        return self._groups([key]) > 1

    def _groups(self, keys: Sequence[str]) -> int:
        """How many different combinations of values the runs have for ``keys``."""
        return len({repr([run.settings.get(key) for key in keys]) for run in self.runs})

    def _labels(self) -> dict[Run, str]:
        keys = self.varied
        if len(keys) > _KEYS_IN_A_LABEL:
            keys = []
            for key in self.varied:
                if len(keys) < _KEYS_IN_A_LABEL and self._groups([*keys, key]) > self._groups(keys):
                    keys.append(key)
        labels = {
            run: ", ".join(f"{key}={_shortened(run.settings[key])}" for key in keys if key in run.settings)
            for run in self.runs
        }
        counts = Counter(labels.values())
        return {
            run: (f"{label} ({run.name})" if counts[label] > 1 else label) if label else run.name
            for run, label in labels.items()
        }

    def table(self, runs: Sequence[Run]) -> list[list[str]]:
        """Returns a header, and a row for each of ``runs``."""
        monitors = " / ".join(dict.fromkeys(run.monitor for run in runs))
        token_keys = [key for key in _TOKEN_COLUMNS if any(run.summary.get(key) is not None for run in runs)]
        speeds = ["samples/s", *(_TOKEN_COLUMNS[key][0] for key in token_keys)]
        header = [
            "job",
            *self.varied,
            f"best {monitors}",
            "status",
            "step",
            *speeds,
            "peak memory",
            "sent/step",
        ]
        return [header, *(self._row(run, token_keys) for run in runs)]

    def _row(self, run: Run, token_keys: list[str]) -> list[str]:
        summary = run.summary
        status = str(summary.get("status", "unknown"))
        if summary.get("stop_reason") in ("early_stopping", "max_time", "callback"):
            status += f" ({summary['stop_reason']})"
        return [
            run.name,
            *(_text(run.settings.get(key)) for key in self.varied),
            _formatted(run.best, ".4f") + (" *" if run is self.best else ""),
            status,
            _text(summary.get("step")),
            _formatted(summary.get("samples_per_second"), ",.1f"),
            *(_formatted(summary.get(key), _TOKEN_COLUMNS[key][1]) for key in token_keys),
            _size(summary.get("peak_memory_bytes")),
            _size(summary.get("bytes_sent_per_step")),
        ]


def _formatted(number: float | None, form: str) -> str:
    return "-" if number is None else format(number, form)


def _text(value: Any) -> str:
    if value is None:
        return "-"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _shortened(value: Any) -> str:
    """The end of a long value, where paths differ."""
    text = "null" if value is None else _text(value)
    return text if len(text) <= _LONGEST_VALUE else f"…{text[1 - _LONGEST_VALUE :]}"


def _size(count: int | None) -> str:
    if count is None:
        return "-"
    power = min(3, int(math.log(max(count, 1), 1024)))
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
