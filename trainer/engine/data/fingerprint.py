"""Cheap digests that notice when data has changed."""

import hashlib
from collections.abc import Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from trainer.chain.randomness import reachable

# Larger arrays and lists are sampled at even steps.
_MOST_VALUES = 1 << 20
_MOST_MAPPED_VALUES = 1 << 10
_MOST_ITEMS = 1 << 12


def digest(value: Any) -> str:
    hasher = hashlib.blake2b(digest_size=12)
    _feed(hasher, value, depth=6)
    return hasher.hexdigest()


def of_contents(dataset: Any) -> str:
    """Covers the arrays and long lists that a dataset holds."""
    return digest(
        [
            value
            for value in reachable(dataset)
            if isinstance(value, torch.Tensor | np.ndarray)
            or (isinstance(value, list | bytes) and len(value) > 64)
        ]
    )


def _feed(hasher: Any, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        hasher.update(f"{value.dtype}{tuple(value.shape)}".encode())
        if value.layout == torch.strided and not value.is_nested and not value.is_meta:
            flat = value.detach().reshape(-1)
            sample = (
                flat[:: _stride(len(flat), _MOST_VALUES)].cpu().clone(memory_format=torch.contiguous_format)
            )
            hasher.update(sample.view(torch.uint8).numpy().tobytes() if len(sample) else b"")
    elif isinstance(value, np.ndarray):
        most = _MOST_MAPPED_VALUES if isinstance(value, np.memmap) else _MOST_VALUES
        array = value.flat[:: _stride(value.size, most)]
        hasher.update(f"{value.dtype}{value.shape}".encode())
        _feed(hasher, array.tolist() if array.dtype.hasobject else array.tobytes(), depth)
    elif isinstance(value, bytes):
        hasher.update(value[:: _stride(len(value), 64 * _MOST_VALUES)])
    elif isinstance(value, str | int | float | np.generic | PurePath | None):
        hasher.update(repr(value).encode(errors="replace"))
    elif depth == 0:
        return
    elif isinstance(value, Mapping):
        _feed(hasher, list(islice(value.items(), _MOST_ITEMS)), depth)
    elif isinstance(value, list | tuple):
        hasher.update(f"[{len(value)}".encode())
        for item in value[:: _stride(len(value), _MOST_ITEMS)]:
            _feed(hasher, item, depth - 1)
    elif hasattr(value, "tobytes"):
        _feed(hasher, value.tobytes(), depth)
    elif not callable(value):
        _feed(hasher, getattr(value, "__dict__", None), depth - 1)


def _stride(size: int, most: int) -> int:
    return max(1, -(-size // most))
