"""Turns state into what ``torch.load(weights_only=True)`` accepts."""

from argparse import Namespace
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from trainer.chain.trees import Keys, map_leaves

_ARRAY = "__ndarray__"
_DEQUE = "__deque__"
_BASIC = (str, bytes, bool, int, float, type(None), torch.Tensor, torch.dtype)


def encode(tree: Any) -> Any:
    """Returns ``tree`` with NumPy's arrays and numbers, and deques, as dicts that ``decode`` turns back."""
    return map_leaves(tree, _encode_leaf, is_leaf=_is_leaf)


def decode(tree: Any) -> Any:
    """Returns what was given to ``encode``."""
    return map_leaves(tree, _decode_leaf, is_leaf=_is_leaf)


def _is_leaf(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return _ARRAY in value or _DEQUE in value
    # Other kinds of dict are users' objects, which stay as they are.
    return isinstance(value, dict)


def _encode_leaf(_: Keys, value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {_ARRAY: data, "dtype": value.dtype.str, "shape": shape}
    if type(value) is deque:
        return {_DEQUE: encode(list(value)), "maxlen": value.maxlen}
    return value


def _decode_leaf(_: Keys, value: Any) -> Any:
    if isinstance(value, dict) and _ARRAY in value:
        flat = np.frombuffer(value[_ARRAY].numpy().tobytes(), value["dtype"])
        return flat[0] if value["shape"] is None else flat.reshape(value["shape"]).copy()
    if isinstance(value, dict) and _DEQUE in value:
        return deque(decode(value[_DEQUE]), value["maxlen"])
    return value


def plain(value: Any, keep_objects: bool = False) -> Any:
    """Returns settings, such as an OmegaConf config, as plain dicts, lists and values. It cannot be undone.

    Any other object becomes its class's name, or with ``keep_objects`` stays as it is.
    """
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
