"""Walking the nested dicts, lists and tuples of a state dict. Importing this does not import torch."""

import copy
from collections.abc import Callable
from typing import Any

Keys = tuple[Any, ...]
"""The dict keys and list indices that lead from the root of a tree to one of its values."""


def map_leaves(
    tree: Any,
    function: Callable[[Keys, Any], Any],
    path: Keys = (),
    *,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """Returns a copy of ``tree`` with ``function(keys, leaf)`` in place of each leaf.

    Args:
        tree: Nested dicts, lists and tuples. A dict keeps its class and attributes, such as a state dict's
            ``_metadata``. Anything else is a leaf, including subclasses of list and tuple.
        function: Receives each leaf's keys and the leaf, in order.
        path: The keys of ``tree`` itself, which start every leaf's keys.
        is_leaf: Returns True for containers that ``function`` should receive as they are.
    """
    if is_leaf is not None and is_leaf(tree):
        return function(path, tree)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = map_leaves(value, function, (*path, key), is_leaf=is_leaf)
        return result
    if type(tree) in (list, tuple):
        return type(tree)(
            map_leaves(value, function, (*path, index), is_leaf=is_leaf) for index, value in enumerate(tree)
        )
    return function(path, tree)


def merge_into(tree: dict[Any, Any], other: dict[Any, Any]) -> None:
    """Adds to ``tree`` what only ``other`` has: keys of nested dicts, and entries of lists of names."""
    for key, value in other.items():
        own = tree.setdefault(key, value)
        if isinstance(own, dict) and isinstance(value, dict):
            merge_into(own, value)
        elif type(own) is type(value) is list and all(isinstance(name, str) for name in (*own, *value)):
            known = set(own)
            tree[key] = own + [name for name in value if name not in known]


def flatten(tree: Any, *, is_leaf: Callable[[Any], bool] | None = None) -> dict[Keys, Any]:
    """Returns the leaves that ``map_leaves`` would visit, by their keys and in the same order."""
    leaves: dict[Keys, Any] = {}
    map_leaves(tree, leaves.setdefault, is_leaf=is_leaf)
    return leaves
