"""Exact resume for loaders over map-style datasets."""

import logging
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.base import (
    Feed,
    LoaderContext,
    Position,
    ResumableLoader,
    StandIn,
    read_as,
    unchanged,
    worker_options,
)
from trainer.engine.data.sampler import SamplerOrder, whole

log = logging.getLogger("trainer")

_PROBES = 3
_END = object()


class MapStyleLoader(ResumableLoader):
    """All ranks deal from one order, so the position is a count of samples, whatever the number of ranks.

    Each batch is read under a seed of its own, so it does not matter which worker reads it.
    """

    def __init__(self, loader: DataLoader, context: LoaderContext, shard: bool) -> None:
        super().__init__(loader, context)
        # A unit is a sample, or a whole batch if a batch sampler makes them.
        batcher: Any = loader.batch_sampler
        self.by_sample = type(batcher) is BatchSampler
        self.units_per_batch = batcher.batch_size if self.by_sample else 1
        self.drop_tail = self.by_sample and batcher.drop_last
        sampler: Any = batcher.sampler if self.by_sample else loader.sampler if batcher is None else batcher
        self.drop_uneven = False
        if type(sampler) is DistributedSampler and sampler.num_replicas == self.ranks.size:
            self.drop_uneven, sampler, shard = sampler.drop_last, whole(sampler), True
        elif isinstance(getattr(sampler, "sampler", sampler), DistributedSampler):
            shard = False
        self.order = SamplerOrder(sampler)
        self.shared = shard or self.ranks.size == 1
        """Whether the ranks deal from one order, and not each from its own."""
        self.hands = self.ranks.size if self.shared else 1
        self.hand = self.ranks.rank if self.shared else 0
        self.reader = _Reader(loader)
        self.feed = Feed()
        self.worker_seeds = torch.Generator()
        self.workers: DataLoader | None = None
        self.length = self._common_length()
        self.repeatable = True

    def _batches_in(self, units: int) -> int:
        if self.drop_uneven:
            units -= units % self.hands
        step = self.units_per_batch * self.hands
        return units // step if self.drop_tail else -(-units // step)

    def _common_length(self) -> int | None:
        units = self.order.length()
        lengths = self.ranks.all_gather_object(None if units is None else self._batches_in(units))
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

    def _start_workers(self) -> Iterator[Any]:
        # Persistent workers keep the seed that they started with.
        moment = () if self.loader.persistent_workers else (self.epoch, self.cycle)
        self.worker_seeds.manual_seed(self.seed_for("workers", self.ranks.rank, *moment))
        if self.workers is None:
            self.workers = DataLoader(
                self.reader,
                batch_size=None,
                sampler=self.feed,
                collate_fn=unchanged,
                generator=self.worker_seeds,
                **worker_options(self.loader),
            )
        return iter(self.workers)

    def generators(self) -> list[Any]:
        return self.order.generators

    def close(self) -> None:
        self.workers = None

    def _restore(self, start: Position) -> None:
        self.order.restore(start["order"], (start.get("order_now") or start["order"])["counters"])

    def _since_mark(self) -> Position:
        # Training may change a sampler, as hard-example mining does, after it gave this epoch's order.
        return {"order_now": self.order.state() if self.order.drawn_at_once else None}

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        consumed = 0 if start is None else start["consumed"]
        state = self.order.state()
        if self.hands > 1 and self.order.generators:
            state["generators"] = self.ranks.broadcast_object(state["generators"])
            self.order.restore_generators(state["generators"])
        assert self.epoch is not None
        seed = self.seed_for("order", self.epoch, self.cycle, None if self.shared else self.ranks.rank)
        units = self.order.draw(self.epoch, seed)
        if start is not None and start.get("order_now"):
            self.order.restore(start["order_now"])
        opening = list(islice(units, 64))
        mark: Position = {
            "order": state,
            "opening": fingerprint.digest(opening),
            "shared": self.shared,
            "unit": self._unit(),
        }
        self._check_order(mark["opening"], start)
        dealt: deque[tuple[int, float]] = deque()
        self.feed.requests = self._deal(islice(chain(opening, units), consumed, None), consumed, dealt)
        batches = self._start_workers()
        while True:
            batch = next(batches, _END)
            # Without a length, a rank cannot know that another has run out.
            if (
                self.length is None
                and not self.shared
                and self.ranks.all_reduce_numbers([batch is _END], "max")[0]
            ):
                return
            if batch is _END:
                return
            consumed, share = dealt.popleft()
            yield batch, {**mark, "consumed": consumed, "share": share}

    def _check_order(self, opening: str, start: Position | None) -> None:
        if start is not None and start["opening"] != opening:
            log.warning(
                "The sampler gave another order than before the checkpoint, so this resume is not exact. "
                "Give the sampler state_dict and load_state_dict."
            )
        if self.hands > 1 and len(set(self.ranks.all_gather_object(opening))) > 1:
            raise Refused(
                f"{type(self.order.sampler).__name__} gives each rank another order, so it cannot be dealt "
                "out to them. If it splits the data itself, set trainer.use_distributed_sampler=false; "
                "otherwise seed it."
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
            seed = self.seed_for("batch", self.epoch, self.cycle, self.ranks.rank, consumed)
            consumed += len(round_)
            dealt.append((consumed, len(own) * self.hands / len(round_)))
            # A rank with nothing left still joins the exchange, on a sample that weighs nothing.
            own = own or round_[:1]
            yield seed, own if self.by_sample else own[0]

    def _between_epochs(self) -> Position:
        return {"order": self.order.state(), "shared": self.shared}

    def layout(self) -> list[int | None]:
        return [self.ranks.size, self.units_per_batch, self._unit()]

    def _unit(self) -> int | None:
        """Changes with the size of the batches that a sampler of the user's makes."""
        if self.by_sample or self.loader.batch_sampler is None:
            return None
        size = getattr(self.order.sampler, "batch_size", None)
        return size if isinstance(size, int) else None

    def can_take_over(self, position: Position, layout: list[int | None]) -> bool:
        return (self.shared and position["shared"]) or layout[0] == self.ranks.size

    def batches_left(self, position: Position) -> int:
        units = self.order.length()
        if not (self.shared and position["shared"]) or units is None or position["unit"] != self._unit():
            raise Refused(
                "trainer.devices and data.batch_size cannot change in the middle of this epoch, because its "
                "sampler has no length, or splits or batches the data itself. Keep them, or resume from a "
                "checkpoint at an epoch's end."
            )
        return self._batches_in(units - position["consumed"])

    def take_fingerprint(self) -> str:
        dataset = self.loader.dataset
        size = len(dataset) if hasattr(dataset, "__len__") else 0
        # Only torch's own samplers are sure to use plain integers as keys.
        plain = self.by_sample and self.order.is_torchs
        indices = (
            sorted({index * (size - 1) // (_PROBES - 1) for index in range(_PROBES)})
            if plain and size
            else []
        )
        steady, first, second = read_as(self.loader, partial(self.reader.probe, indices))
        self.repeatable = first == second
        return fingerprint.digest([size, steady, self.repeatable and first])

    def caveats(self) -> list[str]:
        if self.repeatable:
            return []
        return [
            f"Resume will not be exact: {type(self.loader.dataset).__name__} gives different samples for the "
            "same index and seed. Draw its randomness from torch, random or numpy.random."
        ]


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

    def probe(self, indices: list[int]) -> tuple[list[str], str, str]:
        """Digests of what the dataset holds, and of the same samples read twice."""
        held = fingerprint.contents(self.wrapped)
        before = [fingerprint.digest(value) for value in held]
        first, second = (fingerprint.digest(indices and self.samples(0, indices)) for _ in range(2))
        # What reading changes is a cache or a counter, and not the data.
        steady = [old for old, value in zip(before, held, strict=True) if old == fingerprint.digest(value)]
        return steady, first, second

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        return self._collate(self.samples(*request))
