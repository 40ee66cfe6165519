"""Reads the rows of JSON, Parquet and Arrow files, with each value as a CSV file would spell it."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..files import abbreviate
from ..records import Record, TextOptions, read_records
from ..records.columns import Columns, Row, normalize_name
from ..records.json_format import json_records
from ..records.record import Request


class _Repeated(list):
    """The values of a key that an object has more than once. It is refused only if its column is read."""


def _with_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        values[name] = _Repeated([values[name], value]) if name in values else value
    return values


# Numbers stay as they were written, since they may be the names of classes.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_with_repeats,
    parse_int=str,
    parse_float=str,
    parse_constant=lambda _: None,
    strict=False,
)


def json_rows(columns: Columns, encoding: str | None) -> list[Row]:
    """Returns the rows of JSON Lines, or of a JSON array of objects. A missing value is empty."""
    request = Request(columns.key, columns.path, _names(columns), TextOptions(encoding), None)
    return _rows(json_records(request, _DECODER), columns)


def arrow_rows(columns: Columns) -> list[Row]:
    """Returns the rows of a Parquet or an Arrow file. A missing value is empty."""
    return _rows(read_records(columns.key, columns.path, _names(columns)), columns)


def _names(columns: Columns) -> list[str]:
    return [str(column) for column in columns.wanted.values()]


def _rows(records: Iterable[Record], columns: Columns) -> list[Row]:
    rows = []
    present: dict[str, None] = {}
    for record in records:
        present |= dict.fromkeys(record.names)
        rows.append((record.line, list(_cells(record, columns))))
    for key, column in columns.wanted.items():
        if rows and normalize_name(str(column)) not in map(normalize_name, present):
            raise ValueError(
                f"{key}: {columns.path} has no column {column}. It has {abbreviate(list(present), 12)}. "
                "Name one of those."
            )
    return rows


def _cells(record: Record, columns: Columns) -> Iterator[str]:
    for key, column in columns.wanted.items():
        value = record.values.get(str(column), "")
        if isinstance(value, _Repeated):
            raise record.error(f"has the key {column} twice. Keep one.")
        if isinstance(value, bool) or (key in columns.list_keys and _is_flat_list(value)):
            yield json.dumps(value, ensure_ascii=False)
        elif isinstance(value, list | dict):
            raise record.error(columns.several_values(key))
        elif isinstance(value, float) and math.isnan(value):
            yield ""
        else:
            yield str(value).strip()


def _is_flat_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
