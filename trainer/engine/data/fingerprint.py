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
_MAX_VALUES = 1 << 20
_MAX_MAPPED_VALUES = 1 << 10
_MAX_ITEMS = 1 << 12


def digest(value: Any, max_values: int = _MAX_VALUES) -> str:
    """Returns a hash of ``value``, which may be nested. It covers at most ``max_values`` of each array."""
    hasher = hashlib.blake2b(digest_size=12)
    _update(hasher, value, depth=8, max_values=max_values)
    return hasher.hexdigest()


def contents(dataset: Any) -> list[Any]:
    """Returns the arrays and long lists that a dataset holds."""
    return [
        value
        for value in reachable(dataset)
        if isinstance(value, torch.Tensor | np.ndarray)
        or (isinstance(value, list | bytes) and len(value) > 64)
    ]


def _update(hasher: Any, value: Any, depth: int, max_values: int) -> None:
    # Checkpoints hold these digests, so the bytes that are fed for a value must never change.
    if isinstance(value, torch.Tensor):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        if value.layout == torch.strided and not value.is_nested and not value.is_meta:
            flat = local(value).detach().reshape(-1)
            sample = (
                flat[:: _stride(len(flat), max_values)].cpu().clone(memory_format=torch.contiguous_format)
            )
            hasher.update(sample.view(torch.uint8).numpy().tobytes() if len(sample) else b"")
    elif isinstance(value, np.ndarray):
        if isinstance(value, np.memmap):
            # Each value may cost a read from disk.
            max_values = min(max_values, _MAX_MAPPED_VALUES)
        array = value.flat[:: _stride(value.size, max_values)]
        hasher.update(f"{value.dtype}{value.shape}".encode())
        _update(hasher, array.tolist() if array.dtype.hasobject else array.tobytes(), depth, max_values)
    elif isinstance(value, bytes):
        hasher.update(value[:: _stride(len(value), 64 * max_values)])
    elif isinstance(value, str | int | float | np.generic | PurePath | None):
        hasher.update(repr(value).encode(errors="replace"))
    elif depth == 0:
        return
    elif isinstance(value, Mapping):
        _update(hasher, list(islice(value.items(), _MAX_ITEMS)), depth, max_values)
    elif isinstance(value, list | tuple | deque):
        hasher.update(f"[{len(value)}".encode())
        # The items of a long list share one budget.
        each = max(_MAX_MAPPED_VALUES, min(max_values, 64 * max_values // max(1, len(value))))
        for item in islice(value, 0, None, _stride(len(value), _MAX_ITEMS)):
            _update(hasher, item, depth - 1, each)
    elif isinstance(value, set | frozenset):
        hasher.update(f"{{{len(value)}".encode())
    elif hasattr(value, "tobytes"):
        _update(hasher, value.tobytes(), depth, max_values)
    elif not callable(value):
        _update(hasher, getattr(value, "__dict__", None), depth - 1, max_values)


def _stride(size: int, max_values: int) -> int:
    """Returns the step that takes at most ``max_values`` out of ``size``."""
    return max(1, -(-size // max_values))
