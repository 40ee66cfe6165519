"""Arrays that are computed once from files, kept on disk and read through a memory map."""

import hashlib
import json
import mmap
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

# Raise it whenever a reader starts to give other values for the same file.
_FORMAT = 1
_MOST_RESIDENT = 1 << 24

Facts = dict[str, Any]


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:32]


class Mapped:
    """A file's bytes. A large one gives its pages back after each read, so memory use stays flat."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            self.size = os.fstat(file.fileno()).st_size
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else None

    def read(self, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        if self._map is None:
            return np.empty(0, dtype)
        values = np.frombuffer(self._map[start * dtype.itemsize : stop * dtype.itemsize], dtype)
        if self.size > _MOST_RESIDENT and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker maps the file again, and gets no copy of it.
        return Mapped, (self.path,)


def cached(
    folder: Path | None, identity: Any, sources: Sequence[Path], write: Callable[[IO[bytes]], Facts]
) -> tuple[Mapped, Facts]:
    """What ``write`` wrote and returned. It runs again, in one process, when a source has changed.

    An entry replaces the older one of the same ``identity``, so edits do not fill the disk.
    """
    folder = (folder or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "chain-trainer").expanduser()
    name = digest(_FORMAT, identity)
    # Copying can keep a file's size and modification time, but not its change time.
    stamp = digest([(path, (s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for path in sources])
    data, notes, partial = (folder / f"{name}{end}" for end in (f"-{stamp}.bin", ".json", ".partial"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            with suppress(OSError, ValueError, KeyError):
                known = json.loads(notes.read_text())
                if (known["stamp"], known["size"]) == (stamp, data.stat().st_size):
                    return Mapped(data), known["facts"]
            for stale in folder.glob(f"{name}-*.bin"):
                stale.unlink()
            try:
                with partial.open("wb") as file:
                    facts = write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(data)
            finally:
                partial.unlink(missing_ok=True)
            notes.write_text(json.dumps({"stamp": stamp, "size": data.stat().st_size, "facts": facts}))
            return Mapped(data), facts
    except OSError as error:
        if error.filename and Path(error.filename) in sources:
            raise
        raise ValueError(
            f"data.cache_dir: {folder} cannot be written ({error.strerror}). Name another folder."
        ) from error
