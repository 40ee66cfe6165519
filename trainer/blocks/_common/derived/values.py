"""Reading and writing a model's tensors, however the blocks hold them, and telling their kinds apart."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain import Site
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks


class Kind(Enum):
    """A property of a tensor's values that averaging would destroy, if it has one."""

    ORDINARY = auto()
    MASK = auto()
    """Zeros and ones."""
    UNIT_VECTOR = auto()
    UNIT_ROWS = auto()
    """Rows or columns of length one, as in an orthogonal matrix or a normalized codebook."""


class Reader:
    """Gives a tensor's current value, unsharded and in at least fp32. Ranks that share it read together."""

    def __init__(self, site: Site) -> None:
        # A module may compute with a 16-bit copy, which follows the optimizer's weight only later.
        self._updated: dict[Tensor, Tensor] = {
            param: site.weights.get(name, param) for name, param in site.module.named_parameters()
        }

    def __call__(self, tensor: Any) -> Tensor:
        tensor = self._updated.get(tensor, tensor).detach()
        if dtensor.is_distributed(tensor):
            tensor = dtensor.unsharded(tensor)
        if tensor.is_floating_point():
            return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        return tensor

    def view_of(self, module: nn.Module) -> Any:
        """Returns a proxy of ``module`` whose tensors are read through this reader."""
        return _View(module, self)


class _View:
    """The proxy that ``Reader.view_of`` returns."""

    def __init__(self, module: nn.Module, read: Reader) -> None:
        self.__module = module
        self.__read = read

    def __getattr__(self, name: str) -> Tensor:
        return self.__read(getattr(self.__module, name))


def write(tensor: Tensor, value: Tensor) -> None:
    """Overwrites ``tensor``, which may be sharded, with an unsharded ``value``."""
    dtensor.local(tensor.detach()).copy_(dtensor.own_shard(value.reshape(tensor.shape), tensor))


def kinds_of(values: Sequence[Tensor | None], ranks: Ranks, device: torch.device) -> list[Kind]:
    """Returns each value's kind. It is ``ORDINARY`` unless the value has the same property on all ranks."""
    if not values:
        return []
    special = Kind.MASK, Kind.UNIT_VECTOR, Kind.UNIT_ROWS
    tests = torch.zeros(len(values), len(special), device=device)
    for row, value in zip(tests, values, strict=True):
        if value is not None and value.numel():
            row[0] = ((value == 0) | (value == 1)).all() & value.any() & (value.numel() > 1)
            if is_vector(value):
                row[1] = has_unit_length(value.flatten())
            else:
                row[2] = has_unit_length(value, 0) | has_unit_length(value, -1)
    on_all_ranks = ranks.all_reduce_numbers(tests.flatten().tolist(), "min")
    agreed = torch.tensor(on_all_ranks).view(tests.shape).tolist()
    return [special[row.index(1)] if 1 in row else Kind.ORDINARY for row in agreed]


def is_vector(tensor: Tensor) -> bool:
    """Whether at most one dimension is longer than 1."""
    return sum(size > 1 for size in tensor.shape) <= 1


def has_unit_length(value: Tensor, dim: int = 0) -> Tensor:
    """Whether the norms along ``dim`` are 1, so closely that a running statistic hardly passes by chance."""
    error = (torch.linalg.vector_norm(value, dim=dim) - 1).abs().max()
    real = value.real
    from_16_bits = (real == real.bfloat16()).all() | (real == real.half()).all()
    return error < torch.where(from_16_bits, 1e-2, 1e-5)
