"""Orthogonalizes matrices by Muon's quintic Newton-Schulz iteration, in batches of one shape."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.blocks.muon.selection import Matrices

# From Jordan et al. They leave the singular values near 1, and raise small ones fast.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_EPSILON = 1e-7
# On a CPU a batch stays in cache between the products; on a GPU it bounds the scratch memory.
_BATCH_VALUES = {"cpu": 1 << 19}
_ACCELERATOR_BATCH_VALUES = 1 << 25
# Below this, a product's cost is its dispatch and not its FLOPs.
_FEWEST_ROWS_FOR_GRAM = 128


def orthogonalize_(tensors: Sequence[Tensor], shapes: Sequence[Matrices], steps: int) -> None:
    """Replaces each of the contiguous ``tensors``, seen in its shape, with its orthogonalized matrices."""
    by_shape: dict[torch.Size, list[Tensor]] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        stack = tensor.view(shape)
        wide = stack.mT if shape.rows > shape.columns else stack
        by_shape.setdefault(wide.shape[1:], []).extend(wide.unbind())
    for size, matrices in by_shape.items():
        count = max(1, _BATCH_VALUES.get(matrices[0].device.type, _ACCELERATOR_BATCH_VALUES) // size.numel())
        for start in range(0, len(matrices), count):
            batch = matrices[start : start + count]
            torch._foreach_copy_(batch, newton_schulz(torch.stack(batch), steps).unbind())


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Returns about U·Vᵀ for each matrix U·S·Vᵀ of ``x``, which has no more rows than columns.

    X starts as x / ‖x‖. With G = X·Xᵀ, each step is X ← (a + b·G + c·G²)·X.
    """
    rows, columns = x.shape[1:]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_EPSILON)
    on_gram = steps > 4 and rows >= _FEWEST_ROWS_FOR_GRAM and columns >= 2 * rows
    for _ in range(steps - 2 if on_gram else steps):
        x = torch.baddbmm(x, _polynomial(x @ x.mT), x, beta=_A)
    return _two_steps_on_gram(x) if on_gram else x


def _polynomial(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _two_steps_on_gram(x: Tensor) -> Tensor:
    """Two steps with two products of the wide matrix in place of four: X ← P·X turns G into P·G·P.

    In bf16 this is accurate for the last two steps only, when G is well conditioned.
    """
    gram = x @ x.mT
    first = _polynomial(gram)
    half = torch.baddbmm(gram, first, gram, beta=_A)
    second = _polynomial(torch.baddbmm(half, half, first, beta=_A))
    first = first + _A * torch.eye(x.size(1), device=x.device)
    first = first.to(x.dtype)
    return torch.baddbmm(first, second, first, beta=_A) @ x
