"""Turns state into what ``torch.load(weights_only=True)`` accepts."""

from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_ARRAY, _DEQUE = "__ndarray__", "__deque__"
_BASIC = (str, bytes, bool, int, float, type(None), torch.Tensor, torch.dtype)


def encode(value: Any) -> Any:
    """Reversible. Objects other than NumPy's arrays and numbers, and deques, stay as they are."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_ARRAY: data, "dtype": value.dtype.str, "shape": shape}
    if type(value) is deque:
        return {_DEQUE: encode(list(value)), "maxlen": value.maxlen}
    return _map(value, encode)


def decode(value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        flat = np.frombuffer(value[_ARRAY].numpy().tobytes(), value["dtype"])
        return flat[0] if value["shape"] is None else flat.reshape(value["shape"]).copy()
    if isinstance(value, dict) and _DEQUE in value:
        return deque(decode(value[_DEQUE]), value["maxlen"])
    return _map(value, decode)


def _map(value: Any, function: Any) -> Any:
    if type(value) in (dict, OrderedDict):
        return type(value)((key, function(item)) for key, item in value.items())
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def plain(value: Any, keep_objects: bool = False) -> Any:
    """Settings as plain containers, for the record. Other objects are named, or else kept as they are."""
    if type(value) in _BASIC or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        return {plain(key, keep_objects): plain(_item(value, key), keep_objects) for key in value}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        if keep_objects and isinstance(value, tuple) and type(value) is not tuple:
            return value
        items = [plain(_item(value, index), keep_objects) for index in range(len(value))]
        return tuple(items) if isinstance(value, tuple) else items
    if keep_objects:
        return value
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, PurePath | str):
        return str(value)
    if isinstance(value, Namespace):
        return plain(vars(value))
    return f"<{type(value).__name__}>"


def _item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except Exception:
        # A config raises its own errors for a value that is missing or cannot be resolved.
        return "???"
