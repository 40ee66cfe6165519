"""Deep gradient compression (Lin et al. 2018, arXiv:1712.01887)."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer, Real, one_or_many

_Sparsity = Annotated[Real, Field(ge=0, le=1)]


class Dgc(Block):
    """Sends only the largest values of each large tensor's update, and keeps the rest for later."""

    claims = (Phase.EXCHANGE,)
    needs = Needs(
        rules=("sgd", "adam", "adamw", "lamb"),
        without_options=("amsgrad", "dampening", "maximize", "differentiable"),
        automatic=True,
    )
    fixed_on_resume = ("min_numel", "rampup_begin_step")

    sparsity: Annotated[tuple[_Sparsity, ...], Field(min_length=1), BeforeValidator(one_or_many)] = (0.999,)
    """The share of values held back: a staircase, climbed over ``rampup_step`` updates."""
    rampup_begin_step: Integer = Field(default=0, ge=0)
    """Dense updates before compression starts."""
    rampup_step: Integer = Field(default=1, ge=1)
    min_numel: Integer = Field(default=16384, ge=1)
    """Smaller tensors are averaged densely and stepped by the optimizer."""

    def sparsity_at(self, update: int) -> float | None:
        """The sparsity of an update, counted from 0; None while the exchange is dense."""
        if update < self.rampup_begin_step:
            return None
        stairs = len(self.sparsity)
        return self.sparsity[min(stairs - 1, (update - self.rampup_begin_step) * stairs // self.rampup_step)]

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.dgc.exchange import SparseExchange

        return SparseExchange(self, site)
