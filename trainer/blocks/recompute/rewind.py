"""Lets a layer's second run see what its first run saw, and leave no trace."""

import dis
import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.chain import randomness

_VALUES = (Tensor, bool, int, float, str, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
# Smaller buffers are kept without asking, because on a GPU the comparison waits for the device.
_LARGE_BUFFER = 1 << 14


class Snapshot:
    """A layer's buffers, plain attributes and random state, taken just before its forward pass.

    torch's checkpoint rewinds torch's global generators, and nothing else.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.slots: list[tuple[dict[str, Any], str, Any]] = []
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}
        self.generators: list[Any] = [random, np.random]
        for module in layer.modules():
            attributes = vars(module)
            for name, value in attributes.items():
                if name in _MODULE_INTERNALS or (type(value) is int and name in _tallies(type(module))):
                    continue
                if isinstance(value, _VALUES):
                    self.slots.append((attributes, name, value))
                elif randomness.is_generator(value):
                    self.generators.append(value)
            for name, buffer in module._buffers.items():
                self.slots.append((module._buffers, name, buffer))
                if buffer is not None and id(buffer) not in self.copies:
                    self.copies[id(buffer)] = buffer, buffer.clone()
        self.states = [randomness.get_state(generator) for generator in self.generators]

    def drop_unchanged(self) -> None:
        """Frees the copies of large buffers that the forward pass only read, such as masks."""
        for key, (buffer, copy) in list(self.copies.items()):
            if buffer.numel() >= _LARGE_BUFFER and not buffer.is_sparse and torch.equal(buffer, copy):
                del self.copies[key]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        live = [(owner, name, owner[name]) for owner, name, _ in self.slots if name in owner]
        # Fresh copies each time, since a retained graph is replayed more than once.
        scratch = {key: copy.clone() for key, (_, copy) in self.copies.items()}
        with randomness.preserved(self.generators[2:]):
            for generator, state in zip(self.generators, self.states, strict=True):
                randomness.set_state(generator, state)
            for owner, name, value in self.slots:
                owner[name] = scratch.get(id(value), value)
            try:
                yield
            finally:
                for owner, name, value in live:
                    owner[name] = value


@cache
def _tallies(cls: type) -> frozenset[str]:
    """Attributes that the class only ever raises by a constant. They steer nothing, and count real calls."""
    raised: set[str] = set()
    read: set[str] = set()
    members = [
        member for base in cls.__mro__ if base not in nn.Module.__mro__ for member in vars(base).values()
    ]
    functions = [inspect.unwrap(getattr(member, "fget", member)) for member in members]
    pending = [function.__code__ for function in functions if inspect.isfunction(function)]
    while pending:
        code = pending.pop()
        pending += filter(inspect.iscode, code.co_consts)
        ops = list(dis.get_instructions(code))
        for op, operand, operator in zip(ops, ops[1:], [*ops[2:], ops[-1]], strict=False):
            if op.opname == "LOAD_ATTR":
                adds = operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and operator.argrepr == "+="
                (raised if adds else read).add(op.argval)
    return frozenset(raised - read)
