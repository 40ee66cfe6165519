"""Copying the arguments of a module, so that it can be called again as it was called first."""

import copy
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from inspect import ismethod
from operator import is_not
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.chain.randomness import is_generator

# Deep enough for a key-value cache: the object, its list of layers, and their tensors.
_DEPTH = 7


def rebuild(value: Any, kind: type, convert: Callable[[Any], Any], modules: list[nn.Module]) -> Any:
    """Returns a copy of nested arguments, with each instance of ``kind`` converted.

    Unlike a general tree walker, it also copies plain objects and random generators, and it keeps identity:
    an object that occurs twice is converted once, so that ``query is key`` still holds.

    Args:
        value: The arguments.
        kind: The class of the leaves to convert.
        convert: Returns the replacement of one leaf.
        modules: Receives the modules among the arguments, which are not copied.
    """
    return _Rebuilder(kind, convert, modules).visit(value, _DEPTH)


class _Rebuilder:
    """The state of one ``rebuild``: what has been copied so far, by id."""

    def __init__(self, kind: type, convert: Callable[[Any], Any], modules: list[nn.Module]) -> None:
        self.kind = kind
        self.convert = convert
        self.modules = modules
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
        owner = item.__self__ if ismethod(item) else item
        if isinstance(owner, nn.Module):
            self.modules.append(owner)
        if depth == 0 or callable(item) or isinstance(item, Tensor | ModuleType | Enum):
            return item
        if isinstance(item, tuple):
            members = [self.visit(member, depth - 1) for member in item]
            return getattr(item, "_make", type(item))(members) if any(map(is_not, members, item)) else item
        if isinstance(item, list | deque | dict):
            result: Any = copy.copy(item)
            self.done[id(item)] = result
            entries = item.items() if isinstance(item, dict) else enumerate(item)
            for key, member in entries:
                new = self.visit(member, depth - 1)
                if new is not member:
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


def _slots(cls: type) -> list[MemberDescriptorType]:
    owners = [vars(base) for base in cls.__mro__ if "__slots__" in vars(base)]
    return [
        member for owner in owners for member in owner.values() if isinstance(member, MemberDescriptorType)
    ]


def is_plain_object(item: Any) -> bool:
    """Whether the object only holds data in its attributes, unlike a logger or a trainer."""
    cls: Any = type(item)
    if cls in (SimpleNamespace, Namespace):
        return True
    package = cls.__module__.partition(".")[0]
    return (
        cls.__new__ is object.__new__
        # A C type that cannot be instantiated, such as torch.dtype, inherits that too, but has no attributes.
        and (hasattr(item, "__dict__") or bool(_slots(cls)))
        and (package == "__main__" or package not in sys.stdlib_module_names)
        and not any(hasattr(cls, name) for name in ("__del__", "fit"))
    )
