"""Calls a layer on the stage that holds it, and gives all stages its output and its side effects."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.blocks.pipeline.pickling import pack, unpack
from trainer.blocks.pipeline.values import Call, version_of
from trainer.chain.distributed.group import Ranks

_DATA = (type(None), bool, int, float, str, bytes, list, tuple, dict, set, deque)
# In inference mode nothing shows a write in place. Tensors this small, such as lengths, are sent anyway.
_ALWAYS_SENT_VALUES = 64


def call_on_owner(
    ranks: Ranks, owner: int, device: torch.device, layer: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Any, list[Tensor]]:
    """Returns the output of ``layer``, and the tensors in it that are new. All stages call this."""
    call, objects = Call(args, kwargs), _MutableArguments(args, kwargs)
    if ranks.rank == owner:
        output = layer(*args, **kwargs)
        template, tensors = call.describe(output)
        change, written = objects.change()
        written = [tensor.to(device) for tensor in written]
        ranks.all_gather_object((template, change))
    else:
        gathered: list[Any] = ranks.all_gather_object(None)
        template, change = gathered[owner]
        tensors = [
            call.tensors[slot.like or ()]
            if slot.passed_on
            else torch.empty(slot.shape, dtype=slot.dtype, device=device)
            for slot in template.slots
        ]
        output = template.fill(tensors.__getitem__)
        written = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, _ in change.tensors]
    computed = [tensor for tensor, slot in zip(tensors, template.slots, strict=True) if not slot.passed_on]
    ranks.broadcast_from_(owner, [tensor for tensor in (*computed, *written) if tensor.numel()])
    if ranks.rank != owner:
        objects.apply(change, written)
    return output, computed


class _Change(NamedTuple):
    """What a layer has done to the objects among its arguments."""

    pickled: bytes | None
    """Their contents, unless those are as before."""
    overwritten: list[int]
    """The numbers of the tensors that were changed in place."""
    tensors: list[tuple[torch.Size, torch.dtype, bool]]
    """The shape and type of those and then of the new ones, and whether each is on the host."""


class _MutableArguments:
    """The lists, dicts and objects that a layer is called with, such as a key-value cache.

    A model reads them outside the layer too, as when it takes positions from the length of the cache. Their
    contents are pickled, with a number in place of each tensor or function that all stages have already.
    """

    def __init__(self, args: Any, kwargs: Any) -> None:
        self.objects = [value for value in (*args, *kwargs.values()) if _is_mutable(value)]
        self.known: list[Any] = []
        self.numbers: dict[int, int] = {}
        self.before = self._pickled(self._remember)
        self.versions = {n: version_of(t) for n, t in enumerate(self.known) if isinstance(t, Tensor)}

    def _pickled(self, number_of: Callable[[Any], int | None]) -> bytes:
        contents = [value if isinstance(value, list | dict) else vars(value) for value in self.objects]
        return pack(contents, number_of)

    def _remember(self, value: Any) -> int | None:
        if isinstance(value, _DATA) or _is_mutable(value):
            return None
        self.known.append(value)
        return self.numbers.setdefault(id(value), len(self.known) - 1)

    def change(self) -> tuple[_Change, list[Tensor]]:
        """Returns what the layer has done since the construction, and the tensors that it has written."""
        new: list[Tensor] = []

        def number_of(value: Any) -> int | None:
            if isinstance(value, Tensor) and id(value) not in self.numbers:
                self.numbers[id(value)] = len(self.known) + len(new)
                new.append(value)
            return self.numbers.get(id(value))

        after = self._pickled(number_of)
        overwritten = [n for n, version in self.versions.items() if _may_differ(self.known[n], version)]
        written = [*(self.known[number] for number in overwritten), *new]
        described = [(tensor.shape, tensor.dtype, tensor.is_cpu) for tensor in written]
        return _Change(None if after == self.before else after, overwritten, described), written

    def apply(self, change: _Change, written: list[Tensor]) -> None:
        """Repeats on this stage what ``change`` returned on the layer's."""
        written = [t.cpu() if is_cpu else t for t, (*_, is_cpu) in zip(written, change.tensors, strict=True)]
        for number, tensor in zip(change.overwritten, written, strict=False):
            self.known[number].data.copy_(tensor)
        if change.pickled is None:
            return
        values = [*self.known, *written[len(change.overwritten) :]]
        for target, contents in zip(self.objects, unpack(change.pickled, values.__getitem__), strict=True):
            if isinstance(target, list):
                target[:] = contents
            else:
                table = target if isinstance(target, dict) else vars(target)
                table.clear()
                table.update(contents)


def _is_mutable(value: Any) -> bool:
    is_object = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, Tensor)
    return is_object or isinstance(value, list | dict)


def _may_differ(tensor: Tensor, version: int | None) -> bool:
    if version is None:
        return tensor.numel() <= _ALWAYS_SENT_VALUES and tensor.is_contiguous()
    return version_of(tensor) != version
