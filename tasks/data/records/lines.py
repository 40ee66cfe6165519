"""Reads the text of a record file as people save it, without what surrounds its rows."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ..decoding import read_text

_OPENING_FENCE = re.compile(r"\A(\s*)```\w* *(?=\n)")
_CLOSING_FENCE = re.compile(r"(?<=\n) *```\s*\Z")


def read_unfenced(key: str, path: Path, encoding: str | None) -> Iterator[str]:
    """Yields what ``read_text`` does, with blank lines in place of a Markdown code fence around it."""
    pieces = read_text(key, path, encoding)
    text, is_fenced = _OPENING_FENCE.subn(r"\1", next(pieces, ""))
    if is_fenced:
        # A file that was pasted from a chat or a page is small.
        yield _CLOSING_FENCE.sub("", "".join([text, *pieces]))
    else:
        yield from chain([text], pieces)


def read_lines(key: str, path: Path, encoding: str | None) -> Iterator[str]:
    """Yields each line with its line feed.

    Concatenated files have byte-order marks inside, and old Windows programs end a file with Ctrl-Z. Both are
    left out.
    """
    start: list[str] = []
    for piece in read_unfenced(key, path, encoding):
        *complete, rest = piece.split("\n")
        for end in complete:
            yield "".join([*start, end, "\n"]).lstrip("\ufeff")
            start = []
        start.append(rest)
    if last := "".join(start).lstrip("\ufeff").rstrip("\x1a"):
        yield last + "\n"
