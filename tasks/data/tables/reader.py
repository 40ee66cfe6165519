"""Reads the complete rows of all files of a source into memory."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ..decoding import check_encoding
from ..files import abbreviate
from ..records import record_files, without_held_out
from ..records.columns import Columns
from ..records.csv_header import check_separator
from ..splits import KEYS
from .table import has_no_lines, read_table

log = logging.getLogger(__name__)

PlacedRow = tuple[str, list[str]]
"""A row's file and line, for messages, and its values."""


@dataclass
class RowReader:
    """The arguments of a datamodule that say how to read its tables.

    Attributes:
        paths: The datamodule's path for each split. Training leaves out the files of the others.
        encoding: The encoding of a file that is not Unicode.
        separator: The character between fields. None finds it.
        quoted: Whether double quotes enclose fields. None is yes, unless a TSV file is then invalid.
        skip_broken: Whether to skip rows that lack a value, with a warning.
        list_keys: The config keys of columns that may be empty or hold a list, which is given as JSON.
    """

    paths: dict[str, Path]
    encoding: str | None
    separator: str | None
    quoted: bool | None
    skip_broken: bool
    list_keys: Collection[str] = ()

    def __post_init__(self) -> None:
        self.encoding, self.separator = check_encoding(self.encoding), check_separator(self.separator)

    def read(self, key: str, path: Path, columns: dict[str, str | int]) -> list[PlacedRow]:
        """Returns one row or more.

        Args:
            key: The config key that names ``path``.
            path: A file, a folder, a glob or a Hugging Face data set.
            columns: Each column's name or position, by a config key of the form ``data.NAME_column``.
        """
        files = record_files(key, path)
        if key == KEYS["train"] and len(files) > 1:
            others = {KEYS[part]: other for part, other in self.paths.items() if part != "train"}
            held_out = {file.resolve() for item in others.items() for file in record_files(*item)}
            files = without_held_out(key, path, files, held_out)
        rows = [row for file in files for row in self._read_file(Columns(key, file, columns, self.list_keys))]
        if not rows:
            raise ValueError(f"{key}: {path} has no rows. Add some.")
        return rows

    def _read_file(self, columns: Columns) -> list[PlacedRow]:
        key, path = columns.key, columns.path
        rows = read_table(columns, self.encoding, self.separator, self.quoted)
        unit = "row" if has_no_lines(key, path, self.encoding) else "line"
        needed = {
            index: name.removeprefix("data.").removesuffix("_column")
            for index, name in enumerate(columns.wanted)
            if name not in self.list_keys
        }
        complete = []
        broken: dict[str, list[int]] = {}
        for line, values in rows:
            if missing := [name for index, name in needed.items() if not values[index]]:
                broken.setdefault(missing[0], []).append(line)
            else:
                complete.append((f"{path}, {unit} {line}", values))
        if not broken:
            return complete
        lines = sorted(line for own in broken.values() for line in own)
        if not self.skip_broken or not complete:
            others = f" ({len(lines)} rows are incomplete: {unit}s {abbreviate(lines)})" if lines[1:] else ""
            raise ValueError(
                f"{key}: {path}, {unit} {lines[0]}, has no {next(iter(broken))}{others}. "
                "Fill it in, or set data.skip_broken=true to leave such rows out."
            )
        log.warning(
            f"{key}: skipped {len(lines)} row(s) of {path} without a {' or a '.join(needed.values())}: "
            f"{unit} {abbreviate(lines)}."
        )
        return complete
