"""Finds the separator and the header of a CSV or TSV file, below any title or ``sep=;`` line.

``csv.Sniffer`` cannot do this: it takes a title for a row, and free text misleads it.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from ..files import abbreviate
from .columns import Columns, normalize_name

_SEPARATORS = "\t,;|"
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# The separator of a table with one column. It occurs in no text, because zero bytes are refused.
_NO_SEPARATOR = "\0"
LINES_SEARCHED = 50


@dataclass
class Header:
    """A header's line number, its separator and its column names."""

    line: int
    separator: str
    names: list[str]

    @cached_property
    def width(self) -> int:
        """The number of columns, without those at the end that have no name."""
        return max(index for index, name in enumerate(self.names) if name.strip()) + 1

    def is_repeated_in(self, cells: list[str]) -> bool:
        """Whether a row is this header again, as in concatenated files."""
        # Slicing keeps the comparison cheap for long texts.
        return len(cells) >= self.width and all(
            normalize_name(cell[:200]) == normalize_name(name[:200])
            for cell, name in zip(cells, self.names[: self.width], strict=False)
        )


def check_separator(separator: str | None) -> str | None:
    """Returns the character that ``data.separator`` gives or names, or None if it is not set."""
    separator = separator and _SEPARATOR_NAMES.get(separator.casefold(), separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(
            f"data.separator: {separator!r} should be one character, or tab, comma or semicolon."
        )
    return separator


def possible_headers(lines: list[str], separator: str | None) -> Iterator[Header]:
    """Each of the first lines, split by each separator. The split with the most columns comes first."""
    not_blank = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for number, line in islice(not_blank, LINES_SEARCHED):
        splits = [
            (each, next(csv.reader([line], delimiter=each, skipinitialspace=True)))
            for each in separator or _SEPARATORS
        ]
        for each, names in sorted(splits, key=lambda split: -len(split[1])):
            yield Header(number, each if len(names) > 1 else _NO_SEPARATOR, names)


def find_header(lines: list[str], columns: Columns, separator: str | None) -> Header | None:
    """Returns the first of ``lines`` that names all ``columns``. Without a ``separator``, each is tried."""
    for header in possible_headers(lines, separator):
        if None not in columns.find_in(header.names, header.line):
            return header
    return None


def missing_column_error(lines: list[str], columns: Columns, separator: str | None) -> ValueError:
    """Returns the error for a file in which ``find_header`` found nothing. It quotes the likeliest header."""

    def likelihood(header: Header) -> tuple[int, bool]:
        return -columns.find_in(header.names, header.line).count(None), sum(map(bool, header.names)) > 1

    likeliest = max(possible_headers(lines, separator), key=likelihood)
    line, names = likeliest.line, likeliest.names
    key = list(columns.wanted)[columns.find_in(names, line).index(None)]
    positions = [f"{each}={position}" for position, each in enumerate(list(columns.wanted)[:2], 1)]
    return ValueError(
        f"{key}: {columns.path} has no column {columns.wanted[key]}. Line {line} has "
        f"{abbreviate([repr(name.strip()[:40]) for name in names], 12)}. Name one of those; "
        f"without a header, give positions from 1, such as {' '.join(positions)}."
    )


def shape_without_header(lines: list[str], columns: Columns, separator: str | None) -> tuple[str, int]:
    """Returns the separator that splits the first ``lines`` into equally many columns, and that number."""
    needed = max(map(int, columns.wanted.values()))
    shapes = {}
    for each in separator or _SEPARATORS:
        reader = csv.reader(lines, delimiter=each, skipinitialspace=True)
        widths = [len(cells) for cells in islice(filter(any, reader), LINES_SEARCHED)] or [0]
        width = max(widths, key=widths.count)
        if width >= max(2, needed) and (separator or widths.count(width) >= 0.9 * len(widths)):
            shapes[each] = width
    if "\t" in shapes:
        return "\t", shapes["\t"]
    if len(shapes) == 1:
        return shapes.popitem()
    if not shapes and needed == 1:
        return _NO_SEPARATOR, 1
    raise ValueError(
        f"data.separator: no single separator gives the rows of {columns.path} {needed} columns or more. "
        f"Set it, and check {' and '.join(columns.wanted)}."
    )
