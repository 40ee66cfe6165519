"""Logits of which each rank holds a part of the vocabulary, and their cross-entropy."""

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.blocks.tensor_parallel.collectives import TensorGroup
from trainer.chain.trees import map_leaves

_METADATA = {
    *(
        "shape",
        "ndim",
        "dtype",
        "device",
        "layout",
        "requires_grad",
        "grad_fn",
        "is_leaf",
        "is_cuda",
        "is_cpu",
    ),
    *("size", "dim", "numel", "__len__", "__hash__", "is_floating_point", "is_inference", "_version"),
}
_ELEMENTWISE = {
    *("float", "double", "to", "contiguous", "detach", "clone", "tanh"),
    *("mul", "div", "__mul__", "__rmul__", "__truediv__"),
}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)


class _Placeholder(torch.autograd.Function):
    """A tensor of the whole shape and without memory, through which gradients reach this rank's part."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, sizes: list[int], rank: int) -> Tensor:
        ctx.sizes, ctx.rank = sizes, rank
        nan = torch.full((), math.nan, dtype=part.dtype, device=part.device)
        return nan.expand(*part.shape[:-1], sum(sizes))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.split(ctx.sizes, -1)[ctx.rank], None, None


class SplitLogits(Tensor):
    """Stands for the whole logits, so that a task needs no change.

    Casts, scaling, changes to the leading dimensions and ``cross_entropy`` work on this rank's part. Any
    other operation all-gathers the logits first, and from then on this is only another name for those.
    """

    part: Tensor
    sizes: list[int]
    group: TensorGroup
    source: "tuple[SplitLogits, Callable[[Tensor], Tensor]] | None"
    """The logits that these are a view of, and the operation that made them."""
    views: "list[weakref.ref[SplitLogits]]"
    gathered: Tensor | None

    @classmethod
    def of(cls, part: Tensor, sizes: list[int], group: TensorGroup) -> "SplitLogits":
        """Returns the logits of which this rank has ``part``. ``sizes`` lists all ranks' shares."""
        with group.making_real_tensors():
            logits = _Placeholder.apply(part, sizes, group.rank).as_subclass(cls)
        logits.part, logits.sizes, logits.group = part, sizes, group
        logits.source, logits.views, logits.gathered = None, [], None
        return logits

    def whole(self) -> Tensor:
        """Returns the logits as a plain tensor. All ranks of the group must call this."""
        if self.gathered is None and self.source is not None:
            self.source[0].whole()
        if self.gathered is None:
            with torch.set_grad_enabled(self.part.requires_grad):
                self._become(self.group.all_gather(self.part, -1, self.sizes))
        assert self.gathered is not None
        return self.gathered

    def _become(self, gathered: Tensor) -> None:
        """Views are made again from the gathered logits, so that a write to one shows in the others."""
        self.gathered = gathered
        for reference in self.views:
            if (view := reference()) is not None and view.source is not None:
                view._become(view.source[1](gathered))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        first = args[0] if args else None
        if isinstance(first, cls) and first.gathered is None:
            if name in _METADATA:
                return super().__torch_function__(function, types, args, kwargs)
            if function is functional.cross_entropy:
                result = first._cross_entropy(*args[1:], **kwargs)
            else:
                result = first._on_part(name, partial(_apply, function, args[1:], kwargs), args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = gathered_logits((args, kwargs))
        return function(*args, **kwargs)

    def _on_part(
        self, name: str, operation: Callable[[Tensor], Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor | None:
        """Applies an operation that leaves the vocabulary as the last dimension. For others, returns None."""
        if any(isinstance(value, Tensor) for value in (*args, *kwargs.values())) and name != "__getitem__":
            return None
        if name in _ELEMENTWISE or (name == "__getitem__" and _keeps_last_dimension(args[0], self.part.ndim)):
            part = operation(self.part)
        elif name in _RESHAPES:
            result = operation(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            if result.shape[-1:] != self.shape[-1:] or result.dtype != self.dtype:
                return None
            part = self.part.reshape(*result.shape[:-1], self.part.size(-1))
        else:
            return None
        if part is self.part:
            return self
        logits = SplitLogits.of(part, self.sizes, self.group)
        if part.untyped_storage() is self.part.untyped_storage():
            logits.source = self, operation
            self.views.append(weakref.ref(logits))
        return logits

    def _cross_entropy(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """Sends two numbers for each token. For class weights or soft targets, returns None."""
        bound = _CROSS_ENTROPY.bind(None, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        target, reduction, smoothing = given["target"], given["reduction"], given["label_smoothing"]
        is_usual = all(given[key] is None for key in ("weight", "size_average", "reduce"))
        has_classes = self.part.ndim == 2 and target.dtype == torch.long and target.shape == self.shape[:1]
        if not (is_usual and has_classes and reduction in ("none", "sum", "mean")):
            return None
        part = self.part.to(torch.promote_types(self.dtype, torch.float32))
        losses = _split_cross_entropy(part, target, given["ignore_index"], smoothing, self.sizes, self.group)
        if reduction != "none":
            losses = losses.sum() / (1 if reduction == "sum" else (target != given["ignore_index"]).sum())
        return losses if torch.is_autocast_enabled(self.device.type) else losses.to(self.dtype)


def _split_cross_entropy(
    part: Tensor, target: Tensor, ignored: int, smoothing: float, sizes: list[int], group: TensorGroup
) -> Tensor:
    """Returns each row's loss, from this rank's columns of the logits."""
    start, own = sum(sizes[: group.rank]), sizes[group.rank]
    counted = target != ignored
    # The first and the last rank also take targets that are out of range, so that those still fail.
    is_own = counted.clone()
    if group.rank > 0:
        is_own &= target >= start
    if group.rank < group.size - 1:
        is_own &= target < start + own
    picked = part.gather(1, (target - start).masked_fill(~is_own, 0)[:, None])[:, 0].masked_fill(~is_own, 0)
    if smoothing:
        picked = (1 - smoothing) * picked + smoothing * part.sum(1) / sum(sizes)
    numbers = group.all_gather(torch.stack([part.logsumexp(1), picked])[None], 0, [1] * group.size)
    return (numbers[:, 0].logsumexp(0) - numbers[:, 1].sum(0)).masked_fill(~counted, 0)


def _apply(function: Any, args: Sequence[Any], kwargs: dict[str, Any], tensor: Tensor) -> Tensor:
    return function(tensor, *args, **kwargs)


def _keeps_last_dimension(index: Any, ndim: int) -> bool:
    """Whether ``index`` selects only among the leading dimensions of a tensor with ``ndim`` of them."""
    items = index if isinstance(index, tuple) else (index,)
    if not items or not all(isinstance(item, int | slice | Tensor) or item is ... for item in items):
        return False
    if isinstance(items[-1], slice) and items[-1] == slice(None):
        return True
    used = sum(item.ndim if isinstance(item, Tensor) and item.dtype == torch.bool else 1 for item in items)
    return used < ndim and not any(item is ... for item in items)


def gathered_logits(tree: Any) -> Any:
    """Returns ``tree`` with plain tensors in place of any ``SplitLogits``."""
    return map_leaves(tree, lambda _, value: value.whole() if isinstance(value, SplitLogits) else value)
