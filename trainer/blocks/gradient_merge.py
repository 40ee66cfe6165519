"""One update, and one exchange, for several batches."""

from pydantic import Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer
from trainer.chain.costs import Costs


class GradientMerge(Block):
    """One update and one exchange for every k batches."""

    claims = (Phase.ACCUMULATE,)
    needs = Needs(automatic=True, one_evaluation=True)

    k_steps: Integer = Field(default=2, ge=1)
    """Batches per update. An epoch's short last window is applied too, over its real count."""
    avg: bool = True
    """Average the batches' gradients; otherwise sum them."""

    def forecast(self, costs: Costs) -> None:
        costs.batches_per_step = self.k_steps
        # The sum so far is there throughout the later passes.
        costs.block_state += costs.gradients * (self.k_steps > 1)

    def start(self, site: Site) -> Runtime:
        return _Merging(self)


class _Merging(Runtime):
    def __init__(self, settings: GradientMerge) -> None:
        self.settings = settings

    def accumulation(self) -> tuple[int, bool]:
        return self.settings.k_steps, self.settings.avg

    def describe(self) -> str:
        return (
            f"{'averages' if self.settings.avg else 'sums'} {self.settings.k_steps} batches for each update"
        )
