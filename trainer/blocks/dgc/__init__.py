"""Deep Gradient Compression."""

from collections.abc import Collection
from typing import Annotated

from pydantic import BeforeValidator, Field

from trainer.chain import Block, Needs, Phase, Runtime, Site, Trait
from trainer.chain.block import Integer, Real, one_or_many
from trainer.chain.costs import Costs, ring_all_reduce_bytes

_Sparsity = Annotated[Real, Field(ge=0, le=1)]
_INDEX_BYTES = 4


def sent_values(numel: int, sparsity: float) -> int:
    """Returns k, the number of values that a rank sends of a tensor with ``numel`` values."""
    return max(1, round(numel * (1 - sparsity)))


def transport_bytes(numel: int, k: int, value_bytes: int, ranks: int) -> tuple[float, float]:
    """Returns the bytes that a rank sends for one tensor: as k indices and values, and in an all-reduce."""
    sparse = k * (_INDEX_BYTES + value_bytes) * (ranks - 1)
    dense = ring_all_reduce_bytes(numel * value_bytes, ranks)
    return sparse, dense


class Dgc(Block):
    """Deep Gradient Compression: sends only the largest values of each large tensor's update.

    Each rank accumulates its updates in a residual, and sends the residual's top k values on each step.
    The rest stays there for later steps (error feedback). The paper's rule is for momentum SGD; those for
    Adam, AdamW and LAMB are in ``rules.py``. Of a weight that is sharded or split, each rank compresses its
    own part.

    Reference: Lin et al. 2018, Deep Gradient Compression, arXiv:1712.01887.
    """

    claims = (Phase.EXCHANGE,)
    needs = Needs(
        rules=("sgd", "adam", "adamw", "lamb"),
        without_options=("amsgrad", "dampening", "maximize", "differentiable"),
        automatic=True,
    )
    fixed_on_resume = ("min_numel", "rampup_begin_step")

    sparsity: Annotated[tuple[_Sparsity, ...], Field(min_length=1), BeforeValidator(one_or_many)] = (0.999,)
    """The fraction of values that is not sent. The entries of a list take effect one after another, evenly
    spread over ``rampup_step`` updates."""
    rampup_begin_step: Integer = Field(default=0, ge=0)
    """The number of uncompressed updates before compression starts."""
    rampup_step: Integer = Field(default=1, ge=1)
    """The number of updates over which the sparsity goes through its list."""
    min_numel: Integer = Field(default=16384, ge=1)
    """Tensors with fewer values are averaged uncompressed, and updated by the optimizer."""

    def traits(self) -> Collection[str]:
        return {Trait.PER_RANK_STATE, Trait.SYNCHRONIZES_SHARDS}

    def sparsity_at(self, update: int) -> float | None:
        """Returns the sparsity of an update, counted from 0, or None before compression starts."""
        if update < self.rampup_begin_step:
            return None
        stages = len(self.sparsity)
        stage = (update - self.rampup_begin_step) * stages // self.rampup_step
        return self.sparsity[min(stage, stages - 1)]

    def forecast(self, costs: Costs) -> str:
        """Gives the costs at the final sparsity."""
        shards = costs.shards
        large = [
            (numel // shards, max(4, size)) for numel, size in costs.trainable if numel >= self.min_numel
        ]
        small_bytes = sum(numel * size for numel, size in costs.trainable if numel < self.min_numel) / shards
        # One number for each tensor says whether it has a gradient.
        costs.sent_between_replicas = costs.all_reduce(small_bytes + 4 * len(costs.trainable)) + sum(
            min(transport_bytes(numel, sent_values(numel, self.sparsity[-1]), size, costs.replicas))
            for numel, size in large
        )
        # A large tensor has a residual, and a velocity or a second moment.
        state_bytes = 2 * sum(numel * size for numel, size in large)
        costs.block_state += state_bytes
        costs.saved_rank_state += state_bytes
        costs.optimizer_state = costs.states_per_weight * small_bytes
        costs.saved_optimizer_state = shards * costs.optimizer_state
        # They take the place of DDP's buffers, which a sharded run does not have.
        others = costs.buffers if shards > 1 else 0
        costs.buffers = others + (small_bytes if costs.replicas > 1 else 0)
        return f"sends the top {100 * (1 - self.sparsity[-1]):.3g}% of {len(large)} large tensors"

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.dgc.exchange import SparseExchange

        return SparseExchange(self, site)
