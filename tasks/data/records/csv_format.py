"""Streams the rows of a CSV or TSV file."""

import csv
from collections.abc import Iterator
from itertools import chain, islice

from .csv_header import LINES_SEARCHED, Header, possible_headers
from .lines import read_lines
from .record import Record, Request


def csv_records(request: Request) -> Iterator[Record]:
    """Yields a record for each row below the header."""
    csv.field_size_limit(2**31 - 1)
    lines = read_lines(request.key, request.path, request.options.encoding)
    first = list(islice(lines, LINES_SEARCHED))
    if (header := _find_header(first, request)) is None:
        return
    indices = request.find_in(header.names, header.line)
    reader = csv.reader(
        chain(first[header.line :], lines),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if request.options.quoted else csv.QUOTE_NONE,
        # A text's leading spaces are kept, unless the header shows that a space follows each separator.
        skipinitialspace=f"{header.separator} " in first[header.line - 1],
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            # The quote may have taken in any number of rows, so this one cannot be skipped.
            raise ValueError(
                f"{request.key}: {request.path}, line {line}, has a quote that is not closed where its field "
                f'ends ({error}). Write a quote inside a field as "", or set data.quoted=false if quotes are '
                "just text."
            ) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[header.width :]):
            fix = f"Put double quotes around text that contains {header.separator!r}."
            request.report(line, f"has {len(cells)} fields, not {header.width}. {fix}")
        elif any(cell.strip() for cell in cells) and not header.is_repeated_in(cells):
            values = {column: cells[index] for column, index in indices.items() if index < len(cells)}
            yield Record(values, header.names, request.key, request.path, line)


def _find_header(lines: list[str], request: Request) -> Header | None:
    """The first line that names the most requested columns, or None for a blank file."""
    headers = list(possible_headers(lines, request.options.separator))
    if not headers:
        return None
    header = max(headers, key=lambda header: len(request.find_in(header.names, header.line)))
    if not request.find_in(header.names, header.line):
        raise request.missing_columns(header.names)
    return header
