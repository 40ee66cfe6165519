"""The reduce-scatter of gradients: each rank gets its rows of their mean over the ranks."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.blocks.sharding import torch_internals
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks


class _Pending(NamedTuple):
    """A reduce-scatter that has started."""

    work: Any
    sent: Tensor
    """Keeps the memory alive until the collective has read it."""
    received: Tensor
    params: Sequence[Tensor]
    widths: Sequence[int]


class Reducer:
    """Runs one reduce-scatter at a time, overlapped with the backward pass of the next layer."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.pending: _Pending | None = None
        self.created: set[Tensor] = set()
        """The weights that had no gradient before this pass."""
        self.contributed: set[Tensor] = set()
        """Those for which this rank sent a gradient of its own."""

    @torch.no_grad()
    def start(self, params: Sequence[Tensor], grads: Sequence[Tensor | None], widths: Sequence[int]) -> None:
        """Starts reducing gradients.

        Args:
            params: The sharded weights that receive the result.
            grads: The gradients of the all-gathered weights, as plain tensors. None counts as zero.
            widths: The number of values in a rank's shard of each, padding included.
        """
        self.finish()
        self.created.update(param for param in params if param.grad is None)
        self.contributed.update(param for param, grad in zip(params, grads, strict=True) if grad is not None)
        size = self.ranks.size
        dtype = reduce(torch.promote_types, (param.dtype for param in params))
        sent = dtensor.local(params[0]).new_zeros((size, sum(widths)), dtype=dtype)
        for columns, grad, width in zip(sent.split(list(widths), dim=1), grads, widths, strict=True):
            if grad is not None and width:
                flat = grad.to_dense().reshape(-1)
                full, rest = divmod(len(flat), width)
                columns[:full] = flat[: full * width].view(full, width)
                if rest:
                    columns[full, :rest] = flat[full * width :]
        sent.div_(size)
        self.ranks.bytes_sent += sent.nbytes * (size - 1) / size
        if sent.is_cpu:
            # gloo's reduce-scatter is an all-reduce inside, which sends twice as much.
            received = torch.empty_like(sent)
            work = dist.all_to_all_single(received, sent, group=self.ranks.group, async_op=True)
        else:
            received = sent.new_empty((1, sent.shape[1]))
            work = torch_internals.collective("reduce_scatter")(
                received[0], sent.view(-1), group=self.ranks.group, async_op=True
            )
        self.pending = _Pending(work, sent, received, params, widths)

    @torch.no_grad()
    def finish(self) -> None:
        """Waits for the running reduce-scatter, and adds its result to the gradients."""
        if self.pending is None:
            return
        work, _sent, received, params, widths = self.pending
        self.pending = None
        work.wait()
        parts = received.sum(0).split(widths)
        for param, part in zip(params, parts, strict=True):
            own = dtensor.local(param)
            accumulate(param, part[: own.numel()].view(own.shape).to(own.dtype))

    def end_pass(self, maybe_unused: Sequence[Tensor]) -> None:
        """Finishes a backward pass. Of ``maybe_unused``, a weight that no rank used gets no gradient."""
        self.finish()
        if maybe_unused:
            used = self.ranks.all_reduce_numbers([param in self.contributed for param in maybe_unused], "max")
            for param, on_any_rank in zip(maybe_unused, used, strict=True):
                if param in self.created and not on_any_rank:
                    param.grad = None
        self.created = set()
        self.contributed = set()


def accumulate(param: Tensor, part: Tensor) -> None:
    """Adds ``part`` to this rank's shard of the gradient of ``param``."""
    if param.grad is None:
        param.grad = dtensor.from_local(part, param)
    else:
        dtensor.local(param.grad).add_(part)
