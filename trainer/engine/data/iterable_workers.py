"""Reads a stream in batches, with or without worker processes, from any point of a pass."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.chain import randomness
from trainer.chain.seeds import derive
from trainer.engine.data import fingerprint
from trainer.engine.data.base import (
    DatasetProxy,
    RequestSampler,
    is_ordinary,
    is_stateful,
    unchanged,
    worker_options,
)
from trainer.engine.data.stream_state import StreamState, signature

StreamSnapshot = tuple[int, Any]
"""The number of batches that a worker has given in a pass, and the state of its stream after them."""
START: StreamSnapshot = (0, None)

# Every batch of a stream with a state_dict is digested, so that must be cheap. A prime avoids even strides.
_DIGESTED_VALUES = 4093


@dataclass
class BatchInfo:
    """What a worker reports with each batch, and once more, without a batch, at the end of its pass."""

    worker: int
    number: int
    """How many batches the worker gave before this one, in this pass."""
    state: Any = None
    """The stream's state after the batch, if the stream has a ``state_dict`` and has not ended."""
    digest: str | None = None
    """The batch's digest, if the stream has a ``state_dict``."""
    before: str | None = None
    """The stream's signature at the start of the pass. Only the first report has it."""
    after: str | None = None
    """The stream's signature at the end of the pass. Only the last report has it."""


Item = tuple[list[Any], BatchInfo]
"""A list that holds one batch, or none at the end of a worker's pass, and the worker's report."""


class IterableWorkers:
    """Reads the stream of a user's loader. A loader without worker processes counts as one worker.

    The stream is the dataset of an ordinary DataLoader, and otherwise the loader itself.
    """

    def __init__(self, loader: Any) -> None:
        ordinary = is_ordinary(loader)
        self.stream = loader.dataset if ordinary else loader
        self.processes: int = loader.num_workers if ordinary else 0
        self.persistent = bool(self.processes and loader.persistent_workers)
        self.keeps_stream = self.persistent or not self.processes
        """Whether a pass finds the stream as the previous one left it. New workers take new copies."""
        batch_size = loader.batch_size if ordinary else None
        self.batches_to_verify = max(4, -(-64 // (batch_size or 4)))
        """How many batches must agree before a state is trusted: enough to rule out chance."""
        self.state = StreamState(self.stream)
        self._reader = _StreamReader(self.state, loader if ordinary else None)
        self._options = worker_options(loader) if ordinary else {}
        self._requests = RequestSampler()
        self._persistent_pool: DataLoader | None = None

    def open(self, seed: int, worker_seed: int, snapshots: list[StreamSnapshot]) -> Iterator[Item]:
        """Returns the rest of a pass, in the order of a run that never stopped.

        Args:
            seed: The seed from which that of each batch is derived.
            worker_seed: The seed with which new worker processes start.
            snapshots: Where each worker starts.
        """
        requests = [(seed, worker, *snapshot) for worker, snapshot in enumerate(snapshots)]
        if not self.processes:
            return self._reader.read(*requests[0])
        # A DataLoader sends requests round-robin, so each worker gets one that starts its pass. Every empty
        # request after that asks for the worker's next item.
        self._requests.requests = chain(requests, repeat(()))
        pool = self._persistent_pool
        if pool is None:
            pool = DataLoader(
                self._reader,
                batch_size=None,
                sampler=self._requests,
                collate_fn=unchanged,
                generator=torch.Generator().manual_seed(worker_seed),
                **self._options,
            )
        if self.persistent:
            self._persistent_pool = pool
        return _round_robin(iter(pool), snapshots)

    def enter_trial(self) -> None:
        """Adapts to a forked process, which can use neither CUDA nor its parent's workers and fork server."""
        self._options |= {"pin_memory": False, "multiprocessing_context": "fork"}

    def close(self) -> None:
        """Ends any persistent workers."""
        self._persistent_pool = None


class _StreamReader(DatasetProxy, Dataset):
    """Presents a stream as a map-style dataset, so that requests can tell each worker where to start."""

    def __init__(self, state: StreamState, loader: DataLoader | None) -> None:
        vars(self).update(
            wrapped=state.stream,
            _state=state,
            _batching=(None, False) if loader is None else (loader.batch_size, loader.drop_last),
            _collate=unchanged if loader is None else loader.collate_fn,
        )

    def __getitem__(self, request: tuple) -> Item | None:
        if request:
            vars(self)["_items"] = self.read(*request)
        return next(self._items, None)

    def read(self, seed: int, worker: int, number: int, state: Any) -> Iterator[Item]:
        """Yields a worker's items from batch ``number`` on, after loading ``state`` if there is one."""
        stream = self.wrapped
        batch_size, drop_last = self._batching
        self._state.forget_load()
        if state is not None:
            self._state.load(state)
        before = signature(stream) if number == 0 else None
        samples = None
        while True:
            randomness.reseed(derive(seed, worker, number))
            if samples is None:
                samples = iter(stream)
            chunk = list(islice(samples, batch_size or 1))
            if len(chunk) < (batch_size or 1):
                break
            batch = self._collate(chunk if batch_size else chunk[0])
            yield [batch], BatchInfo(worker, number, self._state.take(), self._digest(batch), before)
            number += 1
            before = None
        self._state.forget_load()
        if chunk and not drop_last:
            # The stream has reached its end, where it may have rewound itself, so its state is of no use.
            batch = self._collate(chunk)
            yield [batch], BatchInfo(worker, number, None, self._digest(batch), before)
            number += 1
            before = None
        yield [], BatchInfo(worker, number, before=before, after=signature(stream))

    def _digest(self, batch: Any) -> str | None:
        return fingerprint.digest(batch, _DIGESTED_VALUES) if is_stateful(self.wrapped) else None


def _round_robin(items: Iterator[Item | None], snapshots: list[StreamSnapshot]) -> Iterator[Item]:
    """Reorders the workers' items: a DataLoader starts with worker 0, but the run may have stopped at any."""
    given = {worker: number for worker, (number, _) in enumerate(snapshots)}
    waiting: dict[int, deque[Item]] = {worker: deque() for worker in given}
    while given:
        worker = min(given, key=lambda worker: (given[worker], worker))
        while not waiting[worker]:
            item = next(items)
            if item is not None:
                waiting[item[1].worker].append(item)
        found, info = waiting[worker].popleft()
        given[worker] += 1
        if not found:
            del given[worker]
        yield found, info
