"""Reads a stream in batches, in one lane for each worker, from any point of a pass."""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.chain import randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.resumable import Feed, StandIn, is_ordinary, is_stateful, unchanged, worker_options

Anchor = tuple[int, Any]
"""A number of batches that a lane has given, and the stream's state after them."""


@dataclass
class Note:
    """Comes with each batch of a lane, and once more, without a batch, at its end."""

    lane: int
    number: int
    state: Any = None
    untouched: bool = False
    """At the end: whether the pass left the stream as it found it."""


Item = tuple[list[Any], Note]


class Lanes:
    def __init__(self, loader: Any) -> None:
        ordinary = is_ordinary(loader)
        self.loader = loader
        self.stream = loader.dataset if ordinary else loader
        self.workers = loader.num_workers if ordinary else 0
        self.persistent = bool(self.workers and loader.persistent_workers)
        self._source = _Source(self.stream, loader if ordinary else None)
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
                **worker_options(self.loader),
            )
        )
        self._pool = pool if self.persistent else None
        return _in_turn(iter(pool), anchors)

    def close(self) -> None:
        self._pool = None


class _Source(StandIn, Dataset):
    def __init__(self, stream: Any, loader: DataLoader | None) -> None:
        vars(self).update(
            wrapped=stream,
            _batching=(None, False) if loader is None else (loader.batch_size, loader.drop_last),
            _collate=unchanged if loader is None else loader.collate_fn,
        )

    def __getitem__(self, request: tuple) -> Item | None:
        if request:
            vars(self)["_items"] = self.read(*request)
        return next(self._items, None)

    def read(self, seed: int, lane: int, number: int, state: Any) -> Iterator[Item]:
        stream, (size, drop_last) = self.wrapped, self._batching
        if state is not None:
            set_stream_state(stream, state)
        before = None if is_stateful(stream) else signature(stream)
        samples = None
        for number in count(number):  # noqa: B020
            randomness.reseed(randomness.derive(seed, lane, number))
            samples = iter(stream) if samples is None else samples
            chunk = list(islice(samples, size or 1))
            if len(chunk) < (size or 1):
                break
            batch = self._collate(chunk if size else chunk[0])
            yield [batch], Note(lane, number, stream_state(stream))
        if chunk and not drop_last:
            # The stream has run to its end, where it may have rewound itself: its state is no anchor.
            yield [self._collate(chunk)], Note(lane, number)
            number += 1
        yield [], Note(lane, number, untouched=before is not None and before == signature(stream))


def stream_state(stream: Any) -> Any:
    if not is_stateful(stream):
        return None
    return {"own": copy.deepcopy(stream.state_dict()), "generators": _generator_states(stream)}


def set_stream_state(stream: Any, state: Any) -> None:
    for generator, saved in zip(randomness.generators_in(stream), state["generators"], strict=False):
        randomness.set_state(generator, saved)
    stream.load_state_dict(copy.deepcopy(state["own"]))


def _generator_states(stream: Any) -> list[Any]:
    return [randomness.get_state(generator) for generator in randomness.generators_in(stream)]


def signature(stream: Any) -> str | None:
    """Changes with whatever the stream remembers. None if that cannot be seen."""
    if any(isinstance(value, Iterator) for value in randomness.reachable(stream)):
        return None
    return fingerprint.digest([getattr(stream, "__dict__", None), _generator_states(stream)])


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
