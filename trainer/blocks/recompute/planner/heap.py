"""Returns freed memory to the system, so that a lower peak is also less resident memory on a CPU.

glibc serves tensors of up to 32 MiB from its heap, where small, long-lived objects between them keep the
holes from being reused. The process would then grow almost as if nothing had been freed.
"""

import ctypes
import mmap
import sys
import time
from contextlib import suppress
from functools import lru_cache

_MIN_GROWTH_BYTES = 16 << 20
# Faster than the kernel hands out new pages.
_GROWTH_BYTES_A_SECOND = 8 << 30

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _resident_bytes() -> int:
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return 0


def trim() -> None:
    """Returns the heap's free pages to the system. Without glibc it does nothing."""
    if _trim is not None:
        _trim(0)


class Heap:
    """Trims the heap only once the process has grown, because returned pages must be faulted in again."""

    def __init__(self, peak: int, enabled: bool, min_slack: int = _MIN_GROWTH_BYTES) -> None:
        self.enabled = enabled and _trim is not None
        self.slack = max(min_slack, peak // 8)
        self.ceiling = 0
        self._next_look = 0.0

    def trim_if_grown(self) -> None:
        """Reading the process's size takes system calls, so it waits until it can be over the ceiling."""
        if not self.enabled or (now := time.monotonic()) < self._next_look:
            return
        resident = _resident_bytes()
        if resident > self.ceiling:
            trim()
            resident = _resident_bytes()
            self.ceiling = max(self.ceiling, resident + self.slack)
        self._next_look = now + (self.ceiling - resident) / _GROWTH_BYTES_A_SECOND


@lru_cache(16)
def heap_for(peak: int, enabled: bool) -> Heap:
    """Returns the ``Heap`` that all passes of one plan share, so that trimming stops when growth does."""
    return Heap(peak, enabled)
