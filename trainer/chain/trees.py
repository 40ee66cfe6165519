"""Walking the nested dicts, lists and tuples of a state dict."""

import copy
from collections.abc import Callable
from typing import Any

Keys = tuple[Any, ...]


def map_leaves(tree: Any, function: Callable[[Keys, Any], Any], path: Keys = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with ``function(keys, value)`` in place of each value."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = map_leaves(value, function, (*path, key))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, function, (*path, place)) for place, value in enumerate(tree))
    return function(path, tree)
