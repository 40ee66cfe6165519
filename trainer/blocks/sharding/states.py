"""Stage 1: each weight has one owner, which keeps its optimizer state, updates it and sends it round."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.ownership import assign_owners
from trainer.chain import Runtime, Site, Step


class ShardedStates(Runtime):
    """Whole tensors are dealt out, so any rule that steps each tensor by itself gives the same bits."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.owners = site.layout.owners
        self.elsewhere: set[str] = set()
        self.set_aside: dict[Tensor, Tensor | None] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        site = self.site
        self.owners.update(assign_owners(site.weights, site.ranks.size))
        self.elsewhere = {name for name, owner in self.owners.items() if owner != site.ranks.rank}
        for optimizer in optimizers:
            for name in self.elsewhere:
                optimizer.state.pop(site.weights[name], None)
            if site.ranks.size > 1 and not type(optimizer).__module__.startswith(
                ("torch.optim.", "trainer.")
            ):
                site.say(
                    f"sharding: each rank's {type(optimizer).__name__} sees only some gradients: right "
                    "if it steps each tensor by itself, and wrong if it takes statistics across tensors."
                )

    def before_update(self, step: Step) -> None:
        self.set_aside = {param: param.grad for name, param in step.params.items() if name in self.elsewhere}
        for param in self.set_aside:
            param.grad = None

    def after_update(self, step: Step) -> None:
        for param, grad in self.set_aside.items():
            param.grad = grad
        self.set_aside = {}
        ranks = self.site.ranks
        for rank in range(ranks.size):
            owned = [p for name, p in step.params.items() if self.owners.get(name) == rank and p.numel()]
            ranks.broadcast_from_(rank, owned)

    def describe(self) -> str:
        return (
            f"stage 1, each of {self.site.ranks.size} ranks keeps the optimizer's state for its own tensors"
        )
