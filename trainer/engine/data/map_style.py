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
    DatasetProxy,
    Layout,
    LoaderContext,
    Position,
    RequestSampler,
    ResumableLoader,
    fetch_samples,
    run_probe,
    unchanged,
    worker_options,
)
from trainer.engine.data.sampler import SamplerOrder, unsharded_sampler

log = logging.getLogger("trainer")

# How many samples the fingerprint reads, and how many of an epoch's first indices stand for its order.
_PROBED_SAMPLES = 3
_COMPARED_UNITS = 64
_END = object()


class MapStyleLoader(ResumableLoader):
    """Reads a map-style dataset in an order that follows from the run's seed and the epoch.

    The order consists of *units*: sample indices, or whole batches if a custom batch sampler makes them.
    All ranks draw the same order, and each takes every n-th unit. So the position is the number of units
    consumed, whatever the number of ranks. Each batch is read under its own seed, so it does not matter
    which worker reads it.

    Args:
        loader: The user's loader.
        context: The data-parallel ranks and the run's seed.
        shard: Whether to divide the order among the ranks. A ``DistributedSampler`` overrides it.
    """

    def __init__(self, loader: DataLoader, context: LoaderContext, shard: bool) -> None:
        super().__init__(loader, context)
        sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self.by_sample = type(loader.batch_sampler) is BatchSampler
        """Whether a unit is a sample, and this class makes the batches."""
        self.units_per_batch = 1
        self.drop_short_batch = False
        if self.by_sample:
            self.units_per_batch = sampler.batch_size
            self.drop_short_batch = sampler.drop_last
            sampler = sampler.sampler

        self.drop_uneven = False
        """Whether to drop the last units if they do not divide evenly among the ranks."""
        if type(sampler) is DistributedSampler and sampler.num_replicas == self.ranks.size:
            self.drop_uneven = sampler.drop_last
            sampler = unsharded_sampler(sampler)
            shard = True
        elif isinstance(getattr(sampler, "sampler", sampler), DistributedSampler):
            shard = False
        self.order = SamplerOrder(sampler)

        self.shared = shard or self.ranks.size == 1
        """Whether the ranks divide one order among them. Otherwise each has an order of its own."""
        self.num_shards = self.ranks.size if self.shared else 1
        self.shard_index = self.ranks.rank if self.shared else 0
        self.length = self._common_length()
        self._reader = _BatchReader(loader)
        self._requests = RequestSampler()
        self._worker_seeds = torch.Generator()
        self._workers: DataLoader | None = None
        self._repeatable = True

    def _batches_in(self, units: int) -> int:
        if self.drop_uneven:
            units -= units % self.num_shards
        global_batch = self.units_per_batch * self.num_shards
        return units // global_batch if self.drop_short_batch else -(-units // global_batch)

    def _common_length(self) -> int | None:
        """Returns the number of batches on the rank that has the fewest, or None if any rank cannot tell."""
        units = self.order.length()
        gathered = self.ranks.all_gather_object(None if units is None else self._batches_in(units))
        lengths = [length for length in gathered if length is not None]
        if len(lengths) < len(gathered):
            return None
        shortest = min(lengths)
        if shortest < max(lengths) and self.ranks.rank == 0:
            left = ", ".join(f"{n - shortest} on rank {r}" for r, n in enumerate(lengths) if n > shortest)
            log.warning(
                f"Each epoch ends with the shortest rank, after {shortest} batches. Left over: {left}."
            )
        return shortest

    # Reading

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        consumed = 0 if start is None else start["consumed"]
        state = self.order.state()
        if self.num_shards > 1 and self.order.generators:
            # The sampler's own generators may be seeded differently on each rank.
            state["generators"] = self.ranks.broadcast_object(state["generators"])
            self.order.restore_generators(state["generators"])
        assert self.epoch is not None
        seed = self.seed_for("order", self.epoch, self.cycle, None if self.shared else self.ranks.rank)
        units = self.order.draw(self.epoch, seed)
        if start is not None and start.get("order_now"):
            self.order.restore(start["order_now"])
        first_units = list(islice(units, _COMPARED_UNITS))
        position: Position = {
            "order": state,
            # A digest of the epoch's first indices, by which a resume checks that it has the same order.
            "opening": fingerprint.digest(first_units),
            "shared": self.shared,
            "unit": self._unit_size(),
        }
        self._check_order(position["opening"], start)

        remaining = islice(chain(first_units, units), consumed, None)
        in_flight: deque[tuple[int, float]] = deque()
        self._requests.requests = self._batch_requests(remaining, consumed, in_flight)
        batches = self._start_workers()
        while True:
            batch = next(batches, _END)
            ended = batch is _END
            if self.length is None and not self.shared:
                # Without a length, a rank cannot know by itself that another has run out.
                ended = bool(self.ranks.all_reduce_numbers([ended], "max")[0])
            if ended:
                return
            consumed, share = in_flight.popleft()
            yield batch, {**position, "consumed": consumed, "share": share}

    def _check_order(self, order_digest: str, start: Position | None) -> None:
        if start is not None and start["opening"] != order_digest:
            log.warning(
                "The sampler gave another order than before the checkpoint, so this resume is not exact. "
                "Give the sampler state_dict and load_state_dict."
            )
        if self.num_shards > 1 and len(set(self.ranks.all_gather_object(order_digest))) > 1:
            raise Refused(
                f"{type(self.order.sampler).__name__} gives each rank another order, so its samples cannot "
                "be divided among the ranks. If it splits the data itself, set "
                "trainer.use_distributed_sampler=false; otherwise seed it."
            )

    def _batch_requests(
        self, units: Iterator[Any], consumed: int, in_flight: deque[tuple[int, float]]
    ) -> Iterator[tuple[int, Any]]:
        """Yields the seed and the indices of each of this rank's batches.

        Workers prefetch, so what the position needs to know of a batch waits in ``in_flight``: the number of
        units consumed after it, and its size relative to the mean over the ranks.
        """
        full_size = self.units_per_batch * self.num_shards
        for _ in count() if self.length is None else range(self.length):
            global_batch = list(islice(units, full_size))
            if self.drop_uneven:
                del global_batch[len(global_batch) - len(global_batch) % self.num_shards :]
            if not global_batch or (self.drop_short_batch and len(global_batch) < full_size):
                return
            own = global_batch[self.shard_index :: self.num_shards]
            seed = self.seed_for("batch", self.epoch, self.cycle, self.ranks.rank, consumed)
            consumed += len(global_batch)
            in_flight.append((consumed, len(own) * self.num_shards / len(global_batch)))
            # A rank with nothing left must still synchronize gradients. It takes a sample of weight zero.
            own = own or global_batch[:1]
            yield seed, own if self.by_sample else own[0]

    def _start_workers(self) -> Iterator[Any]:
        # Persistent workers keep the seed that they started with.
        this_pass = () if self.loader.persistent_workers else (self.epoch, self.cycle)
        self._worker_seeds.manual_seed(self.seed_for("workers", self.ranks.rank, *this_pass))
        if self._workers is None:
            self._workers = DataLoader(
                self._reader,
                batch_size=None,
                sampler=self._requests,
                collate_fn=unchanged,
                generator=self._worker_seeds,
                **worker_options(self.loader),
            )
        return iter(self._workers)

    def close(self) -> None:
        self._workers = None

    # Saving and resuming

    def _between_epochs(self) -> Position:
        return {"order": self.order.state(), "shared": self.shared}

    def _changes_since_batch(self) -> Position:
        # Training may change a sampler, as hard-example mining does, after it gave this epoch's order.
        return {"order_now": self.order.state() if self.order.drawn_at_once else None}

    def _restore(self, start: Position) -> None:
        latest = start.get("order_now") or start["order"]
        self.order.restore(start["order"], latest["counters"])

    def generators(self) -> list[randomness.AnyGenerator]:
        return self.order.generators

    def layout(self) -> Layout:
        return [self.ranks.size, self.units_per_batch, self._unit_size()]

    def _unit_size(self) -> int | None:
        """Returns the ``batch_size`` of a custom batch sampler, or None if there is no such thing."""
        if self.by_sample or self.loader.batch_sampler is None:
            return None
        size = getattr(self.order.sampler, "batch_size", None)
        return size if isinstance(size, int) else None

    def can_take_over(self, position: Position, layout: Layout) -> bool:
        return (self.shared and position["shared"]) or layout[0] == self.ranks.size

    def batches_left(self, position: Position) -> int:
        units = self.order.length()
        if not (self.shared and position["shared"]) or units is None or position["unit"] != self._unit_size():
            raise Refused(
                "trainer.devices and data.batch_size cannot change in the middle of this epoch, because its "
                "sampler has no length, or splits or batches the data itself. Keep them, or resume from a "
                "checkpoint at an epoch's end."
            )
        return self._batches_in(units - position["consumed"])

    def take_fingerprint(self) -> str:
        dataset = self.loader.dataset
        size = len(dataset) if hasattr(dataset, "__len__") else 0
        indices = []
        # Only torch's own samplers are sure to use plain integers as keys.
        if size and self.by_sample and self.order.is_from_torch:
            indices = sorted({n * (size - 1) // (_PROBED_SAMPLES - 1) for n in range(_PROBED_SAMPLES)})
        contents, first, second = run_probe(self.loader, partial(self._reader.probe, indices))
        self._repeatable = first == second
        return fingerprint.digest([size, contents, first if self._repeatable else False])

    def caveats(self) -> list[str]:
        if self._repeatable:
            return []
        return [
            f"Resume will not be exact: {type(self.loader.dataset).__name__} gives different samples for the "
            "same index and seed. Draw its randomness from torch, random or numpy.random."
        ]


class _BatchReader(DatasetProxy, Dataset):
    """A dataset that takes a seed and indices, and returns the collated batch."""

    def __init__(self, loader: DataLoader) -> None:
        vars(self).update(
            wrapped=loader.dataset,
            _collate=loader.collate_fn,
            _batched=loader.batch_sampler is not None,
        )

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        return self._collate(self.samples(*request))

    def samples(self, seed: int, indices: Any) -> Any:
        # The generators are looked up each time, because a worker_init_fn may have replaced them.
        randomness.reseed(seed, randomness.generators_in([self.wrapped, self._collate]))
        return fetch_samples(self.wrapped, indices, self._batched)

    def probe(self, indices: list[int]) -> tuple[list[str], str, str]:
        """Returns digests of the dataset's arrays, and of the samples at ``indices`` read twice."""
        arrays = fingerprint.contents(self.wrapped)
        before = [fingerprint.digest(array) for array in arrays]
        first, second = (fingerprint.digest(self.samples(0, indices) if indices else []) for _ in range(2))
        # An array that reading changes is a cache or a counter, and not the data.
        constant = [
            old for old, array in zip(before, arrays, strict=True) if old == fingerprint.digest(array)
        ]
        return constant, first, second
