"""Holds offloaded storages until backward: in a file on disk, or in pinned host memory."""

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
from trainer.chain.audience import for_reader

Load = Callable[[], UntypedStorage]

# A power of two, since torch rounds each pinned allocation up to one.
_PAGE_BYTES = 1 << 26


class Store(Protocol):
    """A place off the device for storages."""

    def put(self, storage: UntypedStorage) -> Load:
        """Copies ``storage`` into the store, and returns a function that loads it back onto its device."""

    def flush(self) -> None:
        """Finishes any copy that is under way, and drops the references to the original storages."""


def memory_of(tensor: Tensor) -> memoryview:
    """Returns a view of a CPU byte tensor's memory.

    ``numpy()`` would make the storage unresizable for good.
    """
    return memoryview((ctypes.c_char * len(tensor)).from_address(tensor.data_ptr()) if len(tensor) else b"")


class Disk:
    """A store in one unnamed temporary file, which the system frees however the process ends."""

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
                cause = f"recompute cannot write activations to {self.folder}: {error.strerror}."
                fix = for_reader("Make room there, or name another folder in strategy.recompute.scratch")
                raise OSError(error.errno, f"{cause} {fix}") from None
            self.end += size
        return lambda: self._read(start, size).to(device).untyped_storage()

    def _read(self, start: int, size: int) -> Tensor:
        host = torch.empty(size, dtype=torch.uint8, device="cpu")
        file: Any = self.file
        with self.lock:
            self._transfer(file.readinto, start, host)
        return host

    def _transfer(self, move: Callable[[Any], int], start: int, host: Tensor) -> None:
        """Calls ``move``, the file's ``write`` or ``readinto``, until all of ``host`` is transferred."""
        assert self.file is not None
        self.file.seek(start)
        rest = memory_of(host)
        while len(rest):
            count = move(rest)
            if not count:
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
        """Returns pieces of ``size`` bytes in all.

        A page returns to torch's cache when its pieces are freed.
        """
        pieces = []
        while size:
            if not len(self.rest):
                self.rest = torch.empty(_PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
            pieces.append(self.rest[:size])
            self.rest = self.rest[size:]
            size -= len(pieces[-1])
        return pieces


class _HostCopy:
    """One offloaded storage, as pieces of pinned pages."""

    def __init__(self, pieces: list[Tensor]) -> None:
        self.pieces = pieces
        self.sizes = [len(piece) for piece in pieces]
        self.incoming: tuple[Tensor, torch.cuda.Event] | None = None
        """If it is being prefetched, the tensor on the device and the event that ends the copy."""
        self.taken = False


class Host:
    """A store in pinned host memory, which is filled and emptied on a side CUDA stream.

    At most one copy is under way in each direction, so the device holds at most one extra storage. Device
    memory always belongs to the compute stream, which waits for a copy before the memory is freed.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pages = PinnedPages()
        self.outgoing: tuple[Tensor, torch.cuda.Event] | None = None
        self.waiting: list[weakref.ref[_HostCopy]] = []
        self.prefetched: _HostCopy | None = None

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> torch.cuda.Event:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        event: torch.cuda.Event = self.stream.record_event()
        return event

    def put(self, storage: UntypedStorage) -> Load:
        self.flush()
        source = as_bytes(storage)
        host_copy = _HostCopy(self.pages.take(len(source)))
        self.outgoing = source, self._copy(host_copy.pieces, source.split_with_sizes(host_copy.sizes))
        self.waiting.append(weakref.ref(host_copy))
        return lambda: self._take(host_copy)

    def flush(self) -> None:
        if self.outgoing is not None:
            torch.cuda.current_stream(self.device).wait_event(self.outgoing[1])
            self.outgoing = None

    def _fetch(self, host_copy: _HostCopy) -> tuple[Tensor, torch.cuda.Event]:
        target = torch.empty(sum(host_copy.sizes), dtype=torch.uint8, device=self.device)
        return target, self._copy(target.split_with_sizes(host_copy.sizes), host_copy.pieces)

    def _take(self, host_copy: _HostCopy) -> UntypedStorage:
        """Returns the storage on the device, and starts prefetching the one that is likely to be next."""
        target, event = host_copy.incoming or self._fetch(host_copy)
        torch.cuda.current_stream(self.device).wait_event(event)
        host_copy.incoming = None
        host_copy.taken = True
        # Backward asks for storages in about the reverse of the order in which they were put.
        while self.waiting and (self.prefetched is None or self.prefetched.taken):
            self.prefetched = self.waiting.pop()()
            if self.prefetched is not None and not self.prefetched.taken:
                self.prefetched.incoming = self._fetch(self.prefetched)
                # Backward may never ask for it, and then nothing else waits for this copy.
                self.prefetched.incoming[0].record_stream(self.stream)
        return target.untyped_storage()
