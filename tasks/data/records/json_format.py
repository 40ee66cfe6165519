"""Streams the objects of JSON Lines, or of a JSON array. pyarrow's reader gives no lines, and no arrays."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from .lines import read_unfenced
from .record import Record, Request

# Concatenated files have byte-order marks inside, and old Windows programs end a file with Ctrl-Z.
_NEXT_VALUE = re.compile(r"[^\s,\ufeff\x1a]")
_NEXT_ROW = re.compile(r"\n(?=\ufeff?\{)")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
# The parser reports a value that is cut short, such as an escaped surrogate pair, at the value's start.
_LONGEST_LITERAL = 16


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        repeated = next((name for name, value in pairs if values[name] != value), None)
        if repeated is not None:
            raise ValueError(f"the key {repeated!r} has two values")
    return values


# pandas and Python write a missing value as NaN.
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=lambda _: None, strict=False)


class _Buffer:
    """The part of a text that is being parsed, and the line number at ``position``."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.pieces, self.text, self.position, self.line = pieces, "", 0, 1

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def extend(self) -> bool:
        """Doubles the unread text at least, so that a long row takes linear time. Is false at the end."""
        rest, more, length = self.text[self.position :], [], 0
        for piece in self.pieces:
            more.append(piece)
            length += len(piece)
            if length > len(rest):
                break
        self.text, self.position = rest + "".join(more), 0
        return bool(more)

    def seek(self, pattern: re.Pattern[str]) -> bool:
        """Advances to the next match of ``pattern``, which looks at three characters at most."""
        while not (found := pattern.search(self.text, self.position)):
            self.advance(max(self.position, len(self.text) - 2))
            if not self.extend():
                self.advance(len(self.text))
                return False
        self.advance(found.start())
        return True

    def decode(self, decoder: json.JSONDecoder) -> tuple[Any, int]:
        """Returns the value at ``position``, and the index after it."""
        while True:
            try:
                return decoder.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self.text) - _LONGEST_LITERAL or "Unterminated" in error.msg
                if not (at_end and self.extend()):
                    raise


def json_records(request: Request, decoder: json.JSONDecoder = _DECODER) -> Iterator[Record]:
    """Yields a record for each object that is not empty."""
    find_in = lru_cache(maxsize=256)(lambda names: request.find_in(names, line))
    for line, row, has_surrogates in _objects(request, decoder):
        names = tuple(row)
        found = ((column, row[names[index]]) for column, index in find_in(names).items())
        values = {column: value for column, value in found if value is not None}
        if has_surrogates and _has_lone_surrogate(values):
            request.report(line, "has half of a \\u surrogate pair. Complete or remove it.")
        else:
            yield Record(values, names, request.key, request.path, line)


def _objects(request: Request, decoder: json.JSONDecoder) -> Iterator[tuple[int, dict[str, Any], bool]]:
    """Each object, with its first line and whether its text has an escaped surrogate."""
    buffer = _Buffer(read_unfenced(request.key, request.path, request.options.encoding))
    in_array = False
    while buffer.seek(_NEXT_VALUE):
        if buffer.text[buffer.position] == ("]" if in_array else "["):
            in_array = not in_array
            buffer.advance(buffer.position + 1)
            continue
        line = buffer.line
        try:
            row, end = buffer.decode(decoder)
        except (ValueError, RecursionError) as error:
            cause = (
                error.msg.removesuffix(" starting at") if isinstance(error, json.JSONDecodeError) else error
            )
            problem = f"is not valid JSON ({cause}). Correct or remove it."
            if in_array:
                # Nothing shows where the next row of an array starts, so this one cannot be skipped.
                raise ValueError(f"{request.key}: {request.path}, line {line}, {problem}") from None
            request.report(line, problem)
            buffer.seek(_NEXT_ROW)
            continue
        if not isinstance(row, dict):
            request.report(line, 'is not an object. Write each row as {"name": value, ...}.')
        elif row:
            yield line, row, bool(_ESCAPED_SURROGATE.search(buffer.text, buffer.position, end))
        buffer.advance(end)
    if in_array:
        raise ValueError(
            f"{request.key}: {request.path} ends on line {buffer.line} inside its array, so rows may be "
            "missing. Copy the file again, or close the array with ]."
        )


def _has_lone_surrogate(row: dict[str, Any]) -> bool:
    return re.search("[\ud800-\udfff]", json.dumps(row, ensure_ascii=False)) is not None
