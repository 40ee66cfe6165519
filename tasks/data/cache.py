"""A disk cache of arrays that are computed from files, and read through a memory map."""

import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

# Increase this whenever a reader starts to give other values for the same file.
_FORMAT = 2
_MAX_RESIDENT_BYTES = 1 << 24
# One system call reads less than 2 GiB.
_LONGEST_READ = 1 << 30

Metadata = dict[str, Any]
"""JSON values that are cached beside an array."""


def digest(*values: Any) -> str:
    """Returns a hash of JSON values. Other values, such as paths, count as their text."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


class MappedFile:
    """A memory-mapped file. A large one is read with ``pread`` instead, so that memory use stays constant."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size
        # Mapped pages stay in the process's memory. Releasing them would cost a page fault for each read.
        is_small = 0 < self.size <= _MAX_RESIDENT_BYTES
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) if is_small else None

    def read(self, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        """Returns a copy of the values from index ``start`` to ``stop``, counted in items of ``dtype``."""
        first, end, _ = slice(start * dtype.itemsize, stop * dtype.itemsize).indices(self.size)
        if self._map is not None:
            return np.frombuffer(self._map[first:end], dtype)
        starts = range(first, end, _LONGEST_READ)
        parts = (os.pread(self._descriptor, min(_LONGEST_READ, end - offset), offset) for offset in starts)
        return np.frombuffer(b"".join(parts), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file again instead of receiving a copy of its contents.
        return MappedFile, (self.path,)


def cached(
    folder: Path | None, identity: Any, sources: Sequence[Path], write: Callable[[IO[bytes]], Metadata]
) -> tuple[MappedFile, Metadata]:
    """Returns a cache entry. If it is missing or a source has changed, one process writes it first.

    Args:
        folder: The cache's folder. None is ``chain-trainer`` in the user's cache folder.
        identity: JSON values that identify the entry. A new entry replaces the old one of the same identity,
            so that editing a source does not fill the disk.
        sources: The files that the entry is computed from.
        write: Writes the array to the file that it is given, and returns the metadata.

    Returns:
        The array's file, and the metadata.
    """
    folder = (folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "chain-trainer").expanduser()
    name = digest(_FORMAT, identity)
    # Copying can keep a file's size and modification time, but not its change time.
    stats = [(path, path.stat()) for path in sources]
    stamp = digest([(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats])
    data = folder / f"{name}-{stamp}.bin"
    index = folder / f"{name}.json"
    partial = folder / f"{name}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            with suppress(OSError, ValueError, KeyError):
                known = json.loads(index.read_text())
                if (known["stamp"], known["size"]) == (stamp, data.stat().st_size):
                    return MappedFile(data), known["metadata"]
            for stale in folder.glob(f"{name}-*.bin"):
                stale.unlink()
            try:
                with partial.open("wb") as file:
                    metadata = write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(data)
            finally:
                partial.unlink(missing_ok=True)
            index.write_text(json.dumps({"stamp": stamp, "size": data.stat().st_size, "metadata": metadata}))
            return MappedFile(data), metadata
    except OSError as error:
        if error.filename and Path(error.filename) in sources:
            raise
        raise ValueError(
            f"data.cache_dir: {folder} cannot be written ({error.strerror}). Name another folder."
        ) from error
