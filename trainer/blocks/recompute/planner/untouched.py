"""Puts a model's Python state and the random generators back after a rehearsal."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.recompute.inputs import is_plain_object
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import View, is_dense
from trainer.chain import randomness

_DEPTH = 6
_SCALARS = frozenset({bool, int, float, str, type(None)})
# Longer collections are put back, but what they hold is not looked into.
_MOST_ITEMS = 256


class _State:
    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.containers: list[tuple[Any, Any]] = []
        self.tensors: list[tuple[Tensor, Tensor, bool]] = []
        self.generators: list[Any] = []

    def visit(self, value: Any, depth: int, whole: bool = False) -> None:
        if type(value) in _SCALARS or id(value) in self.seen:
            return
        self.seen.add(id(value))
        members: Any = ()
        if isinstance(value, nn.Module):
            self.visit(vars(value), _DEPTH, whole=True)
            for member in (*value.children(), *value.parameters(False), *value.buffers(False)):
                self.visit(member, _DEPTH)
        elif isinstance(value, Tensor):
            if is_dense(value) and value.is_leaf and not isinstance(value, torch_internals.FakeTensor):
                self.tensors.append((value, value.data, value.requires_grad))
        elif randomness.is_generator(value):
            self.generators.append(value)
        elif isinstance(value, dict | list | deque | set):
            self.containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            members = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            members = value
        elif type(value).__name__ == "ndarray":
            self.containers.append(
                (value, value.copy() if value.flags.writeable and value.size <= 1 << 20 else None)
            )
        elif hasattr(value, "__dict__") and is_plain_object(value):
            members = (vars(value),)
        if depth and (whole or len(members) <= _MOST_ITEMS):
            for member in list(members):
                self.visit(member, depth - 1)

    def restore(self) -> None:
        for container, content in self.containers:
            if content is not None:
                _refill(container, content)
        for tensor, data, requires_grad in self.tensors:
            if tensor.untyped_storage() is not data.untyped_storage() or View.of(tensor) != View.of(data):
                tensor.data = data
            if not tensor.is_leaf:
                tensor.detach_()
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)


def _refill(container: Any, content: Any) -> None:
    """Writes only where there is a difference, since some collections are read-only."""
    if not isinstance(content, dict | list):
        container[...] = content
    elif isinstance(content, dict):
        now, before = [*container, *container.values()], [*content, *content.values()]
        if len(now) != len(before) or not all(map(is_, now, before)):
            container.clear()
            container.update(content)
    elif len(container) != len(content) or not all(map(is_, container, content)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


@contextmanager
def untouched(module: nn.Module, *others: Any) -> Iterator[None]:
    """Restores attributes, collections and generators. The contents of tensors are the caller's concern."""
    state = _State()
    for root in (module, *others):
        state.visit(root, _DEPTH)
    devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with randomness.preserved([*state.generators, *devices]):
        try:
            yield
        finally:
            state.restore()
