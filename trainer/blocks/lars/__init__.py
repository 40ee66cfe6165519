"""LARS: momentum SGD with a learning rate for each tensor."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Patterns, Real


class Lars(Block):
    """LARS: momentum SGD with layer-wise adaptive learning rates, for large batches.

    It replaces SGD, and keeps that optimizer's learning rate, momentum, Nesterov flag, parameter groups
    and schedulers.

    Reference: You, Gitman and Ginsburg 2017, Large Batch Training of Convolutional Networks,
    arXiv:1708.03888.
    """

    claims = (Phase.UPDATE,)
    needs = Needs(rules=("sgd",), without_options=("dampening", "maximize", "differentiable"))
    rule = "lars"

    coeff: Real = Field(default=0.001, gt=0)
    """The trust coefficient, which multiplies every trust ratio."""
    weight_decay: Real = Field(default=0.0005, ge=0)
    """Replaces the optimizer's default weight decay. Tensors get a trust ratio even if this is zero."""
    epsilon: Real = Field(default=0.0, ge=0)
    """Added to the denominator of the trust ratio."""
    exclude_from_weight_decay: Patterns = ()
    """Patterns of tensors that take a plain momentum step, without weight decay or a trust ratio."""

    def optimizer_overrides(self) -> Mapping[str, Any]:
        return {"weight_decay": self.weight_decay}

    def start(self, site: Site) -> Runtime:
        from trainer.blocks._common.layerwise import LayerwiseRuntime
        from trainer.blocks.lars.optimizer import LarsOptimizer

        return LayerwiseRuntime(self, site, LarsOptimizer)
