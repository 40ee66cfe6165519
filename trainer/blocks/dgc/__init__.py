"""Deep gradient compression (Lin et al. 2018, arXiv:1712.01887)."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from trainer.chain import Block, Needs, Phase, Runtime, Site
from trainer.chain.block import Integer, Real, one_or_many
from trainer.chain.costs import Costs

_Sparsity = Annotated[Real, Field(ge=0, le=1)]
_INDEX_BYTES = 4


def sent_values(numel: int, sparsity: float) -> int:
    return max(1, round(numel * (1 - sparsity)))


def transport_bytes(numel: int, k: int, value_bytes: int, ranks: int) -> tuple[float, float]:
    """What a rank sends for a tensor: in an all-gather of k indices and values, and in an all-reduce."""
    return k * (_INDEX_BYTES + value_bytes) * (ranks - 1), 2 * numel * value_bytes * (ranks - 1) / ranks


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

    def forecast(self, costs: Costs) -> str:
        """At the last sparsity."""
        large = [(numel, max(4, size)) for numel, size in costs.trainable if numel >= self.min_numel]
        small = sum(numel * size for numel, size in costs.trainable if numel < self.min_numel)
        # One number for each tensor says whether it has a gradient.
        costs.sent_per_step = costs.all_reduce(small + 4 * len(costs.trainable)) + sum(
            min(transport_bytes(numel, sent_values(numel, self.sparsity[-1]), size, costs.world_size))
            for numel, size in large
        )
        memories = 2 * sum(numel * size for numel, size in large)
        costs.block_state += memories
        costs.saved_rank_state += memories
        costs.saved_optimizer_state = costs.states_per_weight * small
        costs.optimizer_state, costs.buffers = costs.states_per_weight * small, small * (costs.world_size > 1)
        return f"sends the top {100 * (1 - self.sparsity[-1]):.3g}% of {len(large)} large tensors"

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.dgc.exchange import SparseExchange

        return SparseExchange(self, site)
