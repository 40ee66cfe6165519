"""A few of torch's functions take another path, and so round differently, while a dispatch mode is on.

They are run out of the mode's sight, and what they save for backward is simply kept.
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
_DIFFERS: dict[Any, Callable[..., bool]] = {
    **dict.fromkeys((torch.matmul, _linalg.matmul, Tensor.matmul, Tensor.__matmul__), _broadcasts_a_constant),
    **dict.fromkeys((_linalg.svdvals, _linalg.eigvalsh, _linalg.eigvals, _linalg.cond), _always),
    _linalg.matrix_norm: _takes_singular_values,
    nn.functional.cross_entropy: _smooths_with_weights,
}


class _PlainPaths(TorchFunctionMode):
    def __init__(self, hidden: Callable[[], AbstractContextManager[Any]]) -> None:
        super().__init__()
        self.hidden = hidden

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        differs = _DIFFERS.get(func)
        if differs is None or kwargs.get("out") is not None or not differs(*args, **kwargs):
            return func(*args, **kwargs)
        with self.hidden() if all(map(is_dense, tensors_in((args, kwargs)))) else nullcontext():
            return func(*args, **kwargs)


def plain_paths(
    root: nn.Module, hidden: Callable[[], AbstractContextManager[Any]]
) -> AbstractContextManager[Any]:
    """Runs those functions within ``hidden()``."""
    # A function mode would in turn keep an evaluating attention layer off its fused path.
    if any(isinstance(module, nn.MultiheadAttention) and not module.training for module in root.modules()):
        return nullcontext()
    return _PlainPaths(hidden)
