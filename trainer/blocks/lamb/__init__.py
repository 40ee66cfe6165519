"""LAMB: Adam's direction, scaled for each tensor by a trust ratio."""

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Patterns, Real


class Lamb(Block):
    """Replaces Adam or AdamW with LAMB, keeping its rate, betas, epsilon, groups and schedulers."""

    claims = (Phase.UPDATE,)
    needs = Needs(rules=("adamw", "adam"), without_options=("amsgrad", "maximize", "differentiable"))
    rule = "lamb"

    weight_decay: Real = Field(default=0.01, ge=0)
    """Replaces the optimizer-wide decay. Tensors adapt even if this is zero."""
    exclude_from_weight_decay: Patterns = ()
    """Tensors that take a plain Adam step, with no decay."""
    always_adapt: bool = False
    """Give excluded tensors a trust ratio too."""

    def start(self, site: Site) -> Runtime:
        from trainer.blocks._common.layerwise import Replacing
        from trainer.blocks.lamb.optimizer import LambOptimizer

        return Replacing(self, site, LambOptimizer)
