"""Keeps the fake tensors of a dry run out of the ``functools`` caches in a model's code.

Models cache masks and tables of positions for the whole process, and training would be handed the fake ones.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from types import FunctionType
from typing import Any

from torch import nn

_CACHE = type(cache(len))


def function_caches(module: nn.Module) -> list[Any]:
    """Returns the cached functions of the classes in ``module``, and of the files that define those."""
    classes = {base for kind in set(map(type, module.modules())) for base in kind.__mro__}
    files = {kind.__module__ for kind in classes if kind.__module__.partition(".")[0] != "torch"}
    namespaces = [*classes, *(sys.modules[name] for name in files if name in sys.modules)]
    return [each for space in namespaces for value in vars(space).values() for each in _caches(value)]


@contextmanager
def discarding_cached_results(module: nn.Module) -> Iterator[None]:
    """Clears those of ``function_caches`` that are filled inside."""
    misses = {each: each.cache_info().misses for each in function_caches(module)}
    try:
        yield
    finally:
        for each, before in misses.items():
            if each.cache_info().misses != before:
                each.cache_clear()


def _caches(value: Any) -> list[Any]:
    """Returns ``value`` if it is a cached function, or the one that its decorator has made."""
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    candidates = [value]
    if type(value) is FunctionType and hasattr(value, "__wrapped__"):
        for cell in value.__closure__ or ():
            # A variable that was never assigned has no contents.
            with suppress(ValueError):
                candidates.append(cell.cell_contents)
    return [each for each in candidates if type(each) is _CACHE]
