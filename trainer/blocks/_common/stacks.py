"""Tensors of one shape as the rows of a table, so that one operation takes all their norms or scales them.

torch's multi-tensor operations fall back to a kernel for each tensor when each has a factor of its own.
A tensor's result never depends on which others share its table.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

# On a CPU, a pass over a larger tensor costs more than the calls that stacking saves.
_MOST_STACKED_ON_CPU = 1 << 14


def is_stacked(tensor: Tensor) -> bool:
    """Whether stacking pays off for tensors of this size on this device."""
    return not tensor.is_cpu or tensor.numel() <= _MOST_STACKED_ON_CPU


def laid_out_alike(dense: list[Tensor], *others: list[Tensor]) -> bool:
    """Whether fused kernels, which ignore strides, can take these lists. ``dense`` must have no gaps."""
    if not (dense[0].is_cpu or dense[0].is_cuda) or dense[0].dtype not in (torch.float32, torch.float64):
        return False
    return all(map(Tensor.is_contiguous, chain(dense, *others))) or all(
        all(map(Tensor.is_contiguous, row)) or len(set(map(Tensor.stride, row))) == 1
        for row in zip(dense, *others, strict=True)
    )


def _runs(tensors: Sequence[Tensor], counts: Sequence[int]) -> Iterator[list[Tensor]]:
    return (list(tensors[start:end]) for start, end in pairwise([0, *accumulate(counts)]))


def _row_norms(table: Tensor) -> Tensor:
    return torch.linalg.vector_norm(table, dim=1, dtype=torch.float32 if table.dtype.itemsize < 4 else None)


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the L2 norms of tensors that are too large to stack."""
    return torch.cat([_row_norms(_in_memory_order(tensor).reshape(1, tensor.numel())) for tensor in tensors])


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.permute(tensor.dim_order())


def _layout(tensor: Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    """Returns the shape, strides and dtype of a dense copy of ``tensor``."""
    dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor)
    return tensor.shape, dense.stride(), tensor.dtype


class Stacks:
    """Scratch copies of tensors. ``counts`` divides them into runs of one shape and one layout."""

    def __init__(self, tensors: list[Tensor], counts: Sequence[int]) -> None:
        self.counts = counts
        runs = list(_runs(tensors, counts))
        self.layouts = [_layout(run[0]) for run in runs]
        self.row_major = all(run[0].is_contiguous() for run in runs)
        self.tables = [run[0].new_empty(len(run), run[0].numel()) for run in runs]
        self._fill(tensors, runs)

    def refilled(self, tensors: list[Tensor]) -> "Stacks":
        """Returns copies of other tensors with the same ``counts``, reusing this memory if they fit."""
        runs = list(_runs(tensors, self.counts))
        if self.layouts != [_layout(run[0]) for run in runs]:
            return Stacks(tensors, self.counts)
        self._fill(tensors, runs)
        return self

    def _fill(self, tensors: list[Tensor], runs: list[list[Tensor]]) -> None:
        if not self.row_major:
            torch._foreach_copy_(self.rows, tensors)
            return
        for run, table in zip(runs, self.tables, strict=True):
            if not run[0].dim():
                torch.stack(run, out=table.view(-1))
            elif run[0].numel():
                torch.cat(run, out=table.view(-1, *run[0].shape[1:]))

    @cached_property
    def rows(self) -> list[Tensor]:
        """Each copy in its tensor's shape and layout."""
        rows: list[Tensor] = []
        for (shape, strides, _), table in zip(self.layouts, self.tables, strict=True):
            rows += table.as_strided((len(table), *shape), (shape.numel(), *strides)).unbind()
        return rows

    def norms(self) -> Tensor:
        """Returns each copy's L2 norm."""
        return torch.cat([_row_norms(table) for table in self.tables])

    def scale_(self, factors: Tensor) -> None:
        """Multiplies each copy by its own factor."""
        for table, column in zip(self.tables, factors[:, None].split(list(self.counts)), strict=True):
            table.mul_(column)

    def add_(self, other: "Stacks", factor: float) -> None:
        """Adds ``factor`` times ``other``, and overwrites ``other``."""
        # A fused multiply-add might round differently depending on a value's position in its table.
        torch._foreach_mul_(other.tables, factor)
        if self.row_major and other.row_major:
            torch._foreach_add_(self.tables, other.tables)
        else:
            torch._foreach_add_(self.rows, other.rows)

    def add_scaled_to(self, targets: list[Tensor], factors: Tensor, stacked: bool) -> None:
        """Adds each copy, times its factor, to its target. This may overwrite the copies.

        The result's rounding depends on ``stacked``, so that must always be the same for a tensor.
        """
        if stacked:
            self.scale_(factors)
            torch._foreach_add_(targets, self.rows)
        else:
            torch._foreach_addcmul_(targets, self.rows, factors.unbind())
