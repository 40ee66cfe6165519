"""The ``checkpoint`` settings. Importing this does not import torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from trainer.chain.block import Integer, Real

DEFAULT_MONITOR = "val_loss"


def monitored(metrics: Mapping[str, Any], monitor: str | None) -> Any:
    """Returns the value of the metric ``monitor``, or None.

    With several validation loaders, Lightning adds each one's index to the name. The first loader counts.
    """
    return metrics.get(monitor or "", metrics.get(f"{monitor}/dataloader_idx_0"))


def _zero_is_never(value: Any) -> Any:
    return None if value == 0 else value


def _check_url(url: str | None) -> str | None:
    if url is not None and not re.fullmatch(r"(?!https?:)\w+://.*[^/].*", url):
        raise ValueError("it should name a place in object storage, such as s3://BUCKET/RUN")
    return url


class CheckpointPolicy(BaseModel):
    """When a run saves checkpoints, which of them it keeps, and what it accepts on resume."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    url: Annotated[str | None, AfterValidator(_check_url)] = None
    """Where the checkpoints go in place of the run's folder, as an fsspec URL such as ``s3://BUCKET/RUN``."""
    every_n_steps: Annotated[Integer | None, Field(ge=1), BeforeValidator(_zero_is_never)] = None
    """Steps between checkpoints. A run also saves on a new best, on a signal and at its end."""
    every_minutes: Annotated[Real | None, Field(gt=0), BeforeValidator(_zero_is_never)] = 10
    """Minutes between checkpoints."""
    keep: Integer | None = Field(default=3, ge=0)
    """How many step files stay beside last.ckpt and best.ckpt. None keeps all."""
    background: bool = True
    """Write from a copy in host memory while training goes on."""
    monitor: str | None = DEFAULT_MONITOR
    """The metric that best.ckpt, sweeps and the report go by. A task that does not log it has no best.
    Without validation data, it is judged at each epoch's end.
    """
    mode: Literal["min", "max"] = "min"
    """Whether the best value is the lowest or the highest."""
    max_nonfinite_steps: Integer | None = Field(default=25, ge=1)
    """The run fails after this many steps in a row with a loss that is not finite."""
    allow_changed_data: bool = False
    """Resume although the training data has changed."""
    trust: bool = False
    """Let a saved run run any code: Python objects in its checkpoint, and any ``_target_``. It is never taken
    from a saved config.
    """
