"""LARS: momentum SGD with a rate for each tensor."""

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Patterns, Real


class Lars(Block):
    """Replaces momentum SGD with LARS, keeping its rate, momentum, Nesterov flag, groups and schedulers."""

    claims = (Phase.UPDATE,)
    needs = Needs(rules=("sgd",), without_options=("dampening", "maximize", "differentiable"))
    rule = "lars"

    coeff: Real = Field(default=0.001, gt=0)
    weight_decay: Real = Field(default=0.0005, ge=0)
    """Replaces the optimizer-wide decay. Tensors adapt even if this is zero."""
    epsilon: Real = Field(default=0.0, ge=0)
    exclude_from_weight_decay: Patterns = ()
    """Tensors that take a plain momentum step, with no decay."""

    def start(self, site: Site) -> Runtime:
        from trainer.blocks._common.layerwise import Replacing
        from trainer.blocks.lars.optimizer import LarsOptimizer

        return Replacing(self, site, LarsOptimizer)
