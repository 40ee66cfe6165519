"""Recognizes the operations in which a step divides a summed loss by a count."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch import Tensor
from torch.nn import functional

Place = tuple[CodeType, int]
"""A function, and the position of an instruction in it."""
Mean = Place | None
"""Where a step divides by a count, such as of tokens. None is a mean over all the values of every row."""

_LOSSES = (functional.cross_entropy, functional.nll_loss)
_LOSS_ARGUMENTS = ("input", "target", "weight", "size_average", "ignore_index", "reduce", "reduction")
_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_ELEMENTWISE_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")


def counted_by(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Returns the class indices of a mean cross-entropy, the divisor of a single number, or else None."""
    if func in _LOSSES:
        given = _named(args, kwargs)
        is_mean = given.get("reduction", "mean") == "mean" and not given["target"].is_floating_point()
        return given["target"] if is_mean else None
    if getattr(func, "__name__", "") in _DIVISIONS and len(args) == 2:
        return args[1] if all(not isinstance(each, Tensor) or each.numel() == 1 for each in args) else None
    return None


def averages_values(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether this call is ``mean``, or a loss function that ends with it."""
    name = getattr(func, "__name__", "")
    is_loss = name.endswith(_ELEMENTWISE_LOSSES) and kwargs.get("reduction") in ("mean", "batchmean")
    return bool(args) and (name == "mean" or is_loss)


def count_of(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> float | None:
    """Returns what this call divides by, or None if it is no mean. With class weights, it is their sum."""
    counted = counted_by(func, args, kwargs)
    if counted is None:
        return float(args[0].numel()) if averages_values(func, args, kwargs) else None
    if func not in _LOSSES:
        # A count of zero is often raised, to avoid dividing by it.
        return 0.0 if float(counted) <= 1 and float(args[0]) == 0 else float(counted)
    given = _named(args, kwargs)
    counted = counted[counted != given.get("ignore_index", -100)]
    if given.get("weight") is None:
        return float(len(counted))
    return math.fsum(given["weight"][counted].tolist())


def caller() -> Place:
    """Returns where the task's code has called the torch function that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "trainer.blocks.")):
        frame = frame.f_back
    assert frame is not None
    return frame.f_code, frame.f_lasti


def _named(args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | dict(kwargs)
