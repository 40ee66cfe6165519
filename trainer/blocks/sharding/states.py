"""Stage 1: each weight has one owner, which keeps its optimizer state, updates it and broadcasts it."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.ownership import assign_owners
from trainer.blocks._common.tensors import refuse_dtensors
from trainer.chain import Runtime, Site, Step


class ShardedStates(Runtime):
    """Assigns entire tensors to ranks, so an optimizer that steps each tensor alone gives the same bits."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.owners = site.layout.owners
        self.owned_by_others: set[str] = set()
        self.hidden_grads: dict[Tensor, Tensor | None] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        site = self.site
        # A block that started after this one may have split the model.
        refuse_dtensors("sharding", site.weights.items())
        self.owners.update(assign_owners(site.weights, site.ranks.size))
        self.owned_by_others = {name for name, owner in self.owners.items() if owner != site.ranks.rank}
        for optimizer in optimizers:
            for name in self.owned_by_others:
                optimizer.state.pop(site.weights[name], None)
            is_known = type(optimizer).__module__.startswith(("torch.optim.", "trainer."))
            if site.ranks.size > 1 and not is_known:
                site.say(
                    f"sharding: each rank's {type(optimizer).__name__} sees only some gradients: right "
                    "if it steps each tensor by itself, and wrong if it takes statistics across tensors."
                )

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
        ranks = self.site.ranks
        for rank in range(ranks.size):
            owned = [p for name, p in step.params.items() if self.owners.get(name) == rank and p.numel()]
            ranks.broadcast_from_(rank, owned)

    def describe(self) -> str:
        return (
            f"stage 1, each of {self.site.ranks.size} ranks keeps the optimizer's state for its own tensors"
        )
