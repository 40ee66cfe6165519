"""Lets a layer's second run see what its first run saw, and leave no trace."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.blocks.recompute.contents import MOST_ITEMS, Contents
from trainer.blocks.recompute.inputs import copy_with_strides, is_plain_object
from trainer.chain import randomness

_INTERNALS = frozenset(vars(nn.Module()))
_TABLES = itemgetter("_parameters", "_buffers", "_modules", *(n for n in _INTERNALS if "_forward_" in n))
_SCALARS = frozenset({bool, int, float, str, type(None)})
_DEPTH = 4
# The copy of a smaller buffer is always kept: finding out whether it changed would cost more.
_LARGE_BUFFER = 1 << 14


@dataclass
class Habits:
    """What is known of a layer across its calls."""

    name: str
    written: frozenset[int] | None = None
    """Which of its parameters the layer itself writes to, as a codebook does. None until it has run."""
    hidden_writes: bool = False
    """Whether its first call changed a large buffer through ``.data``, which no version counter shows."""
    disturbed: bool | None = None
    """Whether a large buffer that it only reads changes before backward. None until it has run again."""


class Snapshot:
    """A layer's attributes, tensors, hooks and random state, taken just before its forward pass.

    torch's checkpoint rewinds torch's global generators, and nothing else.
    """

    def __init__(self, roots: Iterable[nn.Module], habits: Habits) -> None:
        self.habits = habits
        self.in_first_step = habits.disturbed is None
        self.dicts: list[Any] = []
        self.others: list[Any] = []
        """The lists and sets that the layer holds."""
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.large_buffers: dict[int, int] = {}
        """The version counter of each before the forward pass."""
        self.only_read: list[int] = []
        self.sums: dict[int, Tensor] = {}
        """Taken on the layer's first call, to notice writes through ``.data``, which no version counts."""
        self.generators: list[Any] = [random, np.random]
        self.seen: set[int] = set()
        self.modules = list(dict.fromkeys(module for root in roots for module in root.modules()))
        params: dict[int, Tensor] = {}
        for module in self.modules:
            attributes = vars(module)
            self.dicts += attributes, *_TABLES(attributes)
            params.update((id(param), param) for param in module._parameters.values() if param is not None)
            self.seen.update(map(id, module._parameters.values()))
            for value in (
                *module._buffers.values(),
                *[v for k, v in attributes.items() if k not in _INTERNALS and type(v) not in _SCALARS],
            ):
                self._visit(value, _DEPTH)
        self.contents = Contents(self.dicts, self.others)
        self.params = list(params.values())
        for position, param in enumerate(self.params):
            if habits.written is None or position in habits.written:
                self.copies[id(param)] = param, copy_with_strides(param.detach())
        self.trainable = {id(param): param.requires_grad for param in self.params}
        self.versions = {id(param): (param, _version(param)) for param in self.params}
        self.states = [randomness.get_state(generator) for generator in self.generators]

    def _visit(self, value: Any, depth: int) -> None:
        if type(value) in _SCALARS or id(value) in self.seen:
            return
        self.seen.add(id(value))
        members: Any = ()
        if isinstance(value, Tensor):
            if not value.requires_grad and not isinstance(value, nn.Parameter):
                self.copies[id(value)] = value, copy_with_strides(value)
                if value.numel() >= _LARGE_BUFFER and value.layout == torch.strided:
                    self.large_buffers[id(value)] = _version(value)
        elif randomness.is_generator(value):
            self.generators.append(value)
        elif isinstance(value, tuple):
            members = value
        elif isinstance(value, dict | list | deque | set):
            (self.dicts if isinstance(value, dict) else self.others).append(value)
            members = value.values() if isinstance(value, dict) else value
        elif hasattr(value, "__dict__") and is_plain_object(value) and not isinstance(value, nn.Module):
            members = (vars(value),)
        if depth and len(members) <= MOST_ITEMS:
            for member in members:
                self._visit(member, depth - 1)

    def drop_unchanged(self) -> None:
        """Frees the copies of the parameters and large buffers that the forward pass only read."""
        large = {
            key: (tensor, copy)
            for key, (tensor, copy) in self.copies.items()
            if key in self.large_buffers and _version(tensor) == self.large_buffers[key]
        }
        if self.habits.written is None:
            self._learn_written_parameters()
            self.only_read = [key for key, pair in large.items() if _equal(*pair)]
            self.habits.hidden_writes = len(self.only_read) < len(large)
        elif not self.habits.hidden_writes:
            self.only_read = [key for key, pair in large.items() if self._confirm_equal(*pair)]
        for key in self.only_read:
            self.versions[key] = self.copies[key][0], self.large_buffers[key]
            if self.habits.disturbed is False:
                del self.copies[key]

    def _learn_written_parameters(self) -> None:
        self.habits.written = frozenset(
            position
            for position, param in enumerate(self.params)
            if _version(param) != self.versions[id(param)][1] or not _equal(*self.copies[id(param)])
        )
        for position, param in enumerate(self.params):
            if position not in self.habits.written:
                self.sums[id(param)] = self.copies.pop(id(param))[1].sum()

    def _confirm_equal(self, tensor: Tensor, copy: Tensor) -> bool:
        """Compares on the device, without waiting for it.

        A CPU reports a difference at once, so the copy is kept. A GPU reports it later, and stops the run.
        """
        message = (
            f"recompute: {self.habits.name} changed a buffer through .data, which it did not do on its first "
            "call. Write to the buffer itself, or leave the module out of strategy.recompute.checkpoints."
        )
        try:
            torch._assert_async(((tensor == copy) | (tensor.isnan() & copy.isnan())).all(), message)
        except RuntimeError:
            return False
        return tensor.shape == copy.shape

    def _lost_a_value(self) -> bool:
        return any(
            _version(tensor) != version or (key in self.sums and _sum_differs(tensor, self.sums[key]))
            for key, (tensor, version) in self.versions.items()
            if key not in self.copies
        )

    @contextmanager
    def rewound(self) -> Iterator[None]:
        if self.in_first_step:
            changed = any(not _equal(*self.copies[key]) for key in self.only_read if key in self.copies)
            self.habits.disturbed = self.habits.disturbed or changed
        if self._lost_a_value():
            raise RuntimeError(
                f"recompute: a weight or buffer of {self.habits.name} was changed in place between forward "
                "and backward, so its old value is lost. Change it after backward, or leave the module out "
                "of strategy.recompute.checkpoints."
            )
        live = self.contents.again()
        # Fresh copies each time, since a retained graph is replayed more than once.
        scratch = {key: copy_with_strides(copy) for key, (_, copy) in self.copies.items()}
        for param in self.params:
            # Which parameters train decides which tensors autograd saves.
            if id(param) in scratch or param.requires_grad != self.trainable[id(param)]:
                value = scratch.get(id(param), param.detach())
                scratch[id(param)] = nn.Parameter(value, self.trainable[id(param)])
        with randomness.preserved(self.generators[2:]):
            for generator, state in zip(self.generators, self.states, strict=True):
                randomness.set_state(generator, state)
            self.contents.put_back(scratch)
            try:
                yield
            finally:
                live.put_back({})


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _equal(tensor: Tensor, copy: Tensor) -> bool:
    return tensor.layout == torch.strided and torch.equal(tensor, copy)


def _sum_differs(param: Tensor, before: Tensor) -> bool:
    return bool(before.isfinite()) and not torch.equal(copy_with_strides(param.detach()).sum(), before)
