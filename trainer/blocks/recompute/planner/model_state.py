"""Restores a model's Python state and the random generators after a dry run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.blocks.recompute.contents import Contents
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import View, is_dense
from trainer.blocks.recompute.state_finder import StateFinder
from trainer.chain import randomness

_DEPTH = 6
_MAX_ITEMS = 256
_MAX_ARRAY_SIZE = 1 << 20


class _ModelStateFinder(StateFinder):
    """Also searches every module that it reaches, to the full depth."""

    def visit_module(self, module: nn.Module) -> None:
        self.visit(vars(module), _DEPTH, any_length=True)
        for member in (*module.children(), *module.parameters(False), *module.buffers(False)):
            self.visit(member, _DEPTH)


@contextmanager
def preserved_state(module: nn.Module, *others: Any) -> Iterator[None]:
    """On exit, restores the attributes, collections and generators of ``module`` and ``others``.

    Values that are written into tensors in place are not restored here: the executor undoes those.
    """
    found = _ModelStateFinder(_MAX_ITEMS)
    for root in (module, *others):
        found.visit(root, _DEPTH)
    contents = Contents(found.dicts, found.others)
    arrays = [(array, array.copy()) for array in found.arrays if _is_restorable_array(array)]
    tensors = [
        (tensor, tensor.data, tensor.requires_grad) for tensor in found.tensors if _is_real_leaf(tensor)
    ]
    devices = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with randomness.preserved([*found.generators, *devices]):
        try:
            yield
        finally:
            contents.put_back({})
            for array, content in arrays:
                array[...] = content
            for tensor, data, requires_grad in tensors:
                _restore_tensor(tensor, data, requires_grad)


def _is_restorable_array(array: np.ndarray) -> bool:
    return array.flags.writeable and array.size <= _MAX_ARRAY_SIZE


def _is_real_leaf(tensor: Tensor) -> bool:
    return is_dense(tensor) and tensor.is_leaf and not isinstance(tensor, torch_internals.FakeTensor)


def _restore_tensor(tensor: Tensor, data: Tensor, requires_grad: bool) -> None:
    """Restores the tensor's storage, layout and autograd flags."""
    if tensor.untyped_storage() is not data.untyped_storage() or View.of(tensor) != View.of(data):
        tensor.data = data
    if not tensor.is_leaf:
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
