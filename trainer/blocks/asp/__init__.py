"""N:M structured sparsity. ``masks`` chooses the weights to keep, and ``runtime`` holds the rest at zero."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from pydantic import Field, model_validator

from trainer.chain import Block, Pace, Phase, Runtime, Site
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs

if TYPE_CHECKING:
    from torch import nn


class Asp(Block):
    """N:M sparsity: keeps the n largest of every m weights along the input dimension, and trains those.

    Reference: Mishra et al. 2021, Accelerating Sparse Deep Neural Networks, arXiv:2104.08378.
    """

    claims = (Phase.MODULE, Phase.GRADIENT)
    # The export prunes after adapters are merged and before quantizing. Gradients are masked before clipping.
    order = 2
    fixed_on_resume = ("n", "m", "exclude")

    n: Integer = Field(default=2, ge=1)
    """How many weights of each group are kept."""
    m: Integer = Field(default=4, ge=2, le=64)
    """The size of a group of consecutive inputs."""
    begin_step: Integer = Field(default=0, ge=0)
    """The number of dense updates before the masks are chosen."""
    exclude: Patterns = ()
    """Patterns of layers and weights that stay dense."""

    @model_validator(mode="after")
    def _check_n(self) -> Self:
        if self.n >= self.m:
            raise ValueError(f"n={self.n} of m={self.m} would prune nothing. Lower n")
        return self

    def conflict(self, other: Block) -> str | None:
        if other.pace is Pace.FREE:
            return f"the workers of {other.name} are never at the same step, so each would choose other masks"
        return super().conflict(other)

    def summary(self, count: int) -> str:
        """What the block does to ``count`` weights, for plans and logs."""
        start = f", from update {self.begin_step}" if self.begin_step else ""
        return f"keeps {self.n} of every {self.m} weights in {count} tensors{start}"

    def forecast(self, costs: Costs) -> str | None:
        if costs.module is None:
            return None
        from trainer.blocks.asp.masks import targets_of

        targets, _ = targets_of(costs.module, self)
        # A mask takes a byte for each weight. Those of frozen weights are not kept.
        size = sum(target.weight.numel() for target in targets if target.weight.requires_grad)
        costs.block_state += size
        costs.saved_block_state += size
        return self.summary(len(targets))

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.asp.runtime import AspRuntime

        return AspRuntime(self, site)

    def before_export(self, module: nn.Module) -> None:
        from trainer.blocks.asp.masks import note_sources

        note_sources(module, self)

    def export(self, module: nn.Module) -> None:
        from trainer.blocks.asp.masks import prune

        prune(module, self)
