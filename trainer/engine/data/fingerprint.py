"""Cheap digests that notice when data has changed."""

import hashlib
from collections import deque
from collections.abc import Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from trainer.chain.distributed.dtensor import local
from trainer.chain.randomness import reachable

# Larger arrays and lists are sampled at even steps.
_MOST_VALUES = 1 << 20
_MOST_MAPPED_VALUES = 1 << 10
_MOST_ITEMS = 1 << 12


def digest(value: Any, most: int = _MOST_VALUES) -> str:
    """Covers at most ``most`` values of each array in ``value``."""
    hasher = hashlib.blake2b(digest_size=12)
    _feed(hasher, value, depth=8, most=most)
    return hasher.hexdigest()


def contents(dataset: Any) -> list[Any]:
    """The arrays and long lists that a dataset holds."""
    return [
        value
        for value in reachable(dataset)
        if isinstance(value, torch.Tensor | np.ndarray)
        or (isinstance(value, list | bytes) and len(value) > 64)
    ]


def _feed(hasher: Any, value: Any, depth: int, most: int) -> None:
    if isinstance(value, torch.Tensor):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        if value.layout == torch.strided and not value.is_nested and not value.is_meta:
            flat = local(value).detach().reshape(-1)
            sample = flat[:: _stride(len(flat), most)].cpu().clone(memory_format=torch.contiguous_format)
            hasher.update(sample.view(torch.uint8).numpy().tobytes() if len(sample) else b"")
    elif isinstance(value, np.ndarray):
        most = min(most, _MOST_MAPPED_VALUES) if isinstance(value, np.memmap) else most
        array = value.flat[:: _stride(value.size, most)]
        hasher.update(f"{value.dtype}{value.shape}".encode())
        _feed(hasher, array.tolist() if array.dtype.hasobject else array.tobytes(), depth, most)
    elif isinstance(value, bytes):
        hasher.update(value[:: _stride(len(value), 64 * most)])
    elif isinstance(value, str | int | float | np.generic | PurePath | None):
        hasher.update(repr(value).encode(errors="replace"))
    elif depth == 0:
        return
    elif isinstance(value, Mapping):
        _feed(hasher, list(islice(value.items(), _MOST_ITEMS)), depth, most)
    elif isinstance(value, list | tuple | deque):
        hasher.update(f"[{len(value)}".encode())
        # The items of a long list share one budget.
        each = max(_MOST_MAPPED_VALUES, min(most, 64 * most // max(1, len(value))))
        for item in islice(value, 0, None, _stride(len(value), _MOST_ITEMS)):
            _feed(hasher, item, depth - 1, each)
    elif isinstance(value, set | frozenset):
        hasher.update(f"{{{len(value)}".encode())
    elif hasattr(value, "tobytes"):
        _feed(hasher, value.tobytes(), depth, most)
    elif not callable(value):
        _feed(hasher, getattr(value, "__dict__", None), depth - 1, most)


def _stride(size: int, most: int) -> int:
    return max(1, -(-size // most))
