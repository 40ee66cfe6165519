"""Reads a stream in batches, in one lane for each worker, from any point of a pass."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.chain import randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.base import Feed, StandIn, is_ordinary, is_stateful, unchanged, worker_options
from trainer.engine.data.stream_state import StreamState, signature

Anchor = tuple[int, Any]
"""A number of batches that a lane has given, and the stream's state after them."""
START: Anchor = (0, None)

# Every batch of a stream with a state_dict is digested, so that must be cheap. A prime avoids even strides.
_DIGESTED_VALUES = 4093


@dataclass
class Note:
    """Comes with each batch of a lane, and once more, without a batch, at its end."""

    lane: int
    number: int
    state: Any = None
    digest: str | None = None
    """Of the batch, if the stream has a ``state_dict``."""
    before: str | None = None
    """In the first note of a pass: the stream's signature at its start."""
    after: str | None = None
    """At the end: the stream's signature."""


Item = tuple[list[Any], Note]


class IterableWorkers:
    def __init__(self, loader: Any) -> None:
        ordinary = is_ordinary(loader)
        self.loader = loader
        self.stream = loader.dataset if ordinary else loader
        self.workers = loader.num_workers if ordinary else 0
        self.persistent = bool(self.workers and loader.persistent_workers)
        self.keeps_stream = self.persistent or not self.workers
        """Whether one pass finds the stream as the one before left it. New workers take new copies."""
        batch_size = loader.batch_size if ordinary else None
        self.window = max(4, -(-64 // (batch_size or 4)))
        """How many batches must agree before a state is trusted: enough that chance cannot make them."""
        self.state = StreamState(self.stream)
        self._source = _Source(self.state, loader if ordinary else None)
        self._options = worker_options(loader) if ordinary else {}
        self._feed = Feed()
        self._pool: DataLoader | None = None

    def open(self, seed: int, worker_seed: int, anchors: list[Anchor]) -> Iterator[Item]:
        """The rest of a pass, in the order of a run that never stopped."""
        requests = [(seed, lane, *anchor) for lane, anchor in enumerate(anchors)]
        if not self.workers:
            return self._source.read(*requests[0])
        # A DataLoader hands requests to its workers in turn, so each lane stays with one worker.
        self._feed.requests = chain(requests, repeat(()))
        pool = (
            self._pool
            if self._pool is not None
            else DataLoader(
                self._source,
                batch_size=None,
                sampler=self._feed,
                collate_fn=unchanged,
                generator=torch.Generator().manual_seed(worker_seed),
                **self._options,
            )
        )
        self._pool = pool if self.persistent else None
        return _in_turn(iter(pool), anchors)

    def enter_trial(self) -> None:
        """In a forked process, which can use neither CUDA nor its parent's workers and fork server."""
        self._options |= {"pin_memory": False, "multiprocessing_context": "fork"}

    def close(self) -> None:
        self._pool = None


class _Source(StandIn, Dataset):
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

    def read(self, seed: int, lane: int, number: int, state: Any) -> Iterator[Item]:
        stream, (size, drop_last) = self.wrapped, self._batching
        self._state.forget_load()
        if state is not None:
            self._state.load(state)
        before = signature(stream) if number == 0 else None
        samples = None
        for number in count(number):  # noqa: B020
            randomness.reseed(randomness.derive(seed, lane, number))
            samples = iter(stream) if samples is None else samples
            chunk = list(islice(samples, size or 1))
            if len(chunk) < (size or 1):
                break
            batch = self._collate(chunk if size else chunk[0])
            yield [batch], Note(lane, number, self._state.take(), self._digest(batch), before)
            before = None
        self._state.forget_load()
        if chunk and not drop_last:
            # The stream has run to its end, where it may have rewound itself: its state is no anchor.
            batch = self._collate(chunk)
            yield [batch], Note(lane, number, None, self._digest(batch), before)
            number, before = number + 1, None
        yield [], Note(lane, number, before=before, after=signature(stream))

    def _digest(self, batch: Any) -> str | None:
        return fingerprint.digest(batch, _DIGESTED_VALUES) if is_stateful(self.wrapped) else None


def _in_turn(items: Iterator[Item | None], anchors: list[Anchor]) -> Iterator[Item]:
    """New workers always start with the first, but the run may have stopped in the middle of a round."""
    given = {lane: number for lane, (number, _) in enumerate(anchors)}
    waiting: dict[int, deque[Item]] = {lane: deque() for lane in given}
    while given:
        lane = min(given, key=lambda lane: (given[lane], lane))
        while not waiting[lane]:
            if (item := next(items)) is not None:
                waiting[item[1].lane].append(item)
        item = waiting[lane].popleft()
        given[lane] += 1
        if not item[0]:
            del given[lane]
        yield item
