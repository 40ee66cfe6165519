"""Sharded data parallelism: ZeRO stages 1 to 3."""

from collections.abc import Mapping

from pydantic import Field

from trainer.blocks._common.tensors import refuse_dtensors, refuse_lazy
from trainer.chain import Block, Needs, Order, Phase, Refused, Runtime, Site, Split, Step, Trait
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs
from trainer.chain.patterns import select_modules


class Sharding(Block):
    """ZeRO / FSDP: shards the optimizer state, gradients and weights over the ranks.

    Stage 1 assigns each tensor to one rank, which updates it and broadcasts the result. Stages 2 and 3 use
    torch's ``fully_shard``.

    Reference: Rajbhandari et al. 2020, ZeRO: Memory Optimizations Toward Training Trillion Parameter
    Models, arXiv:1910.02054.
    """

    claims = (Phase.MODULE, Phase.EXCHANGE)
    needs = Needs(automatic=True, one_evaluation=True, without_options=("differentiable",))
    order = Order.SPLIT

    stage: Integer = Field(default=3, ge=1, le=3)
    """1 shards the optimizer state. 2 also shards the gradients, and the weights between batches. 3 also
    frees each layer's unsharded weights between its forward and backward pass."""
    layers: Patterns = ()
    """Patterns of modules whose weights are all-gathered as a unit. By default the repeated layers."""

    def phases(self) -> tuple[Phase, ...]:
        return (Phase.MODULE, Phase.AFTER_UPDATE) if self.stage == 1 else self.claims

    def requirements(self) -> Needs:
        return Needs(one_evaluation=True) if self.stage == 1 else self.needs

    def splits(self) -> Split:
        return Split.STATE if self.stage == 1 else Split.WEIGHTS

    def excludes(self) -> Mapping[str, str]:
        reasons: dict[str, str] = {
            Trait.PER_RANK_STATE: "{other} keeps each rank's own state for every large tensor, which leaves "
            "nothing to shard"
        }
        if self.stage > 1:
            reasons[Trait.DISPATCH_MODE] = (
                "with these settings {other} replays single operations, at moments when stage "
                f"{self.stage} has freed their weights (stage 1 works)"
            )
        return reasons

    def forecast(self, costs: Costs) -> str:
        size = costs.world_size
        costs.optimizer_state /= size
        if self.stage == 1:
            costs.sent_per_step += costs.gradients * (size - 1) / size
            return f"stage 1 over {size} ranks"
        per_batch = costs.weights * (self.stage - 1) + costs.gradients
        costs.sent_per_step = costs.batches_per_step * per_batch * (size - 1) / size
        # Stage 2 holds the unsharded weights from a batch's forward pass into its backward pass.
        costs.buffers = costs.weights if self.stage == 2 and size > 1 else 0
        costs.weights /= size
        costs.gradients /= size
        costs.block_state /= size
        return f"stage {self.stage} over {size} ranks"

    def start(self, site: Site) -> Runtime:
        refuse_lazy(self.name, site.weights.items())
        refuse_dtensors(self.name, site.weights.items())
        if self.layers and self.stage == 1:
            raise Refused(f"{self.key('layers')} has no effect at stage 1. Remove it, or use stage 2 or 3.")
        per_rank = site.weights.keys() & set(getattr(site.module, "_ddp_params_and_buffers_to_ignore", ()))
        if per_rank:
            raise Refused(
                f"sharding needs the same model on every rank, but {min(per_rank)} is each rank's own."
            )
        if self.stage == 1:
            from trainer.blocks.sharding.states import ShardedStates

            return ShardedStates(site)
        if site.ranks.size == 1:
            select_modules(site.module, self.layers, self.key("layers"))
            return _OneShard(self.stage, site)
        from trainer.blocks.sharding.weights import ShardedWeights

        return ShardedWeights(self, site)


class _OneShard(Runtime):
    """Stages 2 and 3 on a single rank, where there is nothing to shard."""

    def __init__(self, stage: int, site: Site) -> None:
        self.stage = stage
        self.ranks = site.ranks

    def exchange(self, step: Step) -> None:
        self.ranks.average_gradients_(list(step.params.values()))

    def describe(self) -> str:
        return f"stage {self.stage} in one process, whose shard is the whole model"
