"""Restores a checkpointed layer's state for its recomputation, and undoes what the recomputation changes."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.blocks.recompute.contents import MAX_ITEMS, Contents
from trainer.blocks.recompute.inputs import copy_with_strides
from trainer.blocks.recompute.state_finder import StateFinder
from trainer.chain import randomness
from trainer.chain.distributed.dtensor import local

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# The dicts in which a module keeps its tensors, its children and its forward hooks.
_module_dicts = itemgetter(
    "_parameters", "_buffers", "_modules", *(n for n in _MODULE_ATTRIBUTES if "_forward_" in n)
)
_DEPTH = 4
# The copy of a smaller buffer is always kept: finding out whether it changed would cost more.
_LARGE_BUFFER_NUMEL = 1 << 14


@dataclass
class LayerProfile:
    """What earlier calls have shown about a layer, so that later calls can copy less of its state."""

    name: str
    written_params: frozenset[int] | None = None
    """The positions of the parameters that its forward writes to, as a codebook's. None until it has run."""
    writes_through_data: bool = False
    """Whether its first call changed a large buffer through ``.data``, which no version counter shows."""
    buffers_change: bool | None = None
    """Whether a large buffer that it only reads changes before backward. None until it is recomputed."""


class Snapshot:
    """A layer's attributes, tensors, hooks and random state, taken just before its forward pass.

    torch's checkpoint restores torch's global generators, and nothing else. Without this, batch normalization
    would update its statistics twice, and a layer that counts its calls could take another path.

    Args:
        roots: The layer, and any modules among its arguments.
        profile: The layer's profile, which the snapshot reads and updates.
    """

    def __init__(self, roots: Iterable[nn.Module], profile: LayerProfile) -> None:
        self.profile = profile
        self.in_first_step = profile.buffers_change is None
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        """By id, each tensor that may change, with a copy of its value."""
        self.large_buffers: dict[int, int] = {}
        """By id, the version counter of each large buffer before the forward pass."""
        self.read_only: list[int] = []
        """The ids of the large buffers that the forward pass did not change."""
        self.sums: dict[int, Tensor] = {}
        """By id, each parameter's sum on the first call, which shows a later write through ``.data``."""
        found, self.params = _find_state(roots)
        self.contents = Contents(found.dicts, found.others)
        self.generators: list[Any] = [random, np.random, *found.generators]
        for tensor in found.tensors:
            if not tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                self.copies[id(tensor)] = tensor, copy_with_strides(tensor)
                if tensor.numel() >= _LARGE_BUFFER_NUMEL and tensor.layout == torch.strided:
                    self.large_buffers[id(tensor)] = _version(tensor)
        for position, param in enumerate(self.params):
            if profile.written_params is None or position in profile.written_params:
                self.copies[id(param)] = param, copy_with_strides(param.detach())
        self.trainable = {id(param): param.requires_grad for param in self.params}
        self.versions = {id(param): (param, _version(param)) for param in self.params}
        self.states = [randomness.get_state(generator) for generator in self.generators]

    def drop_unchanged(self) -> None:
        """Frees the copies of the parameters and large buffers that the forward pass only read."""
        large = {
            key: (tensor, copy)
            for key, (tensor, copy) in self.copies.items()
            if key in self.large_buffers and _version(tensor) == self.large_buffers[key]
        }
        if self.profile.written_params is None:
            self._learn_written_parameters()
            self.read_only = [key for key, pair in large.items() if _equal(*pair)]
            self.profile.writes_through_data = len(self.read_only) < len(large)
        elif not self.profile.writes_through_data:
            self.read_only = [key for key, pair in large.items() if self._confirm_equal(*pair)]
        for key in self.read_only:
            self.versions[key] = self.copies[key][0], self.large_buffers[key]
            if self.profile.buffers_change is False:
                del self.copies[key]

    def _learn_written_parameters(self) -> None:
        self.profile.written_params = frozenset(
            position
            for position, param in enumerate(self.params)
            if _version(param) != self.versions[id(param)][1] or not _equal(*self.copies[id(param)])
        )
        for position, param in enumerate(self.params):
            if position not in self.profile.written_params:
                self.sums[id(param)] = local(self.copies.pop(id(param))[1]).sum()

    def _confirm_equal(self, tensor: Tensor, copy: Tensor) -> bool:
        """Whether a buffer equals its copy. The host does not wait for the device.

        A CPU reports a difference at once, so the copy is kept. A GPU reports it later, and stops the run.
        """
        message = (
            f"recompute: {self.profile.name} changed a buffer through .data, which it did not do on its "
            "first call. Write to the buffer itself, or leave the module out of "
            "strategy.recompute.checkpoints."
        )
        try:
            torch._assert_async(((tensor == copy) | (tensor.isnan() & copy.isnan())).all(), message)
        except RuntimeError:
            return False
        return tensor.shape == copy.shape

    def _changed_without_a_copy(self) -> bool:
        """Whether a tensor of which there is no copy has changed since the forward pass."""
        return any(
            _version(tensor) != version or (key in self.sums and _sum_differs(tensor, self.sums[key]))
            for key, (tensor, version) in self.versions.items()
            if key not in self.copies
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Within it, the layer is as it was before its forward pass. Afterwards it has its present state.

        Raises:
            RuntimeError: If a tensor that was not copied has been changed in place.
        """
        if self.in_first_step:
            changed = any(not _equal(*self.copies[key]) for key in self.read_only if key in self.copies)
            self.profile.buffers_change = self.profile.buffers_change or changed
        if self._changed_without_a_copy():
            raise RuntimeError(
                f"recompute: a weight or buffer of {self.profile.name} was changed in place between forward "
                "and backward, so its old value is lost. Change it after backward, or leave the module out "
                "of strategy.recompute.checkpoints."
            )
        live = self.contents.current()
        # Fresh copies each time, since a retained graph is replayed more than once.
        substitutes = {key: copy_with_strides(copy) for key, (_, copy) in self.copies.items()}
        for param in self.params:
            # Which parameters train decides which tensors autograd saves.
            if id(param) in substitutes or param.requires_grad != self.trainable[id(param)]:
                value = substitutes.get(id(param), param.detach())
                substitutes[id(param)] = nn.Parameter(value, self.trainable[id(param)])
        # The first two are the global ones of Python and NumPy, which are always preserved.
        with randomness.preserved(self.generators[2:]):
            for generator, state in zip(self.generators, self.states, strict=True):
                randomness.set_state(generator, state)
            self.contents.put_back(substitutes)
            try:
                yield
            finally:
                live.put_back({})


def _find_state(roots: Iterable[nn.Module]) -> tuple[StateFinder, list[Tensor]]:
    """Returns what the modules hold besides their parameters, and the parameters.

    This runs for every call of a layer, so torch's own attributes are listed without being searched.
    """
    found = StateFinder(MAX_ITEMS)
    params: dict[int, Tensor] = {}
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        attributes = vars(module)
        found.dicts += [attributes, *_module_dicts(attributes)]
        params.update((id(param), param) for param in module._parameters.values() if param is not None)
        found.seen.update(map(id, module._parameters.values()))
        for buffer in module._buffers.values():
            found.visit(buffer, _DEPTH)
        for name, value in attributes.items():
            if name not in _MODULE_ATTRIBUTES and type(value) not in randomness.SCALARS:
                found.visit(value, _DEPTH)
    return found, list(params.values())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    # On DTensors this would all-reduce over every rank, and other stages of a pipeline would not join.
    return tensor.layout == torch.strided and torch.equal(local(tensor), local(copy))


def _sum_differs(param: Tensor, before: Tensor) -> bool:
    return bool(before.isfinite()) and not torch.equal(copy_with_strides(local(param).detach()).sum(), before)
