"""Prepares evaluation loaders, so that each sample counts once and a resumed run sees the same samples."""

import copy
import random
from collections.abc import Iterator, Sized
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks
from trainer.engine.data.base import fetch_samples, run_probe
from trainer.engine.data.fingerprint import digest


def shard_for_evaluation(loader: Any, ranks: Ranks, shard: bool) -> DataLoader | None:
    """Returns a copy of ``loader`` that reads this rank's shard, in which no sample is repeated.

    Args:
        loader: The user's loader.
        ranks: The data-parallel group.
        shard: Whether to shard a loader that has no ``DistributedSampler``.

    Returns:
        None if the loader is not to be sharded, or cannot be sharded by index.
    """
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    outer = _outer_sampler(loader)
    is_sharded = isinstance(getattr(outer, "sampler", outer), DistributedSampler)
    # DistributedSampler repeats samples to even out the ranks, so it is replaced where that is possible.
    pads = type(loader.sampler) is DistributedSampler and loader.sampler.num_replicas == ranks.size
    replaces_sampler = pads and loader.batch_size and not loader.drop_last
    if not replaces_sampler and (is_sharded or not shard):
        return None
    indices = EvaluationShard(loader, ranks)
    sharded = copy.copy(loader)
    # DataLoader forbids these assignments, and rebuilding it would need a subclass's own arguments.
    attribute = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(sharded).update({attribute: indices, "chain_shard": indices, "_iterator": None})
    return sharded


class EvaluationShard:
    """A sampler of this rank's batches of indices.

    Every rank gets equally many batches, so that all ranks join a collective inside a step. A rank that has
    too few samples for that gets a filler batch at the end, whose results the loop discards.
    """

    def __init__(self, loader: DataLoader, ranks: Ranks) -> None:
        self.given = loader
        """The loader as the user gave it."""
        # Any shuffling has to be the same on all ranks.
        generators = randomness.generators_in(_outer_sampler(loader))
        with randomness.preserved(generators):
            randomness.reseed(0, generators)
            if loader.batch_size is not None and not loader.drop_last:
                samples = _all_indices(loader.sampler)
                self.batches, self.count = _shard_samples(samples, loader.batch_size, ranks)
                filler: Any = samples[:1]
            else:
                batches = [copy.copy(batch) for batch in _outer_sampler(loader)]
                self.batches = batches[ranks.rank :: ranks.size]
                self.count = -(-len(batches) // ranks.size)
                filler = batches[0] if batches else None
        self.real_count = len(self.batches)
        self.batches += [filler] * (self.count - self.real_count)

    def is_filler(self, batch_index: int) -> bool:
        return batch_index >= self.real_count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _outer_sampler(loader: DataLoader) -> Any:
    """Returns the sampler that gives one request for each batch of ``loader``."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _all_indices(sampler: Any) -> list[Any]:
    """Returns the indices of all ranks together."""
    if type(sampler) is DistributedSampler:
        return list(range(len(cast(Sized, sampler.dataset))))
    return list(sampler)


def _shard_samples(samples: list[Any], batch_size: int, ranks: Ranks) -> tuple[list[Any], int]:
    """Returns this rank's batches, and the number of batches on the rank that has the most."""
    own = samples[ranks.rank :: ranks.size]
    count = -(-len(samples) // (batch_size * ranks.size))
    batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
    if batches and len(batches) < count and len(batches[-1]) > 1:
        # Splitting the last batch saves a filler.
        batches.append([batches[-1].pop()])
    return batches, count


def without_lasting_randomness(loader: Any) -> Any:
    """Returns ``loader``, or a copy without persistent workers if they would keep random state.

    No checkpoint holds that state, so a resumed run would validate on other samples.
    """
    if not (isinstance(loader, DataLoader) and loader.persistent_workers):
        return loader
    if not isinstance(loader.dataset, IterableDataset):
        sampler = _outer_sampler(loader)
        with randomness.preserved(randomness.generators_in(sampler)):
            indices = next(iter(sampler), None)
        batched = loader.batch_sampler is not None
        probe = partial(_draws_random_numbers, loader.dataset, loader.collate_fn, indices, batched)
        if indices is None or not run_probe(loader, probe):
            return loader
    renewed = copy.copy(loader)
    vars(renewed).update(persistent_workers=False, _iterator=None)
    return renewed


def _draws_random_numbers(dataset: Any, collate: Any, indices: Any, batched: bool) -> bool:
    generators = [torch.default_generator, random, np.random, *randomness.generators_in([dataset, collate])]
    before = digest([randomness.get_state(generator) for generator in generators])
    collate(fetch_samples(dataset, indices, batched))
    return before != digest([randomness.get_state(generator) for generator in generators])
