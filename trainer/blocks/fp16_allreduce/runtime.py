"""Sends each bucket of gradients as soon as the backward pass has filled it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trainer.blocks._common.sparse import make_usable
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.fp16_allreduce import Fp16Allreduce
from trainer.blocks.fp16_allreduce.wire import Transfer
from trainer.chain import Runtime, Site, Step
from trainer.chain.distributed import dtensor

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BUCKET_VALUES = 1 << 20


class HalfPrecisionAllReduce(Runtime):
    """Averages gradients in 16 bits. Of a DTensor it averages this rank's shard."""

    def __init__(self, settings: Fp16Allreduce, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings = settings
        self.site = site
        self.like = torch.empty(0, dtype=_DTYPES[settings.dtype], device=site.device)
        self.buckets: list[list[Tensor]] = []
        self.bucket_of: dict[Tensor, int] = {}
        self.missing: list[set[Tensor]] = []
        """For each bucket, the parameters whose gradients the backward pass has not produced yet."""
        self.transfers: list[Transfer] = []
        """One for each bucket that has been sent."""
        self.outdated: set[int] = set()
        """Buckets with a gradient that changed after it was sent, as under reentrant checkpointing."""
        self.hooks: list[RemovableHandle] = []

    def before_backward(self) -> None:
        self.close()
        # The module's own parameters get the gradients. With master weights these are not site.weights.
        held = (param for param in self.site.module.parameters() if not param.is_meta)
        params = [param for param in held if param.requires_grad and dtensor.local(param).numel()]
        self.buckets = _buckets(params[::-1])
        self.bucket_of = {param: number for number, bucket in enumerate(self.buckets) for param in bucket}
        self.missing = [set(bucket) for bucket in self.buckets]
        self.hooks = [param.register_post_accumulate_grad_hook(self._on_gradient) for param in params]

    def _on_gradient(self, param: Tensor) -> None:
        number = self.bucket_of[param]
        if number < len(self.transfers):
            self.outdated.add(number)
        self.missing[number].discard(param)
        # All ranks must send the buckets in the same order.
        while len(self.transfers) < len(self.buckets) and not self.missing[len(self.transfers)]:
            self.transfers.append(self._send(self.buckets[len(self.transfers)]))

    @torch.no_grad()
    def _send(self, bucket: list[Tensor]) -> Transfer:
        dtensor.match_gradient_placements(bucket)
        grads = [None if p.grad is None else _flat(dtensor.local(p.grad).to_dense()) for p in bucket]
        sizes = [dtensor.local(p).numel() * (2 if p.is_complex() else 1) for p in bucket]
        return Transfer(grads, sizes, self.like, self.site.ranks)

    def after_backward(self) -> None:
        transfers = [*self.transfers, *map(self._send, self.buckets[len(self.transfers) :])]
        params = list(self.bucket_of)
        count = len(transfers)
        # The ranks agree on which buckets to send again, and on which parameters any of them has used.
        flags = [*(n in self.outdated for n in range(count)), *(param.grad is not None for param in params)]
        on_any_rank = self.site.ranks.all_reduce_numbers(flags, "max") if flags else []
        used = {param for param, flag in zip(params, on_any_rank[count:], strict=True) if flag}
        for number in range(count):
            if on_any_rank[number]:
                transfers[number].received()
                transfers[number] = self._send(self.buckets[number])
            transfers[number].reduce()
        for bucket, transfer in zip(self.buckets, transfers, strict=True):
            means = [_buffer_for_mean(param) if param in used else None for param in bucket]
            transfer.write([None if mean is None else _flat(mean) for mean in means])
            for param, mean in zip(bucket, means, strict=True):
                if mean is not None and mean is not param.grad:
                    _set_gradient(param, mean)
        self.close()

    def exchange(self, step: Step) -> None:
        make_usable(step.optimizer)

    def describe(self) -> str:
        return self.settings.summary

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks = []
        self.transfers = []
        self.outdated = set()


def _buckets(params: Sequence[Tensor]) -> list[list[Tensor]]:
    """Divides ``params`` in order into buckets. Each ends with the parameter that fills it."""
    buckets: list[list[Tensor]] = []
    size = _BUCKET_VALUES
    for param in params:
        if size >= _BUCKET_VALUES:
            buckets.append([])
            size = 0
        buckets[-1].append(param)
        size += param.numel()
    return buckets


def _flat(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def _buffer_for_mean(param: Tensor) -> Tensor:
    """Returns a contiguous tensor to write the mean gradient to: the gradient's own memory, if it can be."""
    grad = dtensor.local(param.grad)
    if grad is None or grad.is_sparse or grad.is_conj() or not grad.is_contiguous():
        shard = dtensor.local(param)
        return shard.new_empty(shard.shape)
    return grad


def _set_gradient(param: Tensor, mean: Tensor) -> None:
    shard = dtensor.local(param)
    if not shard.is_contiguous():
        # Fused optimizers expect a gradient with the strides of its weight.
        mean = torch.empty_like(shard).copy_(mean)
    param.grad = dtensor.from_local(mean, param)
