"""Where offloaded storages wait for backward."""

import ctypes
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner.operations import as_bytes

Load = Callable[[], UntypedStorage]

# A power of two, since torch rounds each pinned allocation up to one.
_PAGE_BYTES = 1 << 26


class Store(Protocol):
    def put(self, storage: UntypedStorage) -> Load:
        """Takes a copy, and returns the function that brings it back."""

    def flush(self) -> None:
        """Lets go of every storage that was put."""


def memory_of(tensor: Tensor) -> memoryview:
    """A byte tensor's own memory. ``numpy()`` would mark the storage as fixed in size for good."""
    return memoryview((ctypes.c_char * len(tensor)).from_address(tensor.data_ptr()) if len(tensor) else b"")


class Disk:
    """One file without a name, so that the system frees it however the process ends."""

    def __init__(self, folder: str | None) -> None:
        self.folder = folder or tempfile.gettempdir()
        self.file: IO[bytes] | None = None
        self.end = 0
        # Each device has its own backward thread.
        self.lock = threading.Lock()

    def put(self, storage: UntypedStorage) -> Load:
        host, device = as_bytes(storage).cpu(), storage.device
        with self.lock:
            start, size = self.end, len(host)
            try:
                if self.file is None:
                    self.file = tempfile.TemporaryFile(prefix="offload-", dir=self.folder, buffering=0)  # noqa: SIM115
                    weakref.finalize(self, self.file.close)
                self._transfer(self.file.write, start, host)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"recompute cannot write activations to {self.folder}: {error.strerror}. "
                    "Make room there, or name another folder in strategy.recompute.scratch",
                ) from None
            self.end += size
        return lambda: self._read(start, size).to(device).untyped_storage()

    def _read(self, start: int, size: int) -> Tensor:
        host = torch.empty(size, dtype=torch.uint8, device="cpu")
        file: Any = self.file
        with self.lock:
            self._transfer(file.readinto, start, host)
        return host

    def _transfer(self, move: Callable[[Any], int], start: int, host: Tensor) -> None:
        assert self.file is not None
        self.file.seek(start)
        rest = memory_of(host)
        while len(rest):
            if not (count := move(rest)):
                raise OSError(f"The scratch file in {self.folder} is shorter than what was written to it.")
            rest = rest[count:]

    def flush(self) -> None:
        pass


def is_in_memory(folder: str) -> bool:
    """Whether the folder is on a file system that lives in RAM. Only Linux can tell."""
    try:
        mounts = [line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines()]
    except OSError:
        return False
    above = {Path(point): kind for point, kind in mounts if Path(folder).resolve().is_relative_to(point)}
    return bool(above) and above[max(above, key=lambda point: len(point.parts))] in ("tmpfs", "ramfs")


class PinnedPages:
    """Lays storages end to end in pinned pages of one size.

    torch never gives pinned memory back, and reuses a block only for a request that rounds to its size.
    A block for each storage could so take twice the bytes, and more again with each new batch shape.
    """

    def __init__(self) -> None:
        self.rest = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, size: int) -> list[Tensor]:
        """Pieces of ``size`` bytes in all. A page returns to torch's cache when its pieces are freed."""
        pieces = []
        while size:
            if not len(self.rest):
                self.rest = torch.empty(_PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            pieces.append(self.rest[:size])
            self.rest, size = self.rest[size:], size - len(pieces[-1])
        return pieces


class _Parcel:
    def __init__(self, pieces: list[Tensor]) -> None:
        self.pieces, self.sizes = pieces, [len(piece) for piece in pieces]
        self.arriving: tuple[Tensor, Any] | None = None
        self.taken = False


class Host:
    """Pinned memory, filled and emptied on a side stream.

    One copy at most is under way in each direction, so the device holds at most one extra storage.
    Device memory always belongs to the computing stream, which waits for a copy before it is freed.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.pages = PinnedPages()
        self.leaving: tuple[Tensor, Any] | None = None
        self.waiting: list[weakref.ref[_Parcel]] = []
        self.ahead: _Parcel | None = None

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self.stream.record_event()

    def put(self, storage: UntypedStorage) -> Load:
        self.flush()
        source = as_bytes(storage)
        parcel = _Parcel(self.pages.take(len(source)))
        self.leaving = source, self._copy(parcel.pieces, source.split_with_sizes(parcel.sizes))
        self.waiting.append(weakref.ref(parcel))
        return lambda: self._take(parcel)

    def flush(self) -> None:
        if self.leaving is not None:
            torch.cuda.current_stream(self.device).wait_event(self.leaving[1])
            self.leaving = None

    def _fetch(self, parcel: _Parcel) -> tuple[Tensor, Any]:
        target = torch.empty(sum(parcel.sizes), dtype=torch.uint8, device=self.device)
        return target, self._copy(target.split_with_sizes(parcel.sizes), parcel.pieces)

    def _take(self, parcel: _Parcel) -> UntypedStorage:
        target, event = parcel.arriving or self._fetch(parcel)
        torch.cuda.current_stream(self.device).wait_event(event)
        parcel.arriving, parcel.taken = None, True
        # Backward asks for storages in about the reverse of the order in which they were put.
        while self.waiting and (self.ahead is None or self.ahead.taken):
            self.ahead = self.waiting.pop()()
            if self.ahead is not None and not self.ahead.taken:
                self.ahead.arriving = self._fetch(self.ahead)
                # Backward may never ask for it, and then nothing else waits for this copy.
                self.ahead.arriving[0].record_stream(self.stream)
        return target.untyped_storage()
