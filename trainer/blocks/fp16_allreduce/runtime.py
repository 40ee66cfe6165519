"""Sending each bucket of gradients as soon as backward has filled it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trainer.blocks._common.sparse import make_usable
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.fp16_allreduce import Fp16Allreduce
from trainer.blocks.fp16_allreduce.wire import Transfer
from trainer.chain import Runtime, Site, Step

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_BUCKET_VALUES = 1 << 20


class HalvedExchange(Runtime):
    def __init__(self, settings: Fp16Allreduce, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site = settings, site
        self.like = torch.empty(0, dtype=_DTYPES[settings.dtype], device=site.device)
        self.buckets: list[list[Tensor]] = []
        self.bucket_of: dict[Tensor, int] = {}
        self.awaited: list[set[Tensor]] = []
        self.transfers: list[Transfer] = []
        self.outdated: set[int] = set()
        """Buckets whose gradients grew after they were sent, as reentrant checkpoints make them."""
        self.hooks: list[RemovableHandle] = []

    def before_backward(self) -> None:
        self.close()
        # The module's own parameters get the gradients. Under master weights they are not the site's.
        params = [param for param in self.site.module.parameters() if param.requires_grad and param.numel()]
        self.buckets = _buckets(params[::-1])
        self.bucket_of = {param: number for number, bucket in enumerate(self.buckets) for param in bucket}
        self.awaited = [set(bucket) for bucket in self.buckets]
        self.hooks = [param.register_post_accumulate_grad_hook(self._arrived) for param in params]

    def _arrived(self, param: Tensor) -> None:
        number = self.bucket_of[param]
        if number < len(self.transfers):
            self.outdated.add(number)
        self.awaited[number].discard(param)
        # All ranks must send in one order.
        while len(self.transfers) < len(self.buckets) and not self.awaited[len(self.transfers)]:
            self.transfers.append(self._send(self.buckets[len(self.transfers)]))

    @torch.no_grad()
    def _send(self, bucket: list[Tensor]) -> Transfer:
        grads = [None if param.grad is None else _flat(param.grad.to_dense()) for param in bucket]
        sizes = [param.numel() * (1 + param.is_complex()) for param in bucket]
        return Transfer(grads, sizes, self.like, self.site.ranks)

    def after_backward(self) -> None:
        transfers = [*self.transfers, *map(self._send, self.buckets[len(self.transfers) :])]
        params, count = list(self.bucket_of), len(transfers)
        flags = [*(n in self.outdated for n in range(count)), *(param.grad is not None for param in params)]
        anywhere = self.site.ranks.all_reduce_numbers(flags, "max") if flags else []
        used = {param for param, flag in zip(params, anywhere[count:], strict=True) if flag}
        for number in range(count):
            if anywhere[number]:
                transfers[number].received()
                transfers[number] = self._send(self.buckets[number])
            transfers[number].reduce()
        for bucket, transfer in zip(self.buckets, transfers, strict=True):
            means = [_room_for_mean(param) if param in used else None for param in bucket]
            transfer.write([None if mean is None else _flat(mean) for mean in means])
            for param, mean in zip(bucket, means, strict=True):
                if mean is not None and mean is not param.grad:
                    # Fused optimizers expect a gradient laid out as its weight.
                    param.grad = mean if param.is_contiguous() else torch.empty_like(param).copy_(mean)
        self.close()

    def exchange(self, step: Step) -> None:
        make_usable(step.optimizer)

    def describe(self) -> str:
        return self.settings.summary

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.hooks, self.transfers, self.outdated = [], [], set()


def _buckets(params: Sequence[Tensor]) -> list[list[Tensor]]:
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


def _room_for_mean(param: Tensor) -> Tensor:
    grad = param.grad
    if grad is None or grad.is_sparse or grad.is_conj() or not grad.is_contiguous():
        return param.new_empty(param.shape)
    return grad
