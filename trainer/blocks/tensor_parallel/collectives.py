"""Differentiable collectives on the plain tensors that pass between split layers.

DTensor's own redistributions cannot exchange single heads, and crash under gloo on a GPU. These go through
``Ranks``, which also counts their bytes.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks

Columns = Sequence[Sequence[range]]
"""For each rank, some ranges of a tensor's last dimension, in ascending order."""
Move = Callable[[Tensor], Tensor]


class _Transfer(torch.autograd.Function):
    """Moves a tensor by one linear operation, and its gradient by the transposed one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, move: Move, back: Move, known: Tensor | None = None) -> Tensor:
        ctx.moves = back, move
        return move(tensor) if known is None else known.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Transfer.apply(grad, *ctx.moves, None), None, None, None


def _identity(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor)


class TensorGroup:
    """The ranks that split one replica of the model. ``sizes`` always lists their shares of a dimension."""

    def __init__(self, ranks: Ranks, mesh: DeviceMesh | None) -> None:
        self.ranks, self.mesh = ranks, mesh
        self.rank, self.size = ranks.rank, ranks.size

    def __deepcopy__(self, memo: Any) -> "TensorGroup":
        return self

    def shards(self, length: int) -> list[range]:
        """Returns each rank's part of a weight's dimension of this ``length``."""
        return [dtensor.chunk(range(length), self.size, rank) for rank in range(self.size)]

    def sizes(self, length: int) -> list[int]:
        """Returns the lengths of ``shards``."""
        return [len(shard) for shard in self.shards(length)]

    def distribute(self, whole: Tensor, dim: int, device: torch.device) -> Tensor:
        """Returns ``whole``, which all ranks have, as a DTensor on ``device`` that is split along ``dim``."""
        own = self.shards(whole.size(dim))[self.rank]
        part = whole.detach().narrow(dim, own.start, len(own)).clone(memory_format=torch.contiguous_format)
        stride = torch.empty(whole.shape, device="meta").stride()
        return DTensor.from_local(part.to(device), self.mesh, [Shard(dim)], shape=whole.shape, stride=stride)

    def count_own(self, is_own: Tensor) -> int:
        """Returns how many items this rank has to work on. The host waits for the device."""
        return int(is_own.sum())

    def making_real_tensors(self) -> AbstractContextManager[Any]:
        """Returns a context in which new tensors are not fake, as they are in a simulation."""
        return nullcontext()

    # With gradients

    def _transfer(self, tensor: Tensor, move: Move, back: Move, known: Tensor | None = None) -> Tensor:
        return _Transfer.apply(tensor, move, back, known)

    def sum_gradient(self, tensor: Tensor) -> Tensor:
        """Returns ``tensor``, which all ranks have, for a use of which each rank computes a part."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        return self._transfer(tensor, _identity, self._all_reduce)

    def all_reduce(self, part: Tensor) -> Tensor:
        """Returns the sum over the ranks, for a use that is the same on all of them."""
        return self._transfer(part, self._all_reduce, _identity)

    def all_gather(self, part: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Joins the ranks' parts along ``dim``, for a use that is the same on all ranks."""
        return self._transfer(part, partial(self._gather, dim, sizes), partial(self._own, dim, sizes))

    def all_gather_for_parts(
        self, part: Tensor, dim: int, sizes: Sequence[int], known: Tensor | None = None
    ) -> Tensor:
        """``all_gather`` and ``sum_gradient`` in one, with less traffic. ``known`` is an earlier result."""
        moves = partial(self._gather, dim, sizes), partial(self._reduce_scatter, dim, sizes)
        return self._transfer(part, *moves, None if known is None else known.detach())

    def own_part(self, whole: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Returns a copy of this rank's part of a tensor that all ranks have."""
        return self._transfer(whole, partial(self._own, dim, sizes), partial(self._gather, dim, sizes))

    def reduce_scatter(self, part: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
        """Returns this rank's part of the sum over the ranks."""
        moves = partial(self._reduce_scatter, dim, sizes), partial(self._gather, dim, sizes)
        return self._transfer(part, *moves)

    def exchange(self, part: Tensor, length: int, wanted: Columns) -> Tensor:
        """Turns each rank's shard of a last dimension of this ``length`` into the columns that it wants."""
        held = self.shards(length)
        sent = [_overlaps(spans, held[self.rank]) for spans in wanted]
        received = [sum(map(len, _overlaps(wanted[self.rank], shard))) for shard in held]
        counts = [sum(map(len, spans)) for spans in sent]
        pieces = [slice(span.start, span.stop) for spans in sent for span in spans]
        width = part.size(-1)

        def move(tensor: Tensor) -> Tensor:
            columns = torch.cat([tensor.movedim(-1, 0)[piece] for piece in pieces])
            return self._all_to_all(columns.contiguous(), counts, received).movedim(0, -1).contiguous()

        def back(grad: Tensor) -> Tensor:
            columns = self._all_to_all(grad.movedim(-1, 0).contiguous(), received, counts)
            total = grad.new_zeros((*grad.shape[:-1], width))
            # Several ranks may have used one key-value head.
            for piece, values in zip(pieces, columns.split([p.stop - p.start for p in pieces]), strict=True):
                total.movedim(-1, 0)[piece].add_(values)
            return total

        return self._transfer(part, move, back)

    # Without gradients

    def _all_reduce(self, tensor: Tensor) -> Tensor:
        return self.ranks.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))

    def _own(self, dim: int, sizes: Sequence[int], whole: Tensor) -> Tensor:
        return whole.split(list(sizes), dim)[self.rank].clone(memory_format=torch.contiguous_format)

    def _gather(self, dim: int, sizes: Sequence[int], part: Tensor) -> Tensor:
        parts = self.ranks.all_gather(_padded(part, dim, max(sizes)).contiguous())
        return torch.cat([each.narrow(dim, 0, size) for each, size in zip(parts, sizes, strict=True)], dim)

    def _reduce_scatter(self, dim: int, sizes: Sequence[int], whole: Tensor) -> Tensor:
        # An all-to-all sends as much as a reduce-scatter, and gloo has it too.
        parts = torch.stack([_padded(part, dim, max(sizes)) for part in whole.split(list(sizes), dim)])
        received = self.ranks.start_all_to_all(parts.contiguous())()
        return received.narrow(dim % whole.ndim + 1, 0, sizes[self.rank]).sum(0, dtype=whole.dtype)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        self.ranks.bytes_sent += rows.nbytes * (1 - sent[self.rank] / len(rows))
        self._send_rows(result, rows, sent, received)
        return result

    def _send_rows(self, result: Tensor, rows: Tensor, sent: list[int], received: list[int]) -> None:
        dist.all_to_all_single(result, rows, received, sent, group=self.ranks.group)


def _overlaps(spans: Sequence[range], shard: range) -> list[range]:
    """The parts of ``spans`` that lie in ``shard``, counted from its start."""
    found = [
        range(max(s.start, shard.start) - shard.start, min(s.stop, shard.stop) - shard.start) for s in spans
    ]
    return [span for span in found if span]


def _padded(tensor: Tensor, dim: int, length: int) -> Tensor:
    if tensor.size(dim) == length:
        return tensor
    shape = list(tensor.shape)
    shape[dim] = length - tensor.size(dim)
    return torch.cat([tensor, tensor.new_zeros(shape)], dim)
