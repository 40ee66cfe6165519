"""Exact resume for loaders over map-style datasets."""

import logging
from collections import deque
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.order import Order, whole
from trainer.engine.data.resumable import (
    LoaderContext,
    Position,
    ResumableLoader,
    StandIn,
    unchanged,
    worker_options,
)

log = logging.getLogger("trainer")

_PROBES = 3
_END = object()


class IndexedLoader(ResumableLoader):
    """All ranks deal from one order, so the position is a count of samples, whatever the number of ranks.

    Each batch is read under a seed of its own, so it does not matter which worker reads it.
    """

    def __init__(self, loader: DataLoader, context: LoaderContext, shard: bool) -> None:
        super().__init__(loader, context)
        # A unit is a sample, or a whole batch if a batch sampler makes them.
        self.units_per_batch = loader.batch_size or 1
        by_batch = loader.batch_size is None and loader.batch_sampler is not None
        sampler: Any = loader.batch_sampler if by_batch else loader.sampler
        self.drop_tail = loader.drop_last
        self.drop_uneven = False
        if type(sampler) is DistributedSampler and sampler.num_replicas == self.ranks.size:
            self.drop_uneven, sampler, shard = sampler.drop_last, whole(sampler), True
        elif isinstance(getattr(sampler, "sampler", sampler), DistributedSampler):
            shard = False
        self.order = Order(sampler)
        self.shared = shard or self.ranks.size == 1
        """Whether the ranks deal from one order, and not each from its own."""
        self.hands = self.ranks.size if self.shared else 1
        self.hand = self.ranks.rank if self.shared else 0
        self.reader = _Reader(loader)
        self.feed = _Feed()
        self.workers = DataLoader(
            self.reader,
            batch_size=None,
            sampler=self.feed,
            collate_fn=unchanged,
            persistent_workers=loader.persistent_workers,
            generator=torch.Generator(),
            **worker_options(loader),
        )
        self.length = self._common_length()
        self.repeatable = True

    def _batches_in(self, units: int) -> int:
        if self.drop_uneven:
            units -= units % self.hands
        step = self.units_per_batch * self.hands
        return units // step if self.drop_tail else -(-units // step)

    def _common_length(self) -> int | None:
        units = self.order.length()
        lengths = self.ranks.collect(None if units is None else self._batches_in(units))
        if None in lengths:
            return None
        known = [length for length in lengths if length is not None]
        if min(known) < max(known) and self.ranks.rank == 0:
            left = ", ".join(
                f"{n - min(known)} on rank {rank}" for rank, n in enumerate(known) if n > min(known)
            )
            log.warning(
                f"Each epoch ends with the shortest rank, after {min(known)} batches. Left over: {left}."
            )
        return min(known)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the sampler has no length")
        return self.length

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        consumed = 0
        if start is not None:
            self.order.restore(start["order"])
            consumed = start.get("consumed", 0)
        state = self.order.state()
        if self.hands > 1 and self.order.generators:
            state["generators"] = self.ranks.share(state["generators"])
            self.order.restore_generators(state["generators"])
        assert self.epoch is not None
        units = self.order.draw(self.epoch, self.seed_for("order", None if self.shared else self.ranks.rank))
        opening = list(islice(units, 64))
        mark = {"order": state, "opening": fingerprint.digest(opening), "shared": self.shared}
        self._check_order(mark["opening"], start)
        dealt: deque[tuple[int, float]] = deque()
        self.feed.requests = self._deal(islice(chain(opening, units), consumed, None), consumed, dealt)
        batches = iter(self.workers)
        while True:
            batch = next(batches, _END)
            # Without a length, a rank cannot know that another has run out.
            if self.length is None and not self.shared and self.ranks.combine([batch is _END], "max")[0]:
                return
            if batch is _END:
                return
            consumed, self.share = dealt.popleft()
            yield batch, {**mark, "consumed": consumed}

    def _check_order(self, opening: str, start: Position | None) -> None:
        if start is not None and start.get("opening", opening) != opening:
            log.warning(
                "The sampler gave another order than before the checkpoint, so this resume is not exact. "
                "Give the sampler state_dict and load_state_dict."
            )
        if self.hands > 1 and len(set(self.ranks.collect(opening))) > 1:
            raise Refused(
                f"{type(self.order.sampler).__name__} gives each rank another order, so it cannot be dealt out "
                "to them. If it splits the data itself, set trainer.use_distributed_sampler=false; otherwise seed it."
            )

    def _deal(self, units: Iterator[Any], consumed: int, dealt: deque[tuple[int, float]]) -> Iterator[Any]:
        size = self.units_per_batch * self.hands
        for _ in count() if self.length is None else range(self.length):
            round_ = list(islice(units, size))
            if self.drop_uneven:
                del round_[len(round_) - len(round_) % self.hands :]
            if not round_ or (self.drop_tail and len(round_) < size):
                return
            own = round_[self.hand :: self.hands]
            seed = self.seed_for("batch", self.ranks.rank, consumed)
            consumed += len(round_)
            dealt.append((consumed, len(own) * self.hands / len(round_)))
            # A rank with nothing left still joins the exchange, on a sample that weighs nothing.
            own = own or round_[:1]
            yield seed, own if self.loader.batch_size else own[0]

    def _between_epochs(self) -> Position:
        return {"order": self.order.state(), "shared": self.shared}

    def batches_left(self, position: Position) -> int:
        units = self.order.length()
        if not (self.shared and position["shared"]) or units is None:
            raise Refused(
                "trainer.devices and data.batch_size cannot change in the middle of this epoch, because its sampler "
                "has no length or splits the data itself. Keep them, or resume from a checkpoint at an epoch's end."
            )
        return self._batches_in(units - position["consumed"])

    def take_fingerprint(self) -> str:
        dataset = self.loader.dataset
        size = len(dataset) if hasattr(dataset, "__len__") else 0
        # Only torch's own samplers are sure to use plain integers as keys.
        plain = self.loader.batch_size is not None and type(self.order.sampler).__module__.startswith(
            "torch."
        )
        indices = (
            sorted({index * (size - 1) // (_PROBES - 1) for index in range(_PROBES)})
            if plain and size
            else []
        )
        with randomness.preserved():
            probes = [fingerprint.digest(indices and self.reader.samples(0, indices)) for _ in range(2)]
        self.repeatable = probes[0] == probes[1]
        return fingerprint.digest([size, fingerprint.of_contents(dataset), self.repeatable and probes[0]])

    def caveats(self) -> list[str]:
        if self.repeatable:
            return []
        return [
            f"Resume will not be exact: {type(self.loader.dataset).__name__} gives different samples for the "
            "same index and seed. Draw its randomness from torch, random or numpy.random."
        ]


class _Feed:
    """A sampler whose requests can be replaced while persistent workers live on."""

    requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class _Reader(StandIn, Dataset):
    def __init__(self, loader: DataLoader) -> None:
        vars(self).update(
            wrapped=loader.dataset,
            _collate=loader.collate_fn,
            _batched=loader.batch_sampler is not None,
        )

    def samples(self, seed: int, indices: Any) -> Any:
        # A worker_init_fn may have given the dataset new generators.
        randomness.reseed(seed, randomness.generators_in([self.wrapped, self._collate]))
        if not self._batched:
            return self.wrapped[indices]
        if getattr(self.wrapped, "__getitems__", None):
            return self.wrapped.__getitems__(indices)
        return [self.wrapped[index] for index in indices]

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        return self._collate(self.samples(*request))
