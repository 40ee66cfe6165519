"""Keeps a layer's arguments as they were when it was called."""

import copy
import weakref
from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trainer.chain.randomness import is_generator

# Deep enough for a key-value cache: the object, its list of layers, and their tensors.
_DEPTH = 7


class KeptTensor:
    """An argument, held as it is or, if something may overwrite it, as a copy."""

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.requires_grad, self.copied = tensor.requires_grad, copied
        self.source = _Original.of(tensor, copied)

    @property
    def overwritten(self) -> bool:
        return self.source.witness._version != self.source.version

    def restore(self) -> Tensor:
        tensor = self.source.value.detach().requires_grad_(self.requires_grad)
        # The layer may write to it again, which a leaf does not allow.
        return tensor.clone() if self.overwritten else tensor


class _Original:
    # Layers that receive the same tensor, such as a mask, share one copy of it.
    _shared: "weakref.WeakValueDictionary[int, _Original]" = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.owner = weakref.ref(tensor)
        self.value = self.witness = tensor.clone() if tensor.is_inference() else tensor.detach()
        if copied and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            self.value = _copy_with_strides(self.witness)
            # An alias shares the version counter; emptied, it no longer holds the memory.
            self.witness.data = self.witness.new_empty(0)
        self.version = self.witness._version

    @classmethod
    def of(cls, tensor: Tensor, copied: bool) -> "_Original":
        if not copied:
            return cls(tensor, copied)
        known = cls._shared.get(id(tensor))
        if known is None or known.owner() is not tensor or known.witness._version != known.version:
            known = cls._shared[id(tensor)] = cls(tensor, copied)
        return known


def _copy_with_strides(tensor: Tensor) -> Tensor:
    """Other strides could select another kernel, and so other bits."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def rebuild(value: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments with each ``kind`` converted once, so that ``query is key`` still holds."""
    return _rebuild(value, kind, convert, {}, _DEPTH)


def _rebuild(item: Any, kind: type, convert: Callable[[Any], Any], memo: dict[int, Any], depth: int) -> Any:
    def inner(member: Any) -> Any:
        return _rebuild(member, kind, convert, memo, depth - 1)

    if id(item) in memo:
        return memo[id(item)]
    if isinstance(item, kind):
        result = convert(item)
    elif is_generator(item):
        result = copy.deepcopy(item)
    elif depth == 0 or callable(item) or isinstance(item, Tensor | ModuleType | Enum):
        return item
    elif isinstance(item, tuple):
        members = [inner(member) for member in item]
        result = item._make(members) if hasattr(item, "_make") else type(item)(members)
    elif isinstance(item, list | dict):
        result = copy.copy(item)
        for key in item.keys() if isinstance(item, dict) else range(len(item)):
            result[key] = inner(item[key])
    elif _is_plain_object(item):
        result = memo[id(item)] = object.__new__(type(item))
        vars(result).update({name: inner(member) for name, member in vars(item).items()})
    else:
        return item
    memo[id(item)] = result
    return result


def _is_plain_object(item: Any) -> bool:
    """Whether all of the object's state is in its ``__dict__``."""
    cls: Any = type(item)
    slotted = any(vars(base).get("__slots__") for base in cls.__mro__)
    return (
        hasattr(item, "__dict__")
        and cls.__new__ is object.__new__
        and not slotted
        and not hasattr(cls, "__del__")
    )
