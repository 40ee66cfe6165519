"""Averaging the ranks' models, for blocks under which they drift apart."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.chain.ranks import Ranks

# Prime, so that no regular pattern in a tensor lines up with the columns.
_COLUMNS = 1021


def checksum(tensor: Tensor) -> int:
    """Of the bits. Only the sums of a large tensor's rows and columns leave its device."""
    bits = tensor.detach().reshape(-1).view(torch.int32 if tensor.element_size() >= 4 else torch.int8)
    table = bits[: len(bits) - len(bits) % _COLUMNS].view(-1, _COLUMNS)
    parts = [bits[table.numel() :].int()]
    if len(table):
        parts += [table.sum(dim, dtype=torch.int32) for dim in (0, 1)]
    return zlib.crc32(torch.cat(parts).cpu().numpy().tobytes())


def differing(tensors: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Those that have one shape on all ranks, but not one value. The rest need no traffic or rounding."""
    if ranks.size == 1 or not tensors:
        return []
    marks = [mark for t in tensors for mark in (checksum(t) if t.numel() else 0, t.numel())]
    extremes = ranks.combine([*marks, *(-mark for mark in marks)], "max")
    same = [high == -low for high, low in zip(extremes[: len(marks)], extremes[len(marks) :], strict=True)]
    return [t for t, value, size in zip(tensors, same[::2], same[1::2], strict=True) if size and not value]
