"""Turns state into what ``torch.load(weights_only=True)`` accepts."""

from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_ARRAY = "__ndarray__"
_BASIC = (str, bytes, bool, int, float, type(None), torch.Tensor, torch.dtype)


def encode(value: Any) -> Any:
    """Reversible for NumPy arrays. NumPy scalars become Python's, and other objects stay as they are."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return {_ARRAY: data, "dtype": value.dtype.str, "shape": list(value.shape)}
    if isinstance(value, np.generic):
        return value.item()
    return _map(value, encode)


def decode(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        return value[_ARRAY].numpy().view(value["dtype"]).reshape(value["shape"]).copy()
    return _map(value, decode)


def _map(value: Any, function: Any) -> Any:
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def plain(value: Any) -> Any:
    """Settings as plain containers, for the record. Objects are left out of mappings, and named in lists."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, _BASIC):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items() if _has_plain_form(item)}
    if isinstance(value, Sequence):
        items = [plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return type(value).__name__


def _has_plain_form(value: Any) -> bool:
    return isinstance(value, (*_BASIC, np.generic, np.ndarray, Enum, PurePath, Mapping, Sequence))
