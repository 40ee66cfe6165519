"""Adds up intervals of time without making the host wait for a GPU."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class DeviceTimer:
    """On CUDA it records events in the current stream, so an interval counts once the GPU has passed it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = 0.0
        self._pending: deque[tuple[Any, Any]] = deque()

    def now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add_since(self, start: Any) -> None:
        if self._device.type == "cuda":
            self._pending.append((start, self.now()))
            self._add_finished()
        else:
            self._seconds += self.now() - start

    @contextmanager
    def running(self) -> Iterator[None]:
        start = self.now()
        yield
        self.add_since(start)

    def _add_finished(self) -> None:
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._seconds += start.elapsed_time(end) / 1000

    @property
    def seconds(self) -> float:
        self._add_finished()
        return self._seconds
