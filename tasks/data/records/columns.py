"""Finds the wanted columns of a table among the names in its header or its JSON objects."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and the row's values."""


def normalize_name(name: str) -> str:
    """Returns a column name without letter case, invisible characters, or the choice of space, _ or -."""
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


@dataclass
class Columns:
    """The columns to read from one file.

    Attributes:
        key: The config key that names the file, for error messages.
        path: The file.
        wanted: Each column's name, or its position from 1, by config key. The text is first, then any label.
        list_keys: The keys of the columns in which a value may be a list. It is read as its JSON.
    """

    key: str
    path: Path
    wanted: dict[str, str | int]
    list_keys: Collection[str] = ()

    def error(self, line: int, problem: str) -> ValueError:
        """Returns an error that names the key, the file and ``line``, followed by ``problem``."""
        return ValueError(f"{self.key}: {self.path}, line {line}, {problem}")

    def several_values(self, key: str) -> str:
        """Returns the problem of a row that has a list or an object in the column that ``key`` names."""
        fix = "set task.multi_label=true" if key == "data.label_column" and not self.list_keys else ""
        return f"has several values for {self.wanted[key]}. Give one, or {fix or f'change {key}'}."

    def find_in(self, names: list[str], line: int) -> list[int | None]:
        """Returns the index of each wanted column among the ``names`` on ``line``, or None if absent."""
        indices: list[int | None] = []
        for key, column in self.wanted.items():
            found = [i for i, name in enumerate(names) if normalize_name(name) == normalize_name(str(column))]
            found = [i for i in found if names[i] == column] or found
            if len(found) > 1:
                raise self.error(
                    line, f"has {len(found)} columns named {column}, which is {key}. Rename one."
                )
            indices.append(found[0] if found else None)
        return indices
