"""Handles the few torch functions that take another code path, and round differently, under a dispatch mode.

They run hidden from the planner's mode, and what they save for backward is always kept.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.blocks.recompute.planner.operations import is_dense, tensors_in


def _broadcasts_a_constant(*args: Any, **kwargs: Any) -> bool:
    pair = list(tensors_in((args, kwargs)))
    if [tensor.ndim for tensor in pair] != [3, 3] or len(pair[0]) == len(pair[1]):
        return False
    return not min(pair, key=len).requires_grad


def _smooths_with_weights(*_: Any, weight: Any = None, label_smoothing: float = 0, **__: Any) -> bool:
    return weight is not None and label_smoothing > 0


def _takes_singular_values(_: Any = None, order: Any = None, *__: Any, **kwargs: Any) -> bool:
    return kwargs.get("ord", kwargs.get("p", order)) in (2, -2, "nuc")


def _always(*_: Any, **__: Any) -> bool:
    return True


_linalg = torch.linalg
# For each function, a test of its arguments that says whether this call is affected.
_IS_SENSITIVE: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys((torch.matmul, _linalg.matmul, Tensor.matmul, Tensor.__matmul__), _broadcasts_a_constant),
    **dict.fromkeys((_linalg.svdvals, _linalg.eigvalsh, _linalg.eigvals, _linalg.cond), _always),
    _linalg.matrix_norm: _takes_singular_values,
    nn.functional.cross_entropy: _smooths_with_weights,
}


class _HidingMode(TorchFunctionMode):
    """Runs the affected calls within ``hidden()``, and all others unchanged."""

    def __init__(self, hidden: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.hidden = hidden

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_sensitive = _IS_SENSITIVE.get(func)
        if is_sensitive is None or kwargs.get("out") is not None or not is_sensitive(*args, **kwargs):
            return func(*args, **kwargs)
        with self.hidden() if all(map(is_dense, tensors_in((args, kwargs)))) else nullcontext():
            return func(*args, **kwargs)


def hiding_mode_sensitive(
    root: nn.Module, hidden: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[Any]:
    """Returns a context for a pass of ``root``, in which the affected calls run within ``hidden()``."""
    # A function mode would in turn keep an evaluating attention layer off its fused path.
    if any(isinstance(module, nn.MultiheadAttention) and not module.training for module in root.modules()):
        return nullcontext()
    return _HidingMode(hidden)
