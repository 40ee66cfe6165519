"""Stage 1: each weight has one owner, which keeps its optimizer state, updates it and broadcasts it."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.ownership import assign_owners
from trainer.blocks._common.tensors import refuse_dtensors
from trainer.blocks.sharding import Sharding
from trainer.blocks.sharding.offload import steps_tensors_independently
from trainer.blocks.sharding.runtime import ShardingRuntime
from trainer.chain import Site, Step
from trainer.chain.distributed import dtensor


class ShardedStates(ShardingRuntime):
    """Assigns entire tensors to ranks, so an optimizer that steps each tensor alone gives the same bits."""

    def __init__(self, settings: Sharding, site: Site) -> None:
        super().__init__(settings, site)
        self.owners: dict[str, int] = {}
        """Each weight's owner, by its rank in the group."""
        self.owned_by_others: set[str] = set()
        self.hidden_grads: dict[Tensor, Tensor | None] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        site = self.site
        if not site.mesh.splits_model:
            # A block that started after this one may have made DTensors.
            refuse_dtensors("sharding", site.weights.items())
        held = {name: weight for name, weight in site.weights.items() if not weight.is_meta}
        self.owners = assign_owners(held, self.group.size)
        first_in_group = site.ranks.rank - self.group.rank
        site.layout.owners.update({name: first_in_group + owner for name, owner in self.owners.items()})
        self.owned_by_others = {name for name, owner in self.owners.items() if owner != self.group.rank}
        for optimizer in optimizers:
            for name in self.owned_by_others:
                optimizer.state.pop(site.weights[name], None)
            if self.group.size > 1 and not steps_tensors_independently(optimizer):
                site.say(
                    f"sharding: each rank's {type(optimizer).__name__} sees only some gradients: right "
                    "if it steps each tensor by itself, and wrong if it takes statistics across tensors."
                )
        super().attach(optimizers)

    def before_update(self, step: Step) -> None:
        # The optimizer skips a tensor that has no gradient.
        self.hidden_grads = {
            param: param.grad for name, param in step.params.items() if name in self.owned_by_others
        }
        for param in self.hidden_grads:
            param.grad = None

    def after_update(self, step: Step) -> None:
        for param, grad in self.hidden_grads.items():
            param.grad = grad
        self.hidden_grads = {}
        for rank in range(self.group.size):
            owned = [dtensor.local(p) for name, p in step.params.items() if self.owners.get(name) == rank]
            self.group.broadcast_from_(rank, [weight for weight in owned if weight.numel()])

    def describe(self) -> str:
        text = f"stage 1, each of {self.group.size} ranks keeps the optimizer's state for its own tensors"
        return text + super().describe()
