"""Finding the tensors in what layers take and return, and rebuilding such a value around other tensors."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.blocks.pipeline.pickling import pack, unpack
from trainer.chain.trees import Keys


def tensors_in(value: Any, path: Keys = ()) -> dict[Keys, Tensor]:
    """Returns the tensors in nested mappings, lists, tuples and dataclasses, by their paths."""
    if isinstance(value, Tensor):
        return {path: value}
    members: Any = ()
    if isinstance(value, Mapping):
        members = value.items()
    elif isinstance(value, list | tuple):
        members = enumerate(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    found: dict[Keys, Tensor] = {}
    for key, member in members:
        found.update(tensors_in(member, (*path, key)))
    return found


class Slot(NamedTuple):
    """A tensor in a layer's output."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    like: Keys | None
    """The path of an argument with the same shape, if there is one."""
    passed_on: bool
    """Whether it is that very argument, unchanged, as a mask that a layer hands to the next one is."""

    @property
    def is_scalar(self) -> bool:
        """Whether it is a single number that the layer computes, such as an auxiliary loss."""
        return not self.shape and not self.passed_on


class Call:
    """The tensors that a layer is about to be called with."""

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.tensors = tensors_in((args, kwargs))
        self._versions = {path: version_of(tensor) for path, tensor in self.tensors.items()}

    def describe(self, output: Any) -> tuple["Template", list[Tensor]]:
        """Takes the layer's ``output`` apart. Returns its structure, and a tensor for each slot."""
        tensors: list[Tensor] = []

        def number_of(value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return len(tensors) - 1

        pickled = pack(output, number_of)
        # The first tensor is the layer's result even in a call that stochastic depth has made the identity.
        slots = [self._slot(tensor, may_pass_on=number > 0) for number, tensor in enumerate(tensors)]
        return Template(pickled, slots), tensors

    def _slot(self, tensor: Tensor, may_pass_on: bool) -> Slot:
        for path, argument in self.tensors.items():
            unchanged = self._versions[path] is not None and self._versions[path] == version_of(argument)
            if may_pass_on and argument is tensor and unchanged:
                return Slot(tuple(tensor.shape), tensor.dtype, path, passed_on=True)
        like = next((path for path, argument in self.tensors.items() if argument.shape == tensor.shape), None)
        return Slot(tuple(tensor.shape), tensor.dtype, like, passed_on=False)


def version_of(tensor: Tensor) -> int | None:
    """Returns a number that changes with each write in place, unless the tensor is from inference mode."""
    return None if tensor.is_inference() else tensor._version


class Template(NamedTuple):
    """A layer's output without its tensors."""

    pickled: bytes
    slots: list[Slot]

    def fill(self, tensor_for: Callable[[int], Tensor | None]) -> Any:
        """Returns the output, with ``tensor_for(number)`` in each slot."""
        return unpack(self.pickled, tensor_for)


def is_close(got: Tensor, wanted: Tensor, in_16_bits: bool) -> bool:
    """Whether two results of a model differ only by rounding."""
    if got.shape != wanted.shape or not wanted.numel():
        return got.shape == wanted.shape
    # A GPU may multiply in TF32.
    tolerance = 3e-2 if in_16_bits else 1e-4 if wanted.is_cpu else 2e-3
    scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(got.double(), wanted.double(), rtol=0, atol=tolerance * scale, equal_nan=True)
