"""Sharded data parallelism: ZeRO stages 1 to 3."""

from collections.abc import Mapping

from pydantic import Field

from trainer.blocks._common.tensors import refuse_dtensors, refuse_lazy
from trainer.chain import Block, Needs, Order, Pace, Phase, Refused, Runtime, Site, Split, Trait
from trainer.chain.block import Integer, Patterns
from trainer.chain.costs import Costs
from trainer.chain.distributed.mesh import DATA_PARALLEL
from trainer.chain.patterns import select_modules

OFFLOAD_BUCKET_BYTES = 1 << 28
"""With ``offload``, the size of the unsharded weights whose optimizer state is on the device at one time."""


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
    degree: Integer | None = Field(default=None, ge=1)
    """Hybrid sharding (HSDP): shard within groups of this many neighbouring data-parallel ranks, and
    replicate across the groups. By default all of them form one group, unless another block divides
    them, as into islands."""
    offload: bool = False
    """Keep the optimizer's state in host memory between updates."""

    def phases(self) -> tuple[Phase, ...]:
        return (Phase.MODULE, Phase.AFTER_UPDATE) if self.stage == 1 else self.claims

    def requirements(self) -> Needs:
        return Needs(one_evaluation=True) if self.stage == 1 else self.needs

    def splits(self) -> Split:
        return Split.STATE if self.stage == 1 or self.degree == 1 else Split.WEIGHTS

    def mesh_axes(self) -> Mapping[str, int]:
        return {} if self.degree is None else {"dp_shard": self.degree}

    def on_mesh(self, axes: Mapping[str, int]) -> Block:
        if self.degree is None and "dp_shard" in axes:
            return self.model_copy(update={"degree": axes["dp_shard"]})
        return self

    def exchange_axis(self) -> str:
        return DATA_PARALLEL if self.degree is None else "dp_shard"

    def excludes(self) -> Mapping[str, str]:
        reasons: dict[str, str] = {}
        if self.stage == 1:
            reasons[Trait.PER_RANK_STATE] = (
                "{other} keeps each rank's own state for every large tensor, which leaves nothing to shard "
                f"at stage 1 (stages 2 and 3 work, with {self.key('degree')})"
            )
            return reasons
        if self.degree is None:
            reasons[Trait.SYNCHRONIZES_SHARDS] = self._needs_replicas()
            reasons[Trait.PER_RANK_STATE] = (
                "{other} keeps each rank's own state for every large tensor, which leaves nothing to shard"
            )
        reasons[Trait.DISPATCH_MODE] = (
            "with these settings {other} replays single operations, at moments when stage "
            f"{self.stage} has freed their weights (stage 1 works)"
        )
        return reasons

    def conflict(self, other: Block) -> str | None:
        if self.degree is None and other.pace is Pace.APART and Trait.SYNCHRONIZES_SHARDS in other.traits():
            return self._needs_replicas().replace("{other}", other.name)
        return super().conflict(other)

    def _needs_replicas(self) -> str:
        return (
            "{other} works between replicas, while sharding makes all ranks one replica unless "
            f"{self.key('degree')} is set"
        )

    def describe_options(self, data_parallel_size: int) -> str:
        """Returns what ``degree`` and ``offload`` add to the description of a run."""
        replicas = data_parallel_size // (self.degree or data_parallel_size)
        text = f", in each of {replicas} replicas" if replicas > 1 else ""
        return text + (", optimizer state on the host" if self.offload else "")

    def forecast(self, costs: Costs) -> str:
        size = self.degree or costs.world_size
        costs.optimizer_state /= size
        if self.stage == 1:
            costs.send_along("dp_shard", costs.gradients * (size - 1) / size)
        else:
            from trainer.blocks.sharding.forecast import forecast

            forecast(self, costs, size)
        if self.offload and costs.on_gpu:
            largest = max((numel * nbytes for numel, nbytes in costs.trainable), default=0)
            bucket = costs.states_per_weight * max(OFFLOAD_BUCKET_BYTES, largest) / costs.shards
            costs.optimizer_state = min(costs.optimizer_state, bucket)
        return f"stage {self.stage} over {size} ranks" + self.describe_options(costs.world_size)

    def start(self, site: Site) -> Runtime:
        refuse_lazy(self.name, site.weights.items())
        if not site.mesh.splits_model:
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

            return ShardedStates(self, site)
        if site.mesh[self.exchange_axis()].size == 1:
            from trainer.blocks.sharding.runtime import OneShard

            select_modules(site.module, self.layers, self.key("layers"))
            return OneShard(self, site)
        from trainer.blocks.sharding.weights import ShardedWeights

        return ShardedWeights(self, site)
