"""Lets a block run its arithmetic on large tensors as fused kernels, if the chain has a compiler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

Formula = Callable[..., Any]
"""A module-level function of flat tensors of one length, and then of small tensors of coefficients. It may
write to the flat ones, and return sums over them."""
Compiler = Callable[[Formula, Sequence["Tensor"], Sequence["Tensor"]], Any]

# A compiled call takes one tensor at a time, and costs tens of microseconds. Smaller tensors gain more from
# torch's multi-tensor operations.
_FEWEST_VALUES = {"cpu": 1 << 18, "cuda": 1 << 22}


class Kernels:
    """Runs formulas through the compiler that a block has set."""

    def __init__(self) -> None:
        self.compiler: Compiler | None = None

    def takes(self, tensor: Tensor) -> bool:
        """Whether there is a compiler, and ``tensor`` is real and large enough to gain from it."""
        if self.compiler is None or not tensor.is_floating_point():
            return False
        fewest = _FEWEST_VALUES.get(tensor.device.type)
        return fewest is not None and tensor.numel() >= fewest

    def run(self, formula: Formula, tensors: Sequence[Tensor], *coefficients: Tensor) -> Any:
        """Returns ``formula(*tensors, *coefficients)``, with the tensors flattened. Call it without autograd.

        Args:
            formula: It is compiled once for all lengths.
            tensors: Plain tensors of one shape. Those with another layout than the first go through a copy.
            *coefficients: What changes from step to step. Python numbers would be compiled in.
        """
        if not tensors[0].is_contiguous():
            order = tensors[0].dim_order()
            tensors = [tensor.permute(order) for tensor in tensors]
        dense = [tensor.contiguous() for tensor in tensors]
        # A compiler would specialize on the shape of a view's base.
        flat = [tensor.view(-1).detach() for tensor in dense]
        small = [tensor.detach() for tensor in coefficients]
        result = formula(*flat, *small) if self.compiler is None else self.compiler(formula, flat, small)
        for tensor, copy in zip(tensors, dense, strict=True):
            if copy is not tensor and copy._version:
                tensor.copy_(copy)
        return result


def coefficients(like: Tensor, *values: float) -> Tensor:
    """Returns ``values`` on the device of ``like`` without waiting, in its dtype but at least fp32."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    return torch.tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def widened(tensor: Tensor) -> Tensor:
    """Returns ``tensor`` in at least fp32. In a fused kernel that makes no copy."""
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def sum_of_squares(tensor: Tensor) -> Tensor:
    """The formula for a squared L2 norm."""
    return widened(tensor).square().sum()
