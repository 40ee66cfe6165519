"""Holds pruned weights at zero, through every update and average."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.rewriting import Rewrite, RewritingRuntime, Switch, Target
from trainer.blocks.asp import Asp
from trainer.blocks.asp.masks import magnitude_mask, targets_of
from trainer.chain import Site, Step
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State


class _MaskInForward(Rewrite):
    """Masks a weight at each use, as long as it holds no zeros of its own."""

    def __init__(self, switch: Switch, settings: Asp) -> None:
        super().__init__(switch, settings.key("m"), settings.m)
        self.n = settings.n
        self.is_pruned = False

    @property
    def is_on(self) -> bool:
        return self.switch.on and not self.is_pruned

    def weight(self, weight: Tensor, base: Tensor) -> Tensor:
        return weight * magnitude_mask(base, self.n, self.group)


class AspRuntime(RewritingRuntime):
    """A trained weight gets a fixed mask at ``begin_step``, and is zeroed in place from then on.

    Other weights do not change, and are masked in the forward pass: frozen ones, those under an adapter, and
    all of them in an evaluation before ``begin_step``.
    """

    def __init__(self, settings: Asp, site: Site) -> None:
        targets, misfits = targets_of(site.module, settings)
        super().__init__(site, settings.begin_step)
        self.announce(misfits)
        self.settings, self.count = settings, len(targets)
        names = {weight: name for name, weight in site.weights.items()}
        self.users: dict[str, list[tuple[Target, _MaskInForward]]] = {}
        """For each weight without an adapter, the layers that share it."""
        for target in targets:
            rewrite = _MaskInForward(self.switch, settings)
            self.install(target, rewrite)
            name = names.get(getattr(target.owner, target.attribute))
            if name is not None and not target.has_adapter:
                self.users.setdefault(name, []).append((target, rewrite))
        self.masks: dict[str, Tensor] = {}

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        super().attach(optimizers)
        self.replicas = self.site.mesh[tuple(self.site.layout.apart)]
        """The ranks that hold the same part of models that train apart."""

    def transform(self, step: Step) -> None:
        for name, param in step.params.items():
            if name in self.users and name not in self.masks and step.index >= self.begin_step:
                self._keep(name, self._choose(name, param))
            if name in self.masks and param.grad is not None:
                dtensor.local(param.grad).mul_(dtensor.local(self.masks[name]))

    def _choose(self, name: str, param: Tensor) -> Tensor:
        """Chooses from the whole weight, because a shard may end inside a group."""
        target, _ = self.users[name][0]
        whole = dtensor.unsharded(param.detach()) if dtensor.is_distributed(param) else param
        mask = target.oriented(magnitude_mask(target.oriented(whole), self.settings.n, self.settings.m))
        mask = dtensor.distribute_like(mask, param)
        # The mean of replicas with different masks would be dense.
        self.replicas.broadcast_([dtensor.local(mask)])
        return mask

    def _keep(self, name: str, mask: Tensor) -> None:
        self.masks[name] = mask
        for _, rewrite in self.users[name]:
            rewrite.is_pruned = True

    def weights_changed(self) -> None:
        for name, mask in self.masks.items():
            dtensor.local(self.site.weights[name]).mul_(dtensor.local(mask))

    def describe(self) -> str:
        return self.settings.summary(self.count)

    def state_dict(self) -> State:
        return {**super().state_dict(), "masks": dict(self.masks)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        for name, mask in state.get("masks", {}).items():
            self._keep(name, mask.to(self.site.device))
