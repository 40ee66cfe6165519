"""Splitting state, gradients and weights over the ranks (Rajbhandari et al. 2020, arXiv:1910.02054)."""

from pydantic import Field

from trainer.blocks._common.tensors import refuse_lazy
from trainer.chain import Block, Needs, Pace, Phase, Refused, Runtime, Site, Split, Step
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs
from trainer.chain.distributed.dtensor import is_distributed
from trainer.chain.patterns import select_modules


class Sharding(Block):
    """Gives each rank a part of the optimizer's state, and at stages 2 and 3 of gradients and weights."""

    claims = (Phase.MODULE, Phase.EXCHANGE)
    needs = Needs(automatic=True, one_evaluation=True, without_options=("differentiable",))
    order = 20

    stage: Integer = Field(default=3, ge=1, le=3)
    """1 splits the optimizer's state. 2 also splits gradients, and weights between batches. 3 frees each
    layer's weights between forward and backward too."""
    layers: Patterns = ()
    """The modules whose weights are gathered together. Empty finds the model's repeated layers."""

    def phases(self) -> tuple[Phase, ...]:
        return (Phase.MODULE, Phase.AFTER_UPDATE) if self.stage == 1 else self.claims

    def requirements(self) -> Needs:
        return Needs(one_evaluation=True) if self.stage == 1 else self.needs

    def splits(self) -> Split:
        return Split.STATE if self.stage == 1 else Split.WEIGHTS

    def conflict(self, other: Block) -> str | None:
        if other.pace is not Pace.TOGETHER:
            return f"under {other.name} the ranks update apart, so none can update a weight for the others"
        if other.name == "dgc":
            return "dgc keeps each rank's own state for every large tensor, which leaves nothing to shard"
        if self.stage > 1 and getattr(other, "is_planned", False):
            return (
                f"{other.name}'s budget and offload replay single operations, at moments when stage "
                f"{self.stage} has freed their weights (stage 1, or {other.name} without them, works)"
            )
        return None

    def forecast(self, costs: Costs) -> str:
        size = costs.world_size
        costs.optimizer_state /= size
        if self.stage == 1:
            costs.sent_per_step += costs.gradients * (size - 1) / size
            return f"stage 1 over {size} ranks"
        per_batch = costs.weights * (self.stage - 1) + costs.gradients
        costs.sent_per_step = costs.batches_per_step * per_batch * (size - 1) / size
        # Stage 2 holds the whole weights from a batch's forward pass into its backward pass.
        costs.buffers = costs.weights * (self.stage == 2 and size > 1)
        costs.weights /= size
        costs.gradients /= size
        costs.block_state /= size
        return f"stage {self.stage} over {size} ranks"

    def start(self, site: Site) -> Runtime:
        refuse_lazy(self.name, site.weights.items())
        if any(map(is_distributed, site.weights.values())):
            raise Refused(
                "sharding needs whole weights, but the module holds DTensors. Build it anew, unsplit."
            )
        if self.layers and self.stage == 1:
            raise Refused(f"{self.key('layers')} has no effect at stage 1. Remove it, or use stage 2 or 3.")
        if own := site.weights.keys() & set(getattr(site.module, "_ddp_params_and_buffers_to_ignore", ())):
            raise Refused(f"sharding needs the same model on every rank, but {min(own)} is each rank's own.")
        if self.stage == 1:
            from trainer.blocks.sharding.states import ShardedStates

            return ShardedStates(site)
        if site.ranks.size == 1:
            select_modules(site.module, self.layers, self.key("layers"))
            return _OneShard(self.stage, site)
        from trainer.blocks.sharding.weights import ShardedWeights

        return ShardedWeights(self, site)


class _OneShard(Runtime):
    def __init__(self, stage: int, site: Site) -> None:
        self.stage, self.ranks = stage, site.ranks

    def exchange(self, step: Step) -> None:
        self.ranks.average_gradients_(list(step.params.values()))

    def describe(self) -> str:
        return f"stage {self.stage} in one process, whose shard is the whole model"
