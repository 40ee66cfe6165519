"""metrics.csv: one row for each step that logged anything, across all resumes."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.engine.checkpoint.files import atomic

Row = dict[str, str]


def as_cell(value: Any) -> Any:
    """Returns ``value`` for a CSV file, escaped if a spreadsheet would run it as a formula."""
    if isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value


class MetricsCsv:
    """Reads and writes metrics.csv. Rows are appended, and the file is rewritten when its columns change."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = ["step"]
        self.last_step = -1

    def read(self) -> list[Row]:
        """Returns the complete rows, without their empty cells."""
        if not self.path.exists():
            return []
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        # A process that was killed can leave half a line.
        rows = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        return [
            {name: value for name, value in row.items() if name and value}
            for row in rows
            if (row.get("step") or "").isdigit()
        ]

    def rewind(self, step: int) -> None:
        """Drops the rows after ``step``, which a resumed run writes again."""
        self._rewrite([row for row in self.read() if int(row["step"]) <= step])

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes the row of ``step``, or adds ``values`` to it if it is the last row."""
        row = {
            "step": str(step),
            **{as_cell(name): repr(value) for name, value in values.items() if name != "step"},
        }
        if step > self.last_step and row.keys() <= set(self.columns):
            with self.path.open("a", encoding="utf-8", newline="") as file:
                csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
            self.last_step = step
            return
        rows = self.read()
        if rows and rows[-1]["step"] == row["step"]:
            row = rows.pop() | row
        self._rewrite([*rows, row])

    def _rewrite(self, rows: list[Row]) -> None:
        names = {name for row in rows for name in row}
        self.columns = ["step", *sorted(names - {"step"}, key=lambda name: (name != "epoch", name))]
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        atomic.write_text(self.path, text.getvalue())
        self.last_step = int(rows[-1]["step"]) if rows else -1

    def sync(self) -> None:
        """Flushes the file to the disk, so that no checkpoint gets there ahead of its rows."""
        with self.path.open("a") as file:
            os.fsync(file.fileno())
