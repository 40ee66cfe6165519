"""The conventions that tasks, models and data share: ignored targets, and how a model is called."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

IGNORED = -100
"""The target value that the loss and the metrics ignore, as in ``cross_entropy``'s ``ignore_index``."""


def check_purpose(model: nn.Module, task: str, also: str | None = None) -> None:
    """Raises ValueError if the model's ``made_for`` attribute names neither ``task`` nor the task ``also``.

    Some models would train under the wrong task without an error.
    """
    purpose = getattr(model, "made_for", task)
    if purpose not in (task, also):
        raise ValueError(
            f"task._target_: {type(model).__name__} is a model for task={purpose}, not task={task}. "
            "Set that task, or choose another model."
        )


def set_problem_type(model: nn.Module, kind: str) -> None:
    """Records in a transformers model's config what its outputs mean, which pipelines read from an export."""
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "problem_type"):
        config.problem_type = kind


def inputs_and_targets(batch: Any, needs_targets: bool = False) -> tuple[Any, Any]:
    """Splits a pair, or a mapping with ``labels``. Targets that are absent are None, or an error."""
    inputs, targets = batch, None
    if isinstance(batch, Mapping):
        inputs = {name: value for name, value in batch.items() if name != "labels"}
        targets = batch.get("labels")
    elif isinstance(batch, Sequence):
        inputs, targets = batch[0], batch[1] if len(batch) > 1 else None
    if needs_targets and targets is None:
        raise ValueError("task: a batch has no targets. Give (inputs, targets), or a mapping with labels.")
    return inputs, targets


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
