"""Gradient accumulation."""

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer
from trainer.chain.costs import Costs


class GradientMerge(Block):
    """Gradient accumulation: one optimizer step and one gradient synchronization every k batches.

    The effective batch is k times larger, and the activations take the memory of one batch.
    """

    claims = (Phase.ACCUMULATE,)
    needs = Needs(automatic=True, one_evaluation=True)

    k_steps: Integer = Field(default=2, ge=1)
    """The number of batches per update. Fewer batches at the end of an epoch make an update too, and are
    averaged over their real number."""
    avg: bool = True
    """Average the batches' gradients. If false, sum them."""

    def forecast(self, costs: Costs) -> None:
        costs.batches_per_step = self.k_steps
        if self.k_steps > 1:
            # The accumulated gradients stay in memory during the later batches.
            costs.block_state += costs.gradients

    def start(self, site: Site) -> Runtime:
        return _Accumulation(self)


class _Accumulation(Runtime):
    """Only declares the accumulation window. The engine does the accumulating."""

    def __init__(self, settings: GradientMerge) -> None:
        self.settings = settings

    def accumulation(self) -> tuple[int, bool]:
        return self.settings.k_steps, self.settings.avg

    def describe(self) -> str:
        verb = "averages" if self.settings.avg else "sums"
        return f"{verb} {self.settings.k_steps} batches for each update"
