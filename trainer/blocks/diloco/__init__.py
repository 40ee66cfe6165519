"""DiLoCo. ``runtime`` makes the outer step, and ``transfer`` averages the islands' changes."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Literal, Self

from pydantic import Field, model_validator

from trainer.chain import Block, Needs, Order, Pace, Phase, Runtime, Site, Trait
from trainer.chain.block import Integer, Real
from trainer.chain.costs import Costs, ring_all_reduce_bytes

QUANTIZATION_BLOCK = 64
"""How many consecutive values of a quantized change share one 16-bit scale."""


class DiLoCo(Block):
    """DiLoCo: islands train alone, and every k updates take a Nesterov step on their mean change.

    With θ the shared weights and w an island's: Δ = mean(θ − w), m ← μm + Δ, θ ← θ − η(Δ + μm), and all
    islands go on from θ. Each keeps its own optimizer state.

    References: Douillard et al. 2023, DiLoCo, arXiv:2311.08105. For fragments, Douillard et al. 2025,
    Streaming DiLoCo, arXiv:2501.18512. For error feedback, Thérien et al. 2025, MuLoCo, arXiv:2505.23725.
    """

    name = "diloco"
    claims = (Phase.EXCHANGE, Phase.AFTER_UPDATE)
    pace = Pace.APART
    # LBFGS would take the outer step for one of its own, and learn a false curvature.
    needs = Needs(one_evaluation=True)
    # It reads the weights once an island's ranks have shared their parts of the update, and before ema does.
    order = Order.SPLIT + 5

    k_steps: Integer = Field(default=100, ge=1)
    """The number of updates between two outer steps of a weight."""
    outer_lr: Real = Field(default=0.7, gt=0)
    """η: the outer step's learning rate."""
    outer_momentum: Real = Field(default=0.9, ge=0, lt=1)
    """μ: its Nesterov momentum."""
    island_size: Integer = Field(default=1, ge=1)
    """The neighbouring data-parallel ranks that train one replica, by DDP or by sharding."""
    fragments: Integer = Field(default=1, ge=1)
    """The groups of consecutive layers whose outer steps are staggered."""
    bits: Literal[32, 8, 4] = 32
    """The bits of each value that is sent. What rounding leaves out is added to the next change."""
    delay: Integer | None = Field(default=None, ge=0)
    """The updates for which an island trains on while a change is in transit. By default 1 if there are
    several fragments, and otherwise 0."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.fragments > self.k_steps:
            raise ValueError(
                f"fragments={self.fragments} cannot be staggered over k_steps={self.k_steps}. Lower it"
            )
        if self.overlap >= self.k_steps:
            raise ValueError(f"delay={self.overlap} must be below k_steps={self.k_steps}. Lower it")
        return self

    @property
    def overlap(self) -> int:
        """``delay``, or its default."""
        return int(self.fragments > 1) if self.delay is None else self.delay

    def traits(self) -> Collection[str]:
        return {Trait.SYNCHRONIZES_SHARDS}

    def mesh_axes(self) -> Mapping[str, int]:
        return {"dp_shard": self.island_size} if self.island_size > 1 else {}

    def exchange_axis(self) -> str:
        return "dp_replicate" if self.island_size > 1 else super().exchange_axis()

    def summary(self, islands: int) -> str:
        """What the block does with that many islands, for plans and logs."""
        fragments = f", in {self.fragments} fragments" if self.fragments > 1 else ""
        who = f"{islands} islands take" if islands > 1 else "one island takes"
        return f"{who} an outer step every {self.k_steps} updates{fragments}, sent in {self.bits} bits"

    def forecast(self, costs: Costs) -> str:
        values = sum(numel for numel, _ in costs.trainable)
        state = 4 * values * (2 if self.bits == 32 else 3)
        # The fragment in transit, and the weights as they were when it left.
        costs.block_state += state + 4 * values * (2 if self.overlap else 1) / self.fragments
        costs.saved_block_state += state
        costs.at_end.append(partial(self._set_traffic, costs, values / max(1, costs.gradients)))
        return self.summary(costs.world_size // costs.partners)

    def _set_traffic(self, costs: Costs, values_per_byte: float) -> None:
        islands, values = costs.world_size // costs.partners, costs.gradients * values_per_byte
        if self.bits == 32:
            outer = ring_all_reduce_bytes(4 * values, islands)
        else:
            outer = values * (self.bits / 8 + 2 / QUANTIZATION_BLOCK) * (islands - 1)
        inner = ring_all_reduce_bytes(costs.gradients, costs.partners // costs.shards)
        costs.sent_between_replicas = inner + outer / self.k_steps

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.diloco.runtime import DiLoCoRuntime

        return DiLoCoRuntime(self, site)
