"""Reads chosen columns of a CSV, TSV, JSON, Parquet or Arrow file."""

import csv
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from ..records import file_format
from ..records.columns import Columns, Row
from ..records.csv_header import LINES_SEARCHED, find_header, missing_column_error, shape_without_header
from ..records.lines import read_lines
from ..records.reader import format_by_name
from .typed_rows import arrow_rows, json_rows

log = logging.getLogger(__name__)


def read_table(
    columns: Columns, encoding: str | None, separator: str | None, quoted: bool | None
) -> list[Row]:
    """Reads a table into memory.

    Args:
        columns: The file, and the columns to read. If only one is wanted, the file may be plain text.
        encoding: The encoding of a file that is not Unicode.
        separator: The character between fields, or None to find it.
        quoted: Whether double quotes enclose fields. None is yes, unless a TSV file is then invalid.

    Returns:
        Every row that is not blank. A missing value is an empty string.
    """
    key, path = columns.key, columns.path
    if has_no_lines(key, path, encoding):
        return arrow_rows(columns)
    lines = list(read_lines(key, path, encoding))
    if not any(line.strip() for line in lines):
        raise ValueError(f"{key}: {path} is empty. Name a file with rows in it.")
    csv.field_size_limit(2**31 - 1)
    may_be_plain_text = len(columns.wanted) == 1 and format_by_name(path) != "csv"
    if format_by_name(path) == "json" or re.match(r'\s*\{\s*"', "".join(lines[:LINES_SEARCHED])):
        rows = json_rows(columns, encoding)
    elif may_be_plain_text and not find_header(lines[:1], columns, separator):
        rows = [(number, [line.strip()]) for number, line in enumerate(lines, 1) if line.strip()]
    else:
        rows = list(_csv_rows(lines, columns, separator, quoted))
    if not rows:
        raise ValueError(f"{key}: {path} has no rows below its header. Add some.")
    return rows


def has_no_lines(key: str, path: Path, encoding: str | None) -> bool:
    """Whether ``path`` is a Parquet or an Arrow file, whose rows have numbers in place of lines."""
    return file_format(key, path, encoding) in ("parquet", "arrow")


def _csv_rows(
    lines: list[str], columns: Columns, separator: str | None, quoted: bool | None
) -> Iterator[Row]:
    start, header = 0, None
    indices = [column - 1 for column in columns.wanted.values() if isinstance(column, int)]
    if len(indices) == len(columns.wanted):
        separator, width = shape_without_header(lines, columns, separator)
    elif header := find_header(lines, columns, separator):
        start, separator, width = header.line, header.separator, header.width
        indices = [index for index in columns.find_in(header.names, start) if index is not None]
        if above := sum(bool(line.strip(' \t\n,;|"')) for line in lines[: start - 1]):
            log.info(
                f"{columns.key}: {columns.path} has its header on line {start}; skipped {above} above it."
            )
    else:
        raise missing_column_error(lines, columns, separator)
    unquoted = {number: line[:-1].split(separator) for number, line in enumerate(lines[start:], start + 1)}
    records = unquoted
    if quoted is not False:
        records = _quoted_records(lines, start, separator, columns, unquoted if quoted is None else None)
    if quoted is None and len(indices) > 1:
        _check_stray_quotes(records, unquoted, indices[1], columns)
    for line, cells in records.items():
        if any(cell.strip() for cell in cells[width:]):
            fix = f"Put double quotes around text that contains {separator!r}."
            raise columns.error(line, f"has {len(cells)} fields, not {width}. {fix}")
        if not any(cell.strip() for cell in cells):
            continue
        if header is None or not header.is_repeated_in(cells):
            yield line, [cells[index].strip() if index < len(cells) else "" for index in indices]


def _quoted_records(
    lines: list[str], start: int, separator: str, columns: Columns, unquoted: dict[int, list[str]] | None
) -> dict[int, list[str]]:
    """The cells of each row by its first line, or ``unquoted`` for a TSV file that is only valid that way."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    records, line = {}, start + 1
    try:
        for cells in reader:
            records[line] = cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        # Many TSV files do not quote at all, and their text may begin with a quotation mark.
        if unquoted and separator == "\t":
            widths = {len(cells) for cells in unquoted.values() if "".join(cells).strip()}
            if len(widths) == 1:
                log.info(
                    f"{columns.key}: {columns.path} is not quoted (see line {line}), so quotes are text."
                )
                return unquoted
        raise columns.error(
            line,
            f"has a quote that is not closed where its field ends ({error}). Write a quote inside a "
            'field as "", or set data.quoted=false if quotes are just text.',
        ) from None
    return records


def _check_stray_quotes(
    records: dict[int, list[str]], unquoted: dict[int, list[str]], label: int, columns: Columns
) -> None:
    """Two stray quotes turn the rows between them into one long text, which is still valid CSV."""
    labels = {cells[label].strip() for cells in records.values() if label < len(cells)} - {""}
    for line, cells in records.items():
        line_count = 1 + "".join(cells).count("\n")
        if line_count > 1 and all(
            len(own) == len(cells) > label and own[label].strip() in labels
            for own in (unquoted[line], unquoted[line + 1])
        ):
            raise columns.error(
                line,
                f"opens a quote that takes in {line_count} lines, which look like rows of their own. If they "
                "are, close the quote or set data.quoted=false; if they are one text, set data.quoted=true.",
            )
