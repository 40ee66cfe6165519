"""Keeps a layer's arguments as they were when it was called."""

import copy
import sys
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from inspect import ismethod
from operator import is_not
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from trainer.chain.randomness import is_generator

# Deep enough for a key-value cache: the object, its list of layers, and their tensors.
_DEPTH = 7
_ALIGNMENT = 64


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
    _shared: ClassVar["weakref.WeakValueDictionary[int, _Original]"] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.owner = weakref.ref(tensor)
        self.value = self.witness = tensor.clone() if tensor.is_inference() else tensor.detach()
        if copied and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            self.value = copy_with_strides(self.witness)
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


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Other strides, or another alignment, could select another kernel, and so other bits."""
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.storage_offset() % (_ALIGNMENT // tensor.element_size())
    memory = tensor.as_strided((offset + span,), (1,), tensor.storage_offset() - offset).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def rebuild(value: Any, kind: type, convert: Callable[[Any], Any], modules: list[nn.Module]) -> Any:
    """A copy of nested arguments with each ``kind`` converted once, so that ``query is key`` still holds.

    Modules among the arguments are not copied, but added to ``modules``.
    """
    return _Rebuilding(kind, convert, modules).visit(value, _DEPTH)


class _Rebuilding:
    def __init__(self, kind: type, convert: Callable[[Any], Any], modules: list[nn.Module]) -> None:
        self.kind, self.convert, self.modules = kind, convert, modules
        self.done: dict[int, Any] = {}

    def visit(self, item: Any, depth: int) -> Any:
        if id(item) not in self.done:
            self.done[id(item)] = self._copy(item, depth)
        return self.done[id(item)]

    def _copy(self, item: Any, depth: int) -> Any:
        if isinstance(item, self.kind):
            return self.convert(item)
        if is_generator(item):
            return copy.deepcopy(item)
        if isinstance(item, np.ndarray | set):
            return copy.copy(item)
        if isinstance(owner := getattr(item, "__self__", None) if ismethod(item) else item, nn.Module):
            self.modules.append(owner)
        if depth == 0 or callable(item) or isinstance(item, Tensor | ModuleType | Enum):
            return item
        if isinstance(item, tuple):
            members = [self.visit(member, depth - 1) for member in item]
            return getattr(item, "_make", type(item))(members) if any(map(is_not, members, item)) else item
        if isinstance(item, list | deque | dict):
            result: Any = copy.copy(item)
            self.done[id(item)] = result
            for key, member in item.items() if isinstance(item, dict) else enumerate(item):
                if (new := self.visit(member, depth - 1)) is not member:
                    result[key] = new
            return result
        if not is_plain_object(item):
            return item
        cls: Any = type(item)
        result = self.done[id(item)] = cls.__new__(cls)
        for name, member in getattr(item, "__dict__", {}).items():
            vars(result)[name] = self.visit(member, depth - 1)
        for slot in _slots(cls):
            with suppress(AttributeError):
                slot.__set__(result, self.visit(slot.__get__(item), depth - 1))
        return result


def _slots(cls: type) -> list[Any]:
    owners = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        member for owner in owners for member in owner.values() if isinstance(member, MemberDescriptorType)
    ]


def is_plain_object(item: Any) -> bool:
    """Whether the object is data, unlike a logger or a trainer, with all of its state in attributes."""
    cls: Any = type(item)
    if cls in (SimpleNamespace, Namespace):
        return True
    package = cls.__module__.partition(".")[0]
    return (
        cls.__new__ is object.__new__
        and (package == "__main__" or package not in sys.stdlib_module_names)
        and not any(hasattr(cls, name) for name in ("__del__", "fit"))
    )
