"""Activation recomputation (Chen et al. 2016, arXiv:1604.06174)."""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from trainer.blocks._common.sizes import parse_bytes
from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Order, Patterns, Trait

# A bare number below this is more likely a percentage, or has lost its unit.
_FEWEST_BYTES = 1024


def _budget(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and (0 < value <= 1 or _FEWEST_BYTES <= value < math.inf):
        return value
    if value is None or (isinstance(value, str) and parse_bytes(value)):
        return value
    raise ValueError("it should be a size such as 2GiB, or a fraction of the plain peak such as 0.4")


class Recompute(Block):
    """Keeps less for backward, and computes it again: in whole modules, or as a memory budget requires."""

    claims = (Phase.MODULE,)
    order = Order.WRAP

    checkpoints: Patterns = ()
    """The modules to run again. Empty finds the model's repeated layers, or leaves ``budget`` a free hand."""
    budget: Annotated[str | int | float | None, PlainValidator(_budget)] = None
    """The most that a forward and backward pass may allocate: ``2GiB``, or ``0.4`` of the plain peak."""
    offload: Literal["host", "disk"] | None = None
    """Where kept activations may wait for backward: in pinned memory (CUDA), or in a scratch file."""
    scratch: str | None = None
    """The folder for scratch files. By default the system's temporary folder."""

    @model_validator(mode="after")
    def _scratch_is_used(self) -> Self:
        if self.scratch is not None and not self.is_planned:
            raise ValueError("scratch has no effect without budget or offload. Set one, or remove it")
        return self

    @property
    def is_planned(self) -> bool:
        """Whether the planner acts on single operations, in place of checkpoints around modules."""
        return self.budget is not None or self.offload is not None

    def limit(self, plain_peak: int) -> int | None:
        """The budget in bytes."""
        if isinstance(self.budget, str):
            return parse_bytes(self.budget)
        if self.budget is None:
            return None
        return int(self.budget * plain_peak if self.budget <= 1 else self.budget)

    def requirements(self) -> Needs:
        # Under manual optimization, a rehearsal of training_step would also update the weights.
        return Needs(automatic=self.is_planned)

    def traits(self) -> Collection[str]:
        return {Trait.DISPATCH_MODE} if self.is_planned else ()

    def start(self, site: Site) -> Runtime:
        if self.is_planned:
            from trainer.blocks.recompute.planner.budgeted import Budgeted

            return Budgeted(self, site)
        from trainer.blocks.recompute.runtime import Recomputing

        return Recomputing(self, site)
