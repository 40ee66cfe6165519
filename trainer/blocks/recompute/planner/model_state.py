"""Restores a model's Python state and the random generators after a dry run."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.blocks._common.arguments import is_plain_object
from trainer.blocks.recompute.contents import Contents
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import View, is_dense
from trainer.chain import randomness

_DEPTH = 6
_SCALARS = frozenset({bool, int, float, str, type(None)})
# A longer collection is restored too, but its items are not searched for further state.
_MAX_ITEMS = 256
_MAX_ARRAY_SIZE = 1 << 20


class _State:
    """Collects the containers, arrays, tensors and generators that can be reached from some objects."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.dicts: list[dict[Any, Any]] = []
        self.others: list[Any] = []
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self.tensors: list[tuple[Tensor, Tensor, bool]] = []
        self.generators: list[Any] = []

    def visit(self, value: Any, depth: int, any_length: bool = False) -> None:
        if type(value) in _SCALARS or id(value) in self.seen:
            return
        self.seen.add(id(value))
        members: Any = ()
        if isinstance(value, nn.Module):
            self.visit(vars(value), _DEPTH, any_length=True)
            for member in (*value.children(), *value.parameters(False), *value.buffers(False)):
                self.visit(member, _DEPTH)
        elif isinstance(value, Tensor):
            if is_dense(value) and value.is_leaf and not isinstance(value, torch_internals.FakeTensor):
                self.tensors.append((value, value.data, value.requires_grad))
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
            if value.flags.writeable and value.size <= _MAX_ARRAY_SIZE:
                self.arrays.append((value, value.copy()))
        elif hasattr(value, "__dict__") and is_plain_object(value):
            members = (vars(value),)
        if depth and (any_length or len(members) <= _MAX_ITEMS):
            for member in list(members):
                self.visit(member, depth - 1)

    def restore(self) -> None:
        """Restores the arrays, and each tensor's storage, layout and autograd flags."""
        for array, content in self.arrays:
            array[...] = content
        for tensor, data, requires_grad in self.tensors:
            if tensor.untyped_storage() is not data.untyped_storage() or View.of(tensor) != View.of(data):
                tensor.data = data
            if not tensor.is_leaf:
                tensor.detach_()
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad_(requires_grad)


@contextmanager
def preserved_state(module: nn.Module, *others: Any) -> Iterator[None]:
    """On exit, restores the attributes, collections and generators of ``module`` and ``others``.

    Values that are written into tensors in place are not restored here: the executor undoes those.
    """
    state = _State()
    for root in (module, *others):
        state.visit(root, _DEPTH)
    contents = Contents(state.dicts, state.others)
    devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with randomness.preserved([*state.generators, *devices]):
        try:
            yield
        finally:
            contents.put_back({})
            state.restore()
