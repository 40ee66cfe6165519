"""Finds, lists and reads users' files."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from xopen import xopen

PREDICT_KEY = "predict.input"
_SYSTEM_NAMES = {"thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r"}


def locate(key: str, path: Path) -> Path:
    """Returns ``path``, with ``~`` and variables expanded if needed. An error names ``key``."""
    if path.exists():
        return path
    path = Path(os.path.expanduser(os.path.expandvars(path)))
    if path.exists():
        return path
    names = {other.name.casefold(): other for other in path.parent.glob("*")}
    near = difflib.get_close_matches(path.name.casefold(), names, n=1)
    hint = f"Did you mean {names[near[0]]}?" if near else f"Relative paths start from {Path.cwd()}."
    raise FileNotFoundError(f"{key}: {path} does not exist. {hint}")


def natural_sort_key(name: str) -> tuple[list[Any], str]:
    """Returns a sort key that puts 9 before 10, and does not depend on the file system or on letter case."""
    parts = re.split(r"([0-9]{1,18})", unicodedata.normalize("NFC", name).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def list_folder(folder: Path) -> list[Path]:
    """Returns a folder's entries in natural order, without hidden files, editor backups and system files."""
    return [
        folder / name
        for name in sorted(os.listdir(folder), key=natural_sort_key)
        if not (name.startswith((".", "~$")) or name.endswith("~") or name.casefold() in _SYSTEM_NAMES)
    ]


def walk(key: str, path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields ``path`` if it is a file, or else every file below it, in natural order.

    ``above`` holds the folders that are being walked already, so that a cycle of links ends.
    """
    if not path.exists():
        raise FileNotFoundError(f"{key}: {path} is a broken symbolic link. Fix or remove it.")
    if path.is_file():
        yield path
    elif not path.is_dir():
        raise ValueError(
            f"{key}: {path} is a pipe or a device, which cannot be read twice. Save it to a file."
        )
    elif (real := path.resolve()) not in above:
        # The listing knows which entries are files, which saves system calls for each of them.
        with os.scandir(path) as entries:
            files = {entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
        for entry in list_folder(path):
            if entry.name in files:
                yield entry
            else:
                yield from walk(key, entry, above | {real})


def read_blocks(key: str, path: Path, size: int) -> Iterator[bytes]:
    """Yields a file's bytes in blocks of ``size``, decompressing gzip, bzip2, xz and Zstandard.

    ``key`` is the config key that names the file, for error messages.
    """
    # Opened by descriptor, so that xopen goes by content: browsers unpack downloads and keep the name.
    with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
        try:
            yield from iter(partial(file.read, size), b"")
        except Exception as error:  # Each decompressor has its own exception types.
            raise ValueError(
                f"{key}: {path} is unreadable, or a damaged gzip, bzip2, xz or Zstandard file ({error}). "
                "Download it again."
            ) from error


def abbreviate(things: Sequence[object], most: int = 5) -> str:
    """Returns the first ``most`` of ``things`` as a list for a message, and the number of the rest."""
    rest = f" and {len(things) - most} more" if len(things) > most else ""
    return ", ".join(map(str, things[:most])) + rest
