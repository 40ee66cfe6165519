"""A parameter server: asynchronous SGD, and geo-SGD."""

from pydantic import Field

from trainer.chain import Block, Needs, Pace, Phase, Runtime, Site
from trainer.chain.block import Integer
from trainer.chain.costs import Costs


class ASync(Block):
    """Workers go at their own pace, and each also serves a share of the weights to the others."""

    name = "a_sync"
    claims = (Phase.EXCHANGE, Phase.AFTER_UPDATE)
    pace = Pace.FREE
    needs = Needs(automatic=True, one_evaluation=True, min_ranks=2)

    k_steps: Integer = Field(default=0, ge=0)
    """0 pushes each gradient. More is geo-SGD: a worker pushes what it has changed in that many steps."""
    max_staleness: Integer | None = Field(default=None, ge=0)
    """The most pushes of others that may land between a worker's pull and its push. Workers wait for that."""

    def conflict(self, other: Block) -> str | None:
        if getattr(other, "is_planned", False):
            return (
                f"with {other.key('budget')} or offload the ranks agree on a plan at every batch, and "
                "a_sync's workers are never at the same one"
            )
        return None

    @property
    def summary(self) -> str:
        what = f"weight changes every {self.k_steps} steps" if self.k_steps else "gradients"
        bound = "" if self.max_staleness is None else f", at most {self.max_staleness} stale"
        return f"workers push {what}{bound}; a resume is consistent, but not bit for bit"

    def forecast(self, costs: Costs) -> str:
        workers = costs.world_size
        # A rank makes one step in N, and serves an Nth of the weights for each of the others.
        costs.sent_per_step = costs.all_reduce(costs.gradients) / workers / max(1, self.k_steps)
        costs.block_state += costs.weights / workers + costs.gradients * bool(self.k_steps)
        if not self.k_steps:
            costs.optimizer_state /= workers
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.a_sync.workers import GeoWorker, GradientWorker

        return (GeoWorker if self.k_steps else GradientWorker)(self, site)
