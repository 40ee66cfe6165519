"""Activation checkpointing (Chen et al. 2016, arXiv:1604.06174), of whole layers or within a memory budget.

Without ``budget`` or ``offload``, ``runtime`` wraps layers in torch's checkpoint, helped by ``inputs`` and
``layer_state``. With either, the ``planner`` package chooses single operations to recompute. ``estimating``
predicts the memory of both.
"""

import math
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import PlainValidator, model_validator

from trainer.blocks._common.sizes import parse_bytes
from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Order, Patterns, Trait
from trainer.chain.costs import Costs, Estimate, TrainingPass

# A bare number below this is more likely a percentage, or has lost its unit.
_MIN_BUDGET_BYTES = 1024


def _check_budget(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and (0 < value <= 1 or _MIN_BUDGET_BYTES <= value < math.inf):
        return value
    if value is None or (isinstance(value, str) and parse_bytes(value)):
        return value
    raise ValueError("it should be a size such as 2GiB, or a fraction of the plain peak such as 0.4")


class Recompute(Block):
    """Saves memory by activation checkpointing, of whole layers or within a memory budget.

    Activations are freed in the forward pass and recomputed in backward. The gradients do not change.
    """

    claims = (Phase.MODULE,)
    order = Order.WRAP

    checkpoints: Patterns = ()
    """The modules to checkpoint. Empty means the model's repeated layers, or with ``budget`` any module."""
    budget: Annotated[str | int | float | None, PlainValidator(_check_budget)] = None
    """The most that a forward and backward pass may allocate: ``2GiB``, or ``0.4`` of the plain peak."""
    offload: Literal["host", "disk"] | None = None
    """Moves saved activations off the device until backward: to pinned host memory (CUDA), or to disk."""
    scratch: str | None = None
    """The folder for activations that are written to disk. By default the system's temporary folder."""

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
        """Returns the budget in bytes, or None. A fraction refers to ``plain_peak``, the peak without it."""
        if isinstance(self.budget, str):
            return parse_bytes(self.budget)
        if self.budget is None:
            return None
        return int(self.budget * plain_peak if self.budget <= 1 else self.budget)

    def requirements(self) -> Needs:
        # Under manual optimization, a dry run of training_step would also update the weights.
        return Needs(automatic=self.is_planned)

    def traits(self) -> Collection[str]:
        return {Trait.DISPATCH_MODE} if self.is_planned else ()

    def forecast(self, costs: Costs) -> str | None:
        if costs.on_recompute and costs.module is not None and not self.is_planned:
            from trainer.blocks.recompute.runtime import chosen_modules

            for add_costs in costs.on_recompute:
                add_costs(chosen_modules(self, costs.module).values())
        # A plan is made on the CPU, where the runtime would refuse to start with pinned memory.
        return "offloads to host" if costs.on_gpu and self.offload == "host" else None

    def estimate_pass(self, training_pass: TrainingPass) -> Estimate:
        from trainer.blocks.recompute.estimating import estimate

        settings = self
        if training_pass.on_gpu and self.offload == "host":
            # Pinned memory needs a GPU. Offloading to disk frees the same tensors.
            settings = self.model_copy(update={"offload": "disk"})
        return estimate(training_pass.module, training_pass.forward, settings, training_pass.keeps_gradients)

    def start(self, site: Site) -> Runtime:
        if self.is_planned:
            from trainer.blocks.recompute.planner.budgeted import Budgeted

            return Budgeted(self, site)
        from trainer.blocks.recompute.runtime import Recomputing

        return Recomputing(self, site)
