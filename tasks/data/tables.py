"""Chosen columns of a CSV, TSV or JSON Lines file."""

import csv
import json
import logging
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from .decoding import read_text
from .files import some

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]
"""The line on which it starts, and its values."""

_SEPARATORS = ("\t", ",", ";", "|")
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# Stands for the separator of a table with one column. No text has it, since zero bytes are refused.
_NO_SEPARATOR = "\0"
_LINES_ABOVE_HEADER = 50


def check_separator(separator: str | None) -> str | None:
    separator = separator and _SEPARATOR_NAMES.get(separator.casefold(), separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(
            f"data.separator: {separator!r} should be one character, or tab, comma or semicolon."
        )
    return separator


def _plain(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).replace("\ufeff", "").replace("\u200b", "")
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


@dataclass
class Table:
    key: str
    path: Path
    columns: dict[str, str | int]
    """By config key: a name, or a position from 1. The text comes first, and then any label."""
    encoding: str | None = None
    separator: str | None = None
    quoted: bool | None = None

    def rows(self) -> list[Row]:
        """Every row that is not blank. A missing value is an empty string."""
        if self.path.is_dir():
            raise ValueError(
                f"{self.key}: {self.path} is a folder. Name one file; held-out files go in data.val_path "
                "and data.test_path."
            )
        # Old Windows programs end a file with Ctrl-Z, and joined files have byte-order marks inside.
        text = "".join(read_text(self.key, self.path, self.encoding)).rstrip("\x1a")
        lines = [line.lstrip("\ufeff") + "\n" for line in text.split("\n")]
        if not text.strip():
            raise ValueError(f"{self.key}: {self.path} is empty. Name a file with rows in it.")
        suffix = Path(self.path.name.casefold().removesuffix(".gz")).suffix
        if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
            rows = list(self._json_rows(lines))
        elif len(self.columns) == 1 and suffix not in (".csv", ".tsv") and not self._find_header(lines[:1]):
            rows = [(number, [line.strip()]) for number, line in enumerate(lines, 1) if line.strip()]
        else:
            rows = self._delimited_rows(lines)
        if not rows:
            raise ValueError(f"{self.key}: {self.path} has no rows below its header. Add some.")
        return rows

    def _error(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.key}: {self.path}, line {line}, {problem}")

    def _positions(self, names: list[str], line: int) -> list[int | None]:
        positions: list[int | None] = []
        for key, column in self.columns.items():
            found = [index for index, name in enumerate(names) if _plain(name) == _plain(str(column))]
            if len(found) > 1:
                found = [index for index in found if names[index] == column] or found
            if len(found) > 1:
                raise self._error(
                    line, f"has {len(found)} columns named {column}, which is {key}. Rename one."
                )
            positions.append(found[0] if found else None)
        return positions

    def _json_rows(self, lines: list[str]) -> Iterator[Row]:
        seen: set[str] = set()
        names: dict[str, None] = {}
        for line, pairs in self._json_objects(lines):
            names |= dict.fromkeys(name for name, _ in pairs)
            values = []
            for key, index in zip(
                self.columns, self._positions([name for name, _ in pairs], line), strict=True
            ):
                name, value = ("", None) if index is None else pairs[index]
                if isinstance(value, list | tuple):
                    raise self._error(line, f"has several values for {name}. Give one, or change {key}.")
                if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
                    raise self._error(line, f"has half of a \\u pair in {name}. Complete or remove it.")
                seen |= set() if index is None else {key}
                values.append(json.dumps(value) if isinstance(value, bool) else value or "")
            if pairs:
                yield line, [value.strip() for value in values]
        for key in (key for key in self.columns if key not in seen):
            raise ValueError(
                f"{key}: no object in {self.path} has the key {self.columns[key]}. They have "
                f"{some(list(names), 12) or 'none'}. Name one of those."
            )

    def _json_objects(self, lines: list[str]) -> Iterator[tuple[int, Any]]:
        """Objects as tuples of pairs, which shows a repeated key. They may span lines, or be in one array."""
        decoder = json.JSONDecoder(
            object_pairs_hook=tuple,
            parse_int=str,
            parse_float=str,
            parse_constant=lambda _: None,
            strict=False,
        )
        text, between = "".join(lines), re.compile(r"[\s,]*")
        body = text.strip()
        line, counted, position, end = 1, 0, 0, len(text)
        if body.startswith("[") and body.endswith("]"):
            position, end = text.index("[") + 1, text.rindex("]")
        while (position := between.match(text, position).end()) < end:  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, position), position
            try:
                value, position = decoder.raw_decode(text, position)
            except (json.JSONDecodeError, RecursionError) as error:
                raise self._error(line, f"is not valid JSON ({error}). Correct or remove it.") from None
            if not isinstance(value, tuple):
                raise self._error(line, 'is not an object. Write each row as {"text": ..., "label": ...}.')
            yield line, value

    def _candidates(self, lines: list[str]) -> Iterator[tuple[int, str, list[str]]]:
        """Each of the first lines, divided by each separator, the most columns first."""
        filled = ((index, line) for index, line in enumerate(lines) if line.strip())
        for index, line in islice(filled, _LINES_ABOVE_HEADER):
            readings = [
                (separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
                for separator in ([self.separator] if self.separator else _SEPARATORS)
            ]
            for separator, cells in sorted(readings, key=lambda reading: -len(reading[1])):
                yield index, separator if len(cells) > 1 else _NO_SEPARATOR, cells

    def _find_header(self, lines: list[str]) -> tuple[int, str, list[str]] | None:
        csv.field_size_limit(2**31 - 1)
        for index, separator, cells in self._candidates(lines):
            if None not in self._positions(cells, index + 1):
                return index, separator, cells
        return None

    def _no_header(self, lines: list[str]) -> ValueError:
        def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
            index, _, cells = candidate
            return -self._positions(cells, index + 1).count(None), sum(map(bool, cells)) > 1

        index, _, cells = max(self._candidates(lines), key=merit)
        key = list(self.columns)[self._positions(cells, index + 1).index(None)]
        return ValueError(
            f"{key}: {self.path} has no column {self.columns[key]}. Line {index + 1} has "
            f"{some([repr(cell.strip()[:40]) for cell in cells], 12)}. Name one of those; without a header, "
            "give positions from 1, such as data.text_column=1 data.label_column=2."
        )

    def _delimited_rows(self, lines: list[str]) -> list[Row]:
        csv.field_size_limit(2**31 - 1)
        header: list[str] = []
        positions = [column - 1 for column in self.columns.values() if isinstance(column, int)]
        if len(positions) == len(self.columns):
            first, separator, width = 0, *self._regular_shape(lines, max(positions) + 1)
        elif found := self._find_header(lines):
            first, separator, header = found[0] + 1, *found[1:]
            positions = [index for index in self._positions(header, first) if index is not None]
            width = max(index for index, name in enumerate(header) if name.strip()) + 1
            if above := sum(bool(line.strip(' \t\n,;|"')) for line in lines[: first - 1]):
                log.info(f"{self.key}: {self.path} has its header on line {first}; skipped {above} above it.")
        else:
            raise self._no_header(lines)
        rows, names = [], [_plain(name) for name in header[:width]]
        for line, cells in self._records(lines, first, separator, positions):
            if any(cell.strip() for cell in cells[width:]):
                raise self._error(
                    line,
                    f"has {len(cells)} fields, not {width}. "
                    f"Put double quotes around text that holds {separator!r}.",
                )
            if not any(cell.strip() for cell in cells):
                continue
            # Joined files repeat their header.
            if (
                names
                and _plain(cells[0][:200]) == names[0]
                and [_plain(cell) for cell in cells[:width]] == names
            ):
                continue
            rows.append((line, [cells[index].strip() if index < len(cells) else "" for index in positions]))
        return rows

    def _regular_shape(self, lines: list[str], least: int) -> tuple[str, int]:
        """For a table without a header: the separator that gives its first rows one width, and that width."""
        shapes = {}
        for separator in [self.separator] if self.separator else _SEPARATORS:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            widths = [len(cells) for cells in islice(filter(any, reader), _LINES_ABOVE_HEADER)] or [0]
            width = max(widths, key=widths.count)
            if width >= max(2, least) and (self.separator or widths.count(width) >= 0.9 * len(widths)):
                shapes[separator] = width
        if "\t" in shapes:
            return "\t", shapes["\t"]
        if len(shapes) == 1:
            return shapes.popitem()
        if not shapes and least == 1:
            return _NO_SEPARATOR, 1
        raise ValueError(
            f"data.separator: no single separator gives the rows of {self.path} {least} columns or more. "
            "Set it, and check data.text_column and data.label_column."
        )

    def _records(self, lines: list[str], first: int, separator: str, positions: list[int]) -> list[Row]:
        literal = [(n, line[:-1].split(separator)) for n, line in enumerate(lines[first:], first + 1)]
        if self.quoted is False:
            return literal
        reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True, strict=True)
        records, line = [], first + 1
        try:
            for cells in reader:
                records.append((line, cells))
                line = first + reader.line_num + 1
        except csv.Error as error:
            # Many tab-separated files do not quote at all, and their text may begin with a quotation.
            regular = len({len(cells) for _, cells in literal if "".join(cells).strip()}) == 1
            if self.quoted is None and separator == "\t" and regular:
                log.info(f"{self.key}: {self.path} is not quoted (see line {line}), so quotes count as text.")
                return literal
            raise self._error(
                line,
                f"has a quote that is not closed where its field ends ({error}). Write a quote inside a "
                'field as "", or set data.quoted=false if quotes are just text.',
            ) from None
        if self.quoted is None and len(positions) > 1:
            self._check_swallowed(records, dict(literal), positions)
        return records

    def _check_swallowed(
        self, records: list[Row], literal: dict[int, list[str]], positions: list[int]
    ) -> None:
        """Two stray quotes make valid CSV of the rows between them, as one long text."""
        label = positions[1]
        labels = {cells[label].strip() for _, cells in records if label < len(cells)} - {""}
        for line, cells in records:
            spanned = [literal[line + extra] for extra in range(1 + sum(cell.count("\n") for cell in cells))]
            if len(spanned) > 1 and all(
                len(own) == len(cells) > label and own[label].strip() in labels for own in spanned[:2]
            ):
                raise self._error(
                    line,
                    f"opens a quote that takes in {len(spanned)} lines, which look like rows of their own. "
                    "If they are, close the quote or set data.quoted=false; if they are one text, set "
                    "data.quoted=true.",
                )
