"""Averages the replicas, for blocks that let them diverge."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trainer.chain.checksums import checksums
from trainer.chain.distributed.dtensor import local
from trainer.chain.distributed.group import Ranks

if TYPE_CHECKING:
    from trainer.blocks._common.derived import Derived

_LARGEST_EXACT_PRIME = 2**53 - 111


def differing(tensors: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Returns the tensors that have the same size on all ranks, but not the same values.

    Averaging equal tensors would cost traffic, and could change them by rounding. All ranks call this. Of
    a DTensor, they compare their shards.
    """
    if ranks.size == 1 or not tensors:
        return []
    signatures = []
    parts = [local(tensor) for tensor in tensors]
    for part, checksum in zip(parts, checksums(parts).tolist(), strict=True):
        # The ranks compare numbers as float64, which holds 53 bits.
        signatures += [checksum % _LARGEST_EXACT_PRIME, part.numel()]
    # One all-reduce gives the maxima, and the minima as the maxima of the negated numbers.
    extremes = ranks.all_reduce_numbers([*signatures, *(-number for number in signatures)], "max")
    maxima, negated_minima = extremes[: len(signatures)], extremes[len(signatures) :]
    same = [high == -low for high, low in zip(maxima, negated_minima, strict=True)]
    return [
        tensor
        for tensor, same_values, same_size in zip(tensors, same[::2], same[1::2], strict=True)
        if same_size and not same_values
    ]


@contextmanager
def averaged(candidates: Sequence[Tensor], derived: Derived, ranks: Ranks) -> Iterator[None]:
    """Inside, ``candidates`` hold their mean over the ranks. Afterwards each has its own values again."""
    survey = derived.survey()
    with torch.no_grad():
        tensors = differing(candidates, ranks)
        local_values = [local(tensor).clone() for tensor in tensors]
    with survey.restoring():
        derived.average_(tensors)
        survey.refit()
        try:
            yield
        finally:
            with torch.no_grad():
                for tensor, value in zip(map(local, tensors), local_values, strict=True):
                    if tensor.shape == value.shape:
                        tensor.copy_(value)
