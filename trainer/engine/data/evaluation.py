"""Prepares evaluation loaders, so that each sample counts once and a resume sees the same samples."""

import copy
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks
from trainer.engine.data.base import read_as
from trainer.engine.data.fingerprint import digest


class EvaluationShard:
    """This rank's batches of indices.

    Every rank gets equally many, so that a collective inside a step still meets the others. A rank
    that cannot fill them gets a last batch of filler, whose results the loop takes back.
    """

    def __init__(self, loader: DataLoader, ranks: Ranks) -> None:
        self.given = loader
        # Any shuffling has to be the same on all ranks.
        private = randomness.generators_in(_units(loader))
        with randomness.preserved(private):
            randomness.reseed(0, private)
            if loader.batch_size is not None and not loader.drop_last:
                samples = list(_whole(loader.sampler))
                self.batches, self.count = _split(samples, loader.batch_size, ranks)
                filler: Any = samples[:1]
            else:
                batches = [copy.copy(unit) for unit in _units(loader)]
                self.batches, self.count = batches[ranks.rank :: ranks.size], -(-len(batches) // ranks.size)
                filler = batches[0] if batches else None
        self.real = len(self.batches)
        self.batches += [filler] * (self.count - self.real)

    def is_filler(self, batch_index: int) -> bool:
        return batch_index >= self.real

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def _units(loader: DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _whole(sampler: Any) -> Any:
    return range(len(sampler.dataset)) if type(sampler) is DistributedSampler else sampler  # type: ignore[arg-type]


def _split(samples: list[Any], batch_size: int, ranks: Ranks) -> tuple[list[Any], int]:
    own = samples[ranks.rank :: ranks.size]
    count = -(-len(samples) // (batch_size * ranks.size))
    batches = [own[start : start + batch_size] for start in range(0, len(own), batch_size)]
    if batches and len(batches) < count and len(batches[-1]) > 1:
        batches.append([batches[-1].pop()])
    return batches, count


def without_lasting_randomness(loader: Any) -> Any:
    """``loader``, with new workers for each pass if persistent ones would carry random state along."""
    if not (isinstance(loader, DataLoader) and loader.persistent_workers):
        return loader
    if not isinstance(loader.dataset, IterableDataset):
        with randomness.preserved(randomness.generators_in(_units(loader))):
            unit = next(iter(_units(loader)), None)
        batched = loader.batch_sampler is not None
        probe = partial(_draws_random_numbers, loader.dataset, loader.collate_fn, unit, batched)
        if unit is None or not read_as(loader, probe):
            return loader
    renewed = copy.copy(loader)
    vars(renewed).update(persistent_workers=False, _iterator=None)
    return renewed


def _draws_random_numbers(dataset: Any, collate: Any, unit: Any, batched: bool) -> bool:
    generators = [torch.default_generator, random, np.random, *randomness.generators_in([dataset, collate])]
    before = digest([randomness.get_state(generator) for generator in generators])
    if batched and getattr(dataset, "__getitems__", None):
        collate(dataset.__getitems__(unit))
    else:
        collate([dataset[index] for index in unit] if batched else dataset[unit])
    return before != digest([randomness.get_state(generator) for generator in generators])


def shard_for_evaluation(loader: Any, ranks: Ranks, shard: bool) -> Any:
    """``loader`` over this rank's share, or None if it is not one that can be split by index."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    padded = type(loader.sampler) is DistributedSampler and loader.sampler.num_replicas == ranks.size
    split_already = isinstance(getattr(_units(loader), "sampler", _units(loader)), DistributedSampler)
    if not ((padded and loader.batch_size and not loader.drop_last) or (shard and not split_already)):
        return None
    indices = EvaluationShard(loader, ranks)
    sharded = copy.copy(loader)
    # DataLoader forbids these assignments, and rebuilding it would need a subclass's own arguments.
    slot = "sampler" if loader.batch_sampler is None else "batch_sampler"
    vars(sharded).update({slot: indices, "chain_shard": indices, "_iterator": None})
    return sharded
