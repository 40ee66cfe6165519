"""Finds the state that a forward pass could change, by walking attributes and containers."""

from collections import deque
from typing import Any

import numpy as np
from torch import Tensor, nn

from trainer.blocks._common.arguments import is_plain_object
from trainer.chain import randomness


class StateFinder:
    """Lists, once each, what can be reached from the values that it visits. It copies nothing.

    Args:
        max_items: A longer collection is listed too, but its items are not searched.
    """

    def __init__(self, max_items: int) -> None:
        self.max_items = max_items
        self.seen: set[int] = set()
        """The ids of the values that are not visited again."""
        self.dicts: list[Any] = []
        self.others: list[Any] = []
        """The lists, deques and sets."""
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.generators: list[Any] = []

    def visit(self, value: Any, depth: int, any_length: bool = False) -> None:
        """Searches ``value`` and ``depth`` levels below it. ``any_length`` lifts the limit on its items."""
        if type(value) in randomness.SCALARS or id(value) in self.seen:
            return
        self.seen.add(id(value))
        members: Any = ()
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, nn.Module):
            self.visit_module(value)
        elif randomness.is_generator(value):
            self.generators.append(value)
        elif isinstance(value, dict):
            self.dicts.append(value)
            members = value.values()
        elif isinstance(value, list | deque | set):
            self.others.append(value)
            members = value
        elif isinstance(value, tuple):
            members = value
        elif type(value) is np.ndarray:
            self.arrays.append(value)
        elif hasattr(value, "__dict__") and is_plain_object(value):
            members = (vars(value),)
        if depth and (any_length or len(members) <= self.max_items):
            for member in list(members):
                self.visit(member, depth - 1)

    def visit_module(self, module: nn.Module) -> None:
        """Does nothing: a module that a layer only refers to is no part of the layer's state."""
