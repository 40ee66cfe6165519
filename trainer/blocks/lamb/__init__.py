"""LAMB: Adam's direction, scaled for each tensor by a trust ratio."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Patterns, Real


class Lamb(Block):
    """LAMB: Adam with layer-wise adaptive learning rates, for large batches.

    It replaces Adam or AdamW, and keeps that optimizer's learning rate, betas, epsilon, parameter groups
    and schedulers.

    Reference: You et al. 2020, Large Batch Optimization for Deep Learning, arXiv:1904.00962.
    """

    claims = (Phase.UPDATE,)
    needs = Needs(rules=("adamw", "adam"), without_options=("amsgrad", "maximize", "differentiable"))
    rule = "lamb"

    weight_decay: Real = Field(default=0.01, ge=0)
    """Replaces the optimizer's default weight decay. Tensors get a trust ratio even if this is zero."""
    exclude_from_weight_decay: Patterns = ()
    """Patterns of tensors that take a plain Adam step, without weight decay or a trust ratio."""
    always_adapt: bool = False
    """Give excluded tensors a trust ratio too."""

    def optimizer_overrides(self) -> Mapping[str, Any]:
        return {"weight_decay": self.weight_decay}

    def start(self, site: Site) -> Runtime:
        from trainer.blocks._common.layerwise import LayerwiseRuntime
        from trainer.blocks.lamb.optimizer import LambOptimizer

        return LayerwiseRuntime(self, site, LambOptimizer)
