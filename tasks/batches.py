"""The conventions that tasks, models and data share: ignored targets, and how a model is called."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

IGNORED = -100
"""The target value that the loss and the metrics ignore, as in ``cross_entropy``'s ``ignore_index``."""


def check_purpose(model: nn.Module, task: str) -> None:
    """Raises ValueError if the model's ``made_for`` attribute names a task other than ``task``.

    Some models would train under the wrong task without an error.
    """
    purpose = getattr(model, "made_for", task)
    if purpose != task:
        raise ValueError(
            f"task._target_: {type(model).__name__} is a model for task={purpose}, not task={task}. "
            "Set that task, or choose another model."
        )


def call_options(model: nn.Module) -> dict[str, Any]:
    """Returns the keyword arguments to add to every call of ``model``.

    They turn off a transformers model's key-value cache, which activation checkpointing would fill twice.
    """
    parameters = inspect.signature(type(model).forward).parameters
    if "use_cache" in parameters and hasattr(model, "config"):
        return {"use_cache": False}
    return {}


def logits_of(model: nn.Module, inputs: Any, options: dict[str, Any]) -> Tensor:
    """Calls a model.

    Args:
        model: Returns logits, or a mapping, object or tuple that holds them.
        inputs: The model's first argument, or a mapping of keyword arguments.
        options: More keyword arguments, from ``call_options``.

    Returns:
        The logits.
    """
    output = model(**{**options, **inputs}) if isinstance(inputs, Mapping) else model(inputs, **options)
    if isinstance(output, Mapping):
        return output["logits"]
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple):
        return output[0]
    return output
