"""Finds the tensors that need averaging, for blocks that let the replicas diverge."""

from collections.abc import Sequence

from torch import Tensor

from trainer.chain.checksums import checksums
from trainer.chain.distributed.dtensor import local
from trainer.chain.distributed.group import Ranks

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
