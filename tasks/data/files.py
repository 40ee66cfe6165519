"""Finding, listing and opening users' files."""

import difflib
import gzip
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

PREDICT_KEY = "predict.input"

_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}


def locate(key: str, path: Path) -> Path:
    if path.exists():
        return path
    path = Path(os.path.expanduser(os.path.expandvars(path)))
    if path.exists():
        return path
    names = {other.name.casefold(): other for other in path.parent.glob("*")}
    near = difflib.get_close_matches(path.name.casefold(), names, n=1)
    hint = f"Did you mean {names[near[0]]}?" if near else f"Paths start from {Path.cwd()}."
    raise FileNotFoundError(f"{key}: {path} does not exist. {hint}")


def natural(name: str) -> tuple[list[Any], str]:
    """A sort key that puts 9 before 10, and does not depend on the file system or on letter case."""
    parts = re.split(r"([0-9]{1,18})", unicodedata.normalize("NFC", name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files and those that editors and file managers leave."""
    return sorted(
        (
            path
            for path in folder.iterdir()
            if not (path.name.startswith((".", "~$")) or path.name.endswith("~"))
            and path.name.casefold() not in _SYSTEM_NAMES
        ),
        key=lambda path: natural(path.name),
    )


def walk(key: str, path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """``path`` if it is a file, or else every file below it."""
    if not path.exists():
        raise FileNotFoundError(
            f"{key}: {path} is a link to something that does not exist. Mend or remove it."
        )
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise ValueError(f"{key}: {path} is not a regular file, and data is read twice. Save it to one.")
    elif (real := path.resolve()) not in above:
        for entry in entries(path):
            yield from walk(key, entry, above | {real})


@contextmanager
def opened(key: str, path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    """Unpacks gzip, whatever the name says: browsers unpack downloads without renaming them."""
    with path.open("rb") as file:
        if not file.peek(3).startswith(b"\x1f\x8b\x08"):
            yield file
            return
        try:
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield unpacked
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{key}: {path} is a damaged gzip file ({error}). Fetch it again.") from error


def some(things: Sequence[object], most: int = 5) -> str:
    rest = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + rest
