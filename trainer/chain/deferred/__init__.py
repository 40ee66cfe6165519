"""Weights without memory, so that a model can be built and split before any rank holds its part.

A ``Deferred`` tensor behaves as an ordinary one, and holds only how to get its values: a range of a file, or
the operations and random numbers that initialise it. Every function here takes ordinary tensors too.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from trainer.chain.deferred.recipes import Recipe, Stored, View, evaluate
from trainer.chain.deferred.tensor import Deferred, NotDeferrable
from trainer.chain.distributed import dtensor

__all__ = [
    "Deferred",
    "NotDeferrable",
    "applies_to",
    "building",
    "defer_all",
    "is_deferred",
    "load",
    "loaded_copy",
    "mark",
    "read",
    "stored",
]

Module = TypeVar("Module", bound=nn.Module)

_MARK = "_chain_built_without_memory"


def is_deferred(tensor: Any) -> bool:
    """Whether ``tensor``, or this rank's shard of a DTensor, has no memory yet."""
    return isinstance(dtensor.local(tensor), Deferred)


def read(tensor: Tensor) -> Tensor:
    """Returns a deferred tensor's values in new memory, and leaves it deferred. Others are returned as is."""
    return evaluate(tensor.snapshot()) if isinstance(tensor, Deferred) else tensor


def load(tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
    """Gives the deferred ones among ``tensors`` their memory and values, in place and one at a time.

    Args:
        tensors: Parameters or buffers. They stay the same objects. Of a DTensor, only the shard is read.
        device: Where they go. By default each stays on its own.
    """
    for tensor in filter(is_deferred, tensors):
        values = read(dtensor.local(tensor)).to(device or tensor.device)
        if isinstance(tensor, Deferred):
            tensor.materialize(values)
        else:
            dtensor.replace_local(tensor, values)


def loaded_copy(module: Module) -> Module:
    """Returns a deep copy of ``module``, such as one layer, in which every weight has its values."""
    duplicate = copy.deepcopy(module)
    load([*duplicate.parameters(), *duplicate.buffers()])
    return duplicate


def defer_all(module: nn.Module) -> None:
    """Replaces the module's ordinary tensors by deferred ones, so that whatever combines them is recorded."""
    replaced: dict[Tensor, Tensor] = {}
    for owner in module.modules():
        slots = [*owner.named_parameters("", False, False), *owner.named_buffers("", False, False)]
        for name, tensor in slots:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                continue
            if tensor not in replaced:
                new: Tensor = stored(tensor.shape, tensor.dtype, partial(_copy_range, tensor.detach()))
                is_parameter = isinstance(tensor, nn.Parameter)
                replaced[tensor] = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
            setattr(owner, name, replaced[tensor])


def _copy_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor.reshape(-1)[start:stop].clone()


def stored(shape: Sequence[int], dtype: torch.dtype, read_range: Callable[[int, int], Tensor]) -> Deferred:
    """Returns a contiguous CPU tensor whose values stay in a file.

    Args:
        shape: Its shape.
        dtype: Its type.
        read_range: Given a start and a stop, returns those elements of the flattened tensor, in new memory.
    """
    meta = torch.empty(tuple(shape), device="meta")
    recipe = Stored(meta.numel(), dtype, torch.device("cpu"), read_range)
    return Deferred(View(recipe, tuple(shape), meta.stride()))


@contextmanager
def building() -> Iterator[None]:
    """Inside, new layers get deferred weights.

    Their values, and the state that the random generator is left in, are those of an ordinary build.
    """
    with _DeferAllocations(), register_module_parameter_registration_hook(_defer_zeros):
        yield


def _blank_like(tensor: Tensor) -> Deferred:
    """Returns a deferred tensor of zeros."""
    recipe = Recipe(tensor.numel(), tensor.dtype, tensor.device)
    return Deferred(View(recipe, tuple(tensor.shape), tensor.stride()))


def _is_deferrable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout == torch.strided and tensor.is_floating_point()


def _defer_zeros(_module: nn.Module, _name: str, param: nn.Parameter) -> None:
    """Some models make their matrices with ``torch.zeros``, and initialise them once all layers exist."""
    is_matrix = type(param) is nn.Parameter and _is_deferrable(param) and param.ndim > 1
    if is_matrix and param.is_contiguous() and not param.any():
        blank = nn.Parameter(_blank_like(param), param.requires_grad)
        vars(blank).update(vars(param))
        torch.utils.swap_tensors(param, blank)


class _DeferAllocations(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            # An ordinary tensor cannot take the memory of one that has none.
            args = (args[0], read(args[1]))
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like) and type(result) is Tensor and _is_deferrable(result):
            # Nothing has touched the memory of the result, so it never became resident.
            return _blank_like(result).requires_grad_(result.requires_grad)
        return result


def mark(module: nn.Module) -> None:
    """Declares that no process may hold all of ``module``, the LightningModule, also after a run.

    Such a module is called deferred. Its blocks keep running from one Trainer call to the next, until
    ``ChainStrategy.close``.
    """
    setattr(module, _MARK, True)


def applies_to(module: nn.Module) -> bool:
    """Whether ``module`` is marked. A block then does not gather its weights when it closes."""
    return getattr(module, _MARK, False)
