"""Orthogonalizes matrices by Muon's quintic Newton-Schulz iteration, in batches of one shape."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.blocks.muon.selection import Matrices

# From Jordan et al. They leave the singular values near 1, and raise small ones fast.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_EPSILON = 1e-7
# The size of a batch bounds the scratch memory.
_BATCH_VALUES = {"cpu": 1 << 21}
_ACCELERATOR_BATCH_VALUES = 1 << 25
# Below this, a product's cost is its dispatch and not its FLOPs.
_FEWEST_ROWS_FOR_GRAM = 128
# So a small layer's matrices, or their transposes, are padded to the shape of its MLP's and share a batch.
_MOST_PADDED_ROWS, _PADDED_ASPECT = 64, 4


def orthogonalize(tensors: Sequence[Tensor], shapes: Sequence[Matrices], steps: int) -> list[Tensor]:
    """Returns each of the contiguous ``tensors`` with the matrices that its shape sees orthogonalized."""
    results = list(tensors)
    by_shape: dict[Matrices, list[int]] = {}
    for index, shape in enumerate(shapes):
        by_shape.setdefault(_shape_in_batch(shape), []).append(index)
    for common, indices in by_shape.items():
        limit = _BATCH_VALUES.get(tensors[0].device.type, _ACCELERATOR_BATCH_VALUES)
        count = max(1, limit // math.prod(common))
        for start in range(0, len(indices), count):
            batch = indices[start : start + count]
            x = _stacked([tensors[index].view(shapes[index]) for index in batch], common)
            done = newton_schulz(x.flatten(0, 1), steps).view(x.shape)
            for index, place in zip(batch, done, strict=True):
                results[index] = _part(place, shapes[index]).reshape(tensors[index].shape)
    return results


def _shape_in_batch(shape: Matrices) -> Matrices:
    """Columns of zeros stay zero. The padding ignores the other matrices, which vary with the layout."""
    short, long = sorted(shape[1:])
    if short <= _MOST_PADDED_ROWS and long <= _PADDED_ASPECT * short:
        return Matrices(shape.depth, short, _PADDED_ASPECT * short)
    return shape


def _stacked(stacks: list[Tensor], common: Matrices) -> Tensor:
    """Returns the ``stacks`` of matrices as one batch, each padded to ``common``."""
    if all(stack.shape == common for stack in stacks):
        # A large matrix is alone in its batch, and needs no copy.
        return torch.stack(stacks) if len(stacks) > 1 else stacks[0][None]
    batch = stacks[0].new_zeros(len(stacks), *common)
    for stack, place in zip(stacks, batch, strict=True):
        _part(place, Matrices(*stack.shape)).copy_(stack)
    return batch


def _part(place: Tensor, shape: Matrices) -> Tensor:
    """Returns the view of a place in a batch that holds matrices of ``shape``."""
    if place.size(1) != shape.rows:
        place = place.mT
    return place[:, : shape.rows, : shape.columns]


def newton_schulz(x: Tensor, steps: int) -> Tensor:
    """Returns about U·Vᵀ for each matrix U·S·Vᵀ of the batch ``x``.

    X starts as x / ‖x‖. With G = X·Xᵀ, each step is X ← (a + b·G + c·G²)·X. A tall matrix takes the mirrored
    products, which keeps G small and needs no transposed copy.
    """
    short, long = sorted(x.shape[1:])
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_EPSILON)
    on_gram = steps > 4 and short >= _FEWEST_ROWS_FOR_GRAM and long >= 2 * short
    for _ in range(steps - 2 if on_gram else steps):
        x = torch.baddbmm(x, *_factors(_polynomial(_gram(x)), x), beta=_A)
    return torch.bmm(*_factors(_two_steps(_gram(x)), x)) if on_gram else x


def _gram(x: Tensor) -> Tensor:
    return torch.bmm(x.mT, x) if x.size(1) > x.size(2) else torch.bmm(x, x.mT)


def _factors(square: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return (x, square) if x.size(1) > x.size(2) else (square, x)


def _polynomial(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)


def _two_steps(gram: Tensor) -> Tensor:
    """Returns the one factor that makes two steps, which saves two products with X: P·X has G = P·G·P.

    In bf16 this is accurate for the last two steps only, when G is well conditioned.
    """
    first = _polynomial(gram)
    half = torch.baddbmm(gram, first, gram, beta=_A)
    second = _polynomial(torch.baddbmm(half, half, first, beta=_A))
    first = (first + _A * torch.eye(gram.size(1), device=gram.device)).to(gram.dtype)
    return torch.baddbmm(first, second, first, beta=_A)
