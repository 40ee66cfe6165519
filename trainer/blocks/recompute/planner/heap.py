"""Hands freed memory back to the system, so that a lower peak is also less resident memory on a CPU.

glibc serves tensors of up to 32 MiB from its heap, where small, long-lived objects between them keep the
holes from being reused. The process would then grow almost as if nothing had been freed.
"""

import ctypes
import mmap
import sys
from contextlib import suppress
from functools import lru_cache

_LEAST_GROWTH = 16 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _resident() -> int:
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return 0


def trim() -> None:
    if _trim is not None:
        _trim(0)


class Heap:
    """Pages that are handed back must be faulted in again, so that waits until the process has grown."""

    def __init__(self, peak: int, enabled: bool) -> None:
        self.enabled = enabled and _trim is not None
        self.slack = max(_LEAST_GROWTH, peak // 8)
        self.ceiling = 0

    def tidy(self) -> None:
        if self.enabled and _resident() > self.ceiling:
            trim()
            self.ceiling = max(self.ceiling, _resident() + self.slack)


@lru_cache(16)
def heap_for(peak: int, enabled: bool) -> Heap:
    """The passes of one plan share a ceiling, so a process that has stopped growing pays nothing."""
    return Heap(peak, enabled)
