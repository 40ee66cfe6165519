"""Undoes what ``training_step`` changes in a module besides gradients, or repeats it on another rank."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from operator import is_
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from trainer.chain import randomness
from trainer.engine.dry_run import without_logging

Changes = dict[str, tuple[bool, Any]]
"""For each attribute: whether it is a list that has only grown, and then the new items, or else its value."""

_DATA = (Tensor, bool, int, float, str, type(None), list, dict, tuple, set)


@cache
def _bookkeeping() -> frozenset[str]:
    return frozenset(vars(pl.LightningModule()))


class Attributes:
    """A snapshot of the numbers, tensors and containers that a module holds outside torch's tables."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.values = self._current()
        self.contents = {name: _contents(value) for name, value in self.values.items()}

    def _current(self) -> dict[str, Any]:
        attributes = vars(self.module).items()
        return {n: value for n, value in attributes if n not in _bookkeeping() and isinstance(value, _DATA)}

    def changes(self) -> Changes:
        """Returns what has changed since the snapshot."""
        changes: Changes = {}
        for name, value in self._current().items():
            before = self.contents.get(name)
            if isinstance(value, list) and isinstance(before, list) and _starts_with(value, before):
                if len(value) > len(before):
                    changes[name] = True, value[len(before) :]
            elif name not in self.values or value is not self.values[name] or _differs(value, before):
                changes[name] = False, value
        return changes

    def apply(self, changes: Changes) -> None:
        """Makes the module what it was at the snapshot, with ``changes``."""
        self.restore()
        for name, (has_grown, value) in changes.items():
            if has_grown:
                vars(self.module)[name].extend(value)
            else:
                vars(self.module)[name] = value

    def restore(self) -> None:
        """Undoes all changes since the snapshot."""
        for name in self.changes():
            if name not in self.values:
                del vars(self.module)[name]
                continue
            value = vars(self.module)[name] = self.values[name]
            _put_back(value, self.contents[name])


# A larger tensor is a table that the step reads, and not a running total.
_MAX_COPIED_VALUES = 1 << 20


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        is_total = type(value) is Tensor and value.numel() <= _MAX_COPIED_VALUES
        return (value._version, value.detach().clone()) if is_total and not value.is_inference() else None
    if isinstance(value, dict):
        return {key: (member, _contents(member)) for key, member in value.items()}
    return copy.copy(value) if isinstance(value, list | set) else None


def _starts_with(items: list[Any], start: list[Any]) -> bool:
    return len(items) >= len(start) and all(map(is_, items, start))


def _differs(value: Any, contents: Any) -> bool:
    if contents is None:
        return False
    if isinstance(value, Tensor):
        return value._version != contents[0]
    if isinstance(value, dict):
        return value.keys() != contents.keys() or any(
            value[key] is not member or _differs(member, inside) for key, (member, inside) in contents.items()
        )
    if isinstance(value, list):
        return len(value) != len(contents) or not _starts_with(value, contents)
    return value != contents


def _put_back(value: Any, contents: Any) -> None:
    if not _differs(value, contents):
        return
    if isinstance(value, Tensor):
        value.data = contents[1]
    elif isinstance(value, dict):
        value.clear()
        for key, (member, inside) in contents.items():
            value[key] = member
            _put_back(member, inside)
    elif isinstance(value, list):
        value[:] = contents
    else:
        value.clear()
        value.update(contents)


@contextmanager
def leaving_no_trace(module: pl.LightningModule, device: torch.device) -> Iterator[None]:
    """Inside, steps run eagerly and without gradients or logging. On exit, the module is as it was."""
    snapshots = [Attributes(part) for part in module.modules()]
    buffers = [
        (part, name, buffer, buffer.clone())
        for part in module.modules()
        for name, buffer in part.named_buffers(recurse=False)
    ]
    attributes = (value for part in module.modules() for value in vars(part).values())
    random_state = randomness.GlobalState(device)
    try:
        with (
            randomness.preserved(filter(randomness.is_generator, attributes)),
            without_logging(module),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        random_state.restore()
        for snapshot in snapshots:
            snapshot.restore()
        # A block that watches the step through a function mode must not take this for a use of the buffers.
        with torch._C.DisableTorchFunction():
            for part, name, buffer, value in buffers:
                if buffer.shape == value.shape:
                    buffer.data.copy_(value)
                setattr(part, name, buffer)
