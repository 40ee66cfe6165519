"""Averaging the ranks' models, for blocks under which they drift apart."""

from collections.abc import Sequence

from torch import Tensor

from trainer.chain.checksums import checksums
from trainer.chain.distributed.group import Ranks

_LARGEST_EXACT_PRIME = 2**53 - 111


def differing(tensors: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Those that have one shape on all ranks, but not one value. The rest need no traffic or rounding."""
    if ranks.size == 1 or not tensors:
        return []
    marks = []
    for tensor, checksum in zip(tensors, checksums(tensors).tolist(), strict=True):
        # The ranks compare numbers as float64, which holds 53 bits.
        marks += [checksum % _LARGEST_EXACT_PRIME, tensor.numel()]
    extremes = ranks.all_reduce_numbers([*marks, *(-mark for mark in marks)], "max")
    same = [high == -low for high, low in zip(extremes[: len(marks)], extremes[len(marks) :], strict=True)]
    return [t for t, value, size in zip(tensors, same[::2], same[1::2], strict=True) if size and not value]
