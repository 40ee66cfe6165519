"""Mixed precision."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer, Patterns, Real
from trainer.chain.costs import Costs


class Amp(Block):
    """Computes in bf16, or in fp16 with loss scaling. A step whose gradients overflow is skipped."""

    claims = (Phase.PRECISION,)

    dtype: Literal["auto", "bf16", "fp16"] = "auto"
    """``auto`` is bf16, or fp16 on a GPU without it."""
    keep_fp32: Patterns = ()
    """Modules that compute, and stay stored, in fp32."""
    master_weights: bool = False
    """Compute with a 16-bit copy of the weights, and update the fp32 ones."""
    init_loss_scaling: Real = Field(default=32768.0, gt=0)
    incr_every_n_steps: Integer = Field(default=1000, ge=1)
    decr_every_n_nan_or_inf: Integer = Field(default=2, ge=1)
    incr_ratio: Real = Field(default=2.0, ge=1)
    decr_ratio: Real = Field(default=0.8, gt=0, le=1)
    use_dynamic_loss_scaling: bool = True

    def requirements(self) -> Needs:
        # A manual zero_grad would reach the copies and not the model.
        return replace(
            self.needs,
            automatic=self.master_weights,
            one_evaluation=self.master_weights or self.dtype == "fp16",
        )

    def forecast(self, costs: Costs) -> None:
        if self.master_weights:
            costs.block_state += costs.weights / 2
            costs.buffers /= 2
            costs.sent_per_step /= 2

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.amp.runtime import MixedPrecision

        return MixedPrecision(self, site)
