"""Writing files and folders so that a kill or a full disk leaves the old one intact."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from trainer.engine.checkpoint.files.remote import RemotePath

AnyPath = TypeVar("AnyPath", Path, RemotePath)

PARTIAL = ".partial"

# Linux's constants for renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def partial_of(path: AnyPath) -> AnyPath:
    """Returns the hidden name under which ``path`` is written until it is complete."""
    return path.with_name(f".{path.name}{PARTIAL}")


def previous_of(path: AnyPath) -> AnyPath:
    """Returns the name that a folder has while it is replaced, where the file system cannot swap names."""
    return path.with_name(f"{path.stem}.previous{path.suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name beside ``path`` to write to, then syncs that file and renames it over ``path``."""
    partial = partial_of(path)
    # A leftover may be a hard link to a good file.
    erase(partial)
    try:
        yield partial
        _sync(partial)
        _replace(partial, path)
        with suppress(OSError):
            _sync(path.parent)
    finally:
        erase(partial)


def _replace(new: Path, path: Path) -> None:
    if not new.is_dir() and not path.is_dir():
        os.replace(new, path)
        return
    previous = previous_of(path)
    if not path.exists():
        new.rename(path)
    elif not _swap(new, path):
        erase(previous)
        path.rename(previous)
        new.rename(path)
    erase(previous)


def _swap(first: Path, second: Path) -> bool:
    """Exchanges two names in one step, where Linux and the file system can. Returns whether it did."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def erase(path: Path) -> None:
    """Deletes a file or a folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Hides a file or folder and then deletes it, so that a kill never leaves half of it under its name."""
    erase(partial_of(path))
    erase(path.rename(partial_of(path)))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Writes ``text`` to ``path`` atomically, as UTF-8."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def copy(source: Path, target: Path) -> None:
    """Copies a file or a folder to ``target`` atomically."""
    with replacing(target) as partial:
        if source.is_dir():
            _fill(partial, source, copy)
        else:
            shutil.copyfile(source, partial)


def _fill(folder: Path, source: Path, transfer: Callable[[Path, Path], None]) -> None:
    folder.mkdir()
    for path in source.iterdir():
        transfer(path, folder / path.name)


def link(source: Path, target: Path) -> None:
    """Hard-links a file, or a folder's files, to ``target``. Where the file system cannot, it copies them."""
    with replacing(target) as partial:
        if source.is_dir():
            _fill(partial, source, link)
            return
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)
