"""Tells a record file's format, and reads it."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..decoding import NotText, read_text
from ..files import read_blocks
from .arrow_format import arrow_records, parquet_records
from .csv_format import csv_records
from .json_format import json_records
from .record import BrokenRecord, Record, Request, TextOptions

_READERS = {"json": json_records, "csv": csv_records, "parquet": parquet_records, "arrow": arrow_records}
_SUFFIXES = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|snappy)$")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"(\\.|[^"\\\n])*"\s*:')


def suffix_of(path: Path) -> str:
    """Returns a file's suffix in lower case, without that of its compression."""
    return Path(_COMPRESSED.sub("", path.name.casefold())).suffix


def format_by_name(path: Path) -> str | None:
    """Returns the format that a file's name announces, if any."""
    return _SUFFIXES.get(suffix_of(path))


def file_format(key: str, path: Path, encoding: str | None = None) -> str | None:
    """Tells a file's format by its name or its first bytes.

    Args:
        key: The config key that names the file, for error messages.
        path: The file.
        encoding: The encoding of a file that is not Unicode.

    Returns:
        "json" (also for JSON Lines), "csv" (also for TSV), "parquet", "arrow", or None for any other file.
    """
    if next(read_blocks(key, path, 5), b"") == b"PAR1\x15":
        return "parquet"
    if named := format_by_name(path):
        return named
    try:
        return "json" if _JSON_START.match(next(read_text(key, path, encoding), "")) else None
    except NotText:
        return None


def read_records(
    key: str,
    path: Path,
    columns: Sequence[str],
    options: TextOptions | None = None,
    on_broken: Callable[[BrokenRecord], None] | None = None,
) -> Iterator[Record]:
    """Reads one file, which may be compressed, in memory that does not grow with its length.

    Args:
        key: The config key that names the file, for error messages.
        path: The file. One of no known format is read as CSV.
        columns: The columns to read. Letter case and the choice of space, _ or - do not matter. A table that
            has none of them is refused. A JSON object that has none gives a record without values.
        options: How to read JSON and CSV files.
        on_broken: Is called with the error for each row that cannot be parsed, and the row is left out.
            None raises the error.

    Returns:
        The rows that are not blank, in order.
    """
    request = Request(key, path, columns, options or TextOptions(), on_broken)
    return _READERS[file_format(key, path, request.options.encoding) or "csv"](request)
