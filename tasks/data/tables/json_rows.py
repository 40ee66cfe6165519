"""Reads rows from JSON Lines, or from a JSON array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..files import abbreviate
from ..records.columns import Columns, Row, is_flat_list, normalize_name

# Objects become tuples of pairs, so that a repeated key is noticed. Numbers stay as they were written.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_NEXT_VALUE = re.compile(r"[^\s,]")


def json_rows(text: str, columns: Columns) -> Iterator[Row]:
    """Yields the values of ``columns`` for each object in a file's ``text``. A missing value is empty."""
    all_names: dict[str, None] = {}
    for line, pairs in _objects(text, columns):
        names = [name for name, _ in pairs]
        all_names |= dict.fromkeys(names)
        values = []
        for key, index in zip(columns.wanted, columns.find_in(names, line), strict=True):
            name, value = ("", None) if index is None else pairs[index]
            if key in columns.list_keys and is_flat_list(value):
                value = json.dumps(value, ensure_ascii=False)
            if isinstance(value, list | tuple):
                raise columns.error(line, columns.several_values(key))
            value = json.dumps(value) if isinstance(value, bool) else value or ""
            if re.search("[\ud800-\udfff]", value):
                raise columns.error(
                    line, f"has half of a \\u surrogate pair in {name}. Complete or remove it."
                )
            values.append(value.strip())
        if pairs:
            yield line, values
    for key, column in columns.wanted.items():
        if normalize_name(str(column)) not in map(normalize_name, all_names):
            raise ValueError(
                f"{key}: no object in {columns.path} has the key {column}. They have "
                f"{abbreviate(list(all_names), 12) or 'none'}. Name one of those."
            )


def _objects(text: str, columns: Columns) -> Iterator[tuple[int, Any]]:
    """Each object and its first line. ``json.loads`` gives no lines, and stops after one object."""
    line, counted, position, end = 1, 0, 0, len(text)
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        position, end = text.index("[") + 1, text.rindex("]")
    while found := _NEXT_VALUE.search(text, position, end):
        line += text.count("\n", counted, found.start())
        counted = found.start()
        try:
            value, position = _DECODER.raw_decode(text, found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            raise columns.error(line, f"is not valid JSON ({error}). Correct or remove it.") from None
        if not isinstance(value, tuple):
            raise columns.error(line, 'is not an object. Write each row as {"text": ..., "label": ...}.')
        yield line, value
