"""A row of a record file, and what the readers of all formats share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..decoding import check_encoding
from ..files import abbreviate
from .columns import Columns
from .csv_header import check_separator


class BrokenRecord(ValueError):
    """One row cannot be used. The message names the key, the file and the line."""


class Record(NamedTuple):
    """One row.

    Attributes:
        values: Those of the requested columns that the row has and that are not null, under the requested
            spelling. A CSV file gives only strings, and an empty cell is an empty string.
        names: All of the row's column names, as the file spells them.
        key: The config key that names the file.
        path: The file.
        line: The line on which the row starts, or its number in a file without lines. The first is 1.
        unit: "line" or "row".
    """

    values: dict[str, Any]
    names: Sequence[str]
    key: str
    path: Path
    line: int
    unit: str = "line"

    @property
    def place(self) -> str:
        """The file and the line, for messages."""
        return f"{self.path}, {self.unit} {self.line}"

    def error(self, problem: str) -> BrokenRecord:
        """Returns an error that names the key, the file and the line, followed by ``problem``."""
        return BrokenRecord(f"{self.key}: {self.place}, {problem}")


@dataclass
class TextOptions:
    """How to read the formats that are text: ``data.encoding``, ``data.separator`` and ``data.quoted``.

    Attributes:
        encoding: The encoding of a file that is not Unicode.
        separator: The character between a CSV file's fields. None finds it in the header.
        quoted: Whether double quotes enclose a CSV file's fields.
    """

    encoding: str | None = None
    separator: str | None = None
    quoted: bool = True

    def __post_init__(self) -> None:
        self.encoding, self.separator = check_encoding(self.encoding), check_separator(self.separator)


@dataclass
class Request:
    """What to read from one file. The attributes are the arguments of ``read_records``."""

    key: str
    path: Path
    columns: Sequence[str]
    options: TextOptions
    on_broken: Callable[[BrokenRecord], None] | None

    def find_in(self, names: Sequence[str], line: int) -> dict[str, int]:
        """Returns the index among the ``names`` on ``line`` of each requested column that is there."""
        wanted = Columns(self.key, self.path, {column: column for column in self.columns})
        found = zip(self.columns, wanted.find_in(list(names), line), strict=True)
        return {column: index for column, index in found if index is not None}

    def missing_columns(self, names: Sequence[str]) -> ValueError:
        """Returns the error for a file whose columns, ``names``, include none of the requested ones."""
        return ValueError(
            f"{self.key}: {self.path} has no column {' or '.join(self.columns)}. It has "
            f"{abbreviate([repr(name.strip()[:40]) for name in names], 12) or 'none'}. Rename a column, "
            "or name the right one in the config."
        )

    def report(self, line: int, problem: str) -> None:
        """Passes the ``problem`` of the row on ``line`` to ``on_broken``, or raises it if there is none."""
        error = Record({}, (), self.key, self.path, line).error(problem)
        if self.on_broken is None:
            raise error from None
        self.on_broken(error)
