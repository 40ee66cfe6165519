"""Averaging the ranks' models, for blocks under which they drift apart."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.chain.ranks import Ranks

# Prime, so that no regular pattern in a tensor lines up with the columns.
_COLUMNS = 1021


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """A checksum of each tensor's bits. The host waits for each device once, however many tensors it has."""
    results = [0] * len(tensors)
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        sums = {i: _sums(tensor) for i, tensor in enumerate(tensors) if tensor.device == device}
        on_host = torch.cat(list(sums.values())).cpu().split([len(part) for part in sums.values()])
        for index, part in zip(sums, on_host, strict=True):
            results[index] = zlib.crc32(part.numpy().tobytes())
    return results


def checksum(tensor: Tensor) -> int:
    return checksums([tensor])[0]


def _sums(tensor: Tensor) -> Tensor:
    """The sums of the rows and columns of the tensor's bits, so that little has to leave its device."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.int32)
    bits = tensor.detach().reshape(-1).view(torch.int32 if tensor.element_size() >= 4 else torch.int8)
    table = bits[: len(bits) - len(bits) % _COLUMNS].view(-1, _COLUMNS)
    parts = [bits[table.numel() :].int()]
    if len(table):
        parts += [table.sum(dim, dtype=torch.int32) for dim in (0, 1)]
    return torch.cat(parts)


def differing(tensors: Sequence[Tensor], ranks: Ranks) -> list[Tensor]:
    """Those that have one shape on all ranks, but not one value. The rest need no traffic or rounding."""
    if ranks.size == 1 or not tensors:
        return []
    marks = [mark for t, crc in zip(tensors, checksums(tensors), strict=True) for mark in (crc, t.numel())]
    extremes = ranks.combine([*marks, *(-mark for mark in marks)], "max")
    same = [high == -low for high, low in zip(extremes[: len(marks)], extremes[len(marks) :], strict=True)]
    return [t for t, value, size in zip(tensors, same[::2], same[1::2], strict=True) if size and not value]
