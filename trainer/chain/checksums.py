"""Checksums of tensors, computed on their device so that the host reads one number for each."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

# A prime, so that no regular pattern in a tensor lines up with the columns.
_COLUMNS = 1021
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16}


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """Computes a checksum of each dense tensor's bits, without making the host wait.

    A checksum changes when any value changes, and when values change places.

    Returns:
        One int64 for each tensor, on the first tensor's device.
    """
    if not tensors:
        return torch.empty(0, dtype=torch.int64)
    device = tensors[0].device
    return torch.stack([_checksum(tensor).to(device) for tensor in tensors])


def _checksum(tensor: Tensor) -> Tensor:
    if not tensor.numel():
        return tensor.new_zeros((), dtype=torch.int64)
    flat = tensor.detach().resolve_conj().contiguous().view(-1).as_strided((tensor.numel(),), (1,))
    bits = flat.view(_INTEGER_OF_SIZE.get(tensor.element_size(), torch.int32))
    # Two values cannot change places in a table without changing the sum of a row or of a column.
    table = bits[: len(bits) - len(bits) % _COLUMNS].view(-1, _COLUMNS)
    parts = [bits[table.numel() :].int()]
    if len(table):
        parts += [table.sum(dim, dtype=torch.int32) for dim in (0, 1)]
    sums = torch.cat(parts)
    return (sums * _multipliers(len(sums), sums.device)).sum()


@functools.lru_cache(maxsize=256)
def _multipliers(count: int, device: torch.device) -> Tensor:
    """Fixed odd numbers without a pattern, so that changes to several sums do not cancel."""
    generator = torch.Generator().manual_seed(0)
    with torch.inference_mode(False):
        return (2 * torch.randint(1 << 61, (count,), generator=generator, device="cpu") + 1).to(device)
