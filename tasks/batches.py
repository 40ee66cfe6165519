"""What the tasks agree on with data and models."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

IGNORED = -100
"""A target that does not count."""


def check_purpose(model: nn.Module, task: str) -> None:
    """The built-in models say which task they serve. Under the other, some would train without an error."""
    purpose = getattr(model, "made_for", task)
    if purpose != task:
        raise ValueError(
            f"task._target_: {type(model).__name__} is a model for task={purpose}, not task={task}. "
            "Set that task, or choose another model."
        )


def call_options(model: nn.Module) -> dict[str, Any]:
    """A transformers model keeps a cache unless told not to, and recomputed layers would fill it twice."""
    parameters = inspect.signature(type(model).forward).parameters
    return {"use_cache": False} if "use_cache" in parameters and hasattr(model, "config") else {}


def logits_of(model: nn.Module, inputs: Any, options: dict[str, Any]) -> Tensor:
    """A mapping is passed as keywords. The model returns logits, or something that holds them."""
    output = model(**{**options, **inputs}) if isinstance(inputs, Mapping) else model(inputs, **options)
    if isinstance(output, Mapping):
        return output["logits"]
    return output.logits if hasattr(output, "logits") else output[0] if isinstance(output, tuple) else output
