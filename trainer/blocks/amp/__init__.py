"""Automatic mixed precision."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer, Patterns, Real
from trainer.chain.costs import Costs


class Amp(Block):
    """Mixed precision: computes in bf16, or in fp16 with loss scaling.

    The forward pass runs under autocast, and the optimizer updates fp32 weights. A step whose gradients
    overflow on any rank is skipped on all of them.

    Reference: Micikevicius et al. 2018, Mixed Precision Training, arXiv:1710.03740.
    """

    claims = (Phase.PRECISION,)

    dtype: Literal["auto", "native", "bf16", "fp16"] = "auto"
    """The low-precision type. ``auto`` is bf16, or fp16 on a GPU that lacks bf16. ``native`` is the same,
    but stays in fp32 on a CPU that lacks bf16, where emulating it would be slower."""
    keep_fp32: Patterns = ()
    """Patterns of modules that compute in fp32, and whose weights stay in fp32."""
    master_weights: bool = False
    """Compute with a 16-bit copy of the weights, and update fp32 master weights."""
    init_loss_scaling: Real = Field(default=32768.0, gt=0)
    """The loss scale at the start of an fp16 run."""
    incr_every_n_steps: Integer = Field(default=1000, ge=1)
    """The loss scale grows after this many consecutive steps without an overflow."""
    decr_every_n_nan_or_inf: Integer = Field(default=2, ge=1)
    """The loss scale shrinks after this many consecutive overflows."""
    incr_ratio: Real = Field(default=2.0, ge=1)
    """The factor by which the loss scale grows."""
    decr_ratio: Real = Field(default=0.8, gt=0, le=1)
    """The factor by which the loss scale shrinks."""
    use_dynamic_loss_scaling: bool = True
    """If false, the loss scale stays at ``init_loss_scaling``."""

    def requirements(self) -> Needs:
        # Under manual optimization, zero_grad would clear the master weights' gradients and not the model's.
        return replace(
            self.needs,
            automatic=self.master_weights,
            one_evaluation=self.master_weights or self.dtype == "fp16",
        )

    def forecast(self, costs: Costs) -> None:
        if self.master_weights:
            costs.block_state += (costs.weights - costs.frozen) / 2
            costs.narrow_weights = True
            costs.buffers /= 2
            costs.sent_per_step /= 2

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.amp.runtime import FullPrecision, MixedPrecision, is_native

        if self.dtype == "native" and site.device.type == "cpu" and not is_native("bf16", site.device):
            return FullPrecision()
        return MixedPrecision(self, site)
