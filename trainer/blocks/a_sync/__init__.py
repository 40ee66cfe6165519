"""Asynchronous training with parameter servers: asynchronous SGD and geo-SGD."""

from collections.abc import Mapping

from pydantic import Field

from trainer.chain import Block, Needs, Pace, Phase, Runtime, Site, Trait
from trainer.chain.block import Integer
from trainer.chain.costs import Costs


class ASync(Block):
    """Asynchronous SGD with parameter servers: workers train without waiting for each other.

    Every rank is both a worker and the server for a part of the weights. A worker pulls the weights,
    computes on its own batch, and pushes the result to the servers, which apply it at once. The order of
    the pushes depends on timing, so runs are not reproducible bit for bit.

    Reference: Dean et al. 2012, Large Scale Distributed Deep Networks.
    """

    name = "a_sync"
    claims = (Phase.EXCHANGE, Phase.AFTER_UPDATE)
    pace = Pace.FREE
    needs = Needs(automatic=True, one_evaluation=True, min_ranks=2)

    k_steps: Integer = Field(default=0, ge=0)
    """With 0, a worker pushes every gradient. With more (geo-SGD), it runs its own optimizer and pushes the
    change of its weights after that many steps."""
    max_staleness: Integer | None = Field(default=None, ge=0)
    """How many pushes of other workers may arrive between a worker's pull and its push. Workers wait as
    needed to keep this bound. By default there is none."""

    def excludes(self) -> Mapping[str, str]:
        return {
            Trait.DISPATCH_MODE: "with these settings {other} needs the ranks to agree on a plan at every "
            "batch, and a_sync's workers are never at the same batch"
        }

    @property
    def summary(self) -> str:
        """What the block does with these settings, for plans and logs."""
        what = f"weight changes every {self.k_steps} steps" if self.k_steps else "gradients"
        bound = "" if self.max_staleness is None else f", at most {self.max_staleness} stale"
        return f"workers push {what}{bound}; a resume is consistent, but not bit for bit"

    def forecast(self, costs: Costs) -> str:
        workers = costs.world_size
        # A rank makes one step in N, and serves an Nth of the weights to each of the others.
        costs.sent_per_step = costs.all_reduce(costs.gradients) / workers / max(1, self.k_steps)
        costs.block_state += costs.weights / workers
        if self.k_steps:
            # Geo-SGD keeps the trainable weights as they were last pulled.
            costs.block_state += costs.gradients
        else:
            costs.optimizer_state /= workers
        return self.summary

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.a_sync.workers import GeoWorker, GradientWorker

        if self.k_steps:
            return GeoWorker(self, site)
        return GradientWorker(self, site)
