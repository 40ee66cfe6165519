"""Writing files and folders so that a kill or a full disk leaves the old one whole."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL = ".partial"


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}{PARTIAL}")


def previous_of(path: Path) -> Path:
    """Where a folder waits while it is replaced, on a file system that cannot swap two names."""
    return path.with_name(f"{path.stem}.previous{path.suffix}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name beside ``path`` to write to, then syncs that file and renames it over ``path``."""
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
    if not (path.exists() and _swap(new, path)):
        if path.exists():
            erase(previous)
            path.rename(previous)
        new.rename(path)
    erase(previous)


def _swap(first: Path, second: Path) -> bool:
    """Exchanges two names in one step, where Linux and the file system can."""
    rename, here, exchange = getattr(ctypes.CDLL(None), "renameat2", None), -100, 2
    return rename is not None and rename(here, bytes(first), here, bytes(second), exchange) == 0


def erase(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove(path: Path) -> None:
    """Like ``erase``, but a kill never leaves half a folder under its name."""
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
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def copy(source: Path, target: Path) -> None:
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
    """A second name for ``source``, or a copy where the file system has no hard links."""
    with replacing(target) as partial:
        if source.is_dir():
            _fill(partial, source, link)
            return
        try:
            os.link(source, partial)
        except OSError:
            shutil.copyfile(source, partial)
