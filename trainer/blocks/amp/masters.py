"""A 16-bit model with fp32 master weights."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.chain.shards import is_distributed


class MasterWeights:
    """The model's own parameters become the masters, so optimizers and other blocks need not know.

    Its modules get 16-bit stand-ins. What the user's code does to one, such as clamping or thawing it,
    reaches its master.
    """

    def __init__(self, root: nn.Module, dtype: torch.dtype, kept: Collection[nn.Module]) -> None:
        # A weight that is split over the ranks is a master already: it is cast as it is gathered.
        chosen = {param for param in narrowed(root, kept).values() if not is_distributed(param)}
        self.slots = [
            (module, name, param)
            for module in root.modules()
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
            if param in chosen
        ]
        self.halves: dict[Tensor, nn.Parameter] = {}
        for module, name, master in self.slots:
            if master not in self.halves:
                self.halves[master] = nn.Parameter(master.detach().to(dtype), master.requires_grad)
                vars(self.halves[master]).update(vars(master))
            setattr(module, name, self.halves[master])
        self.masters: dict[Tensor, Tensor] = {half: master for master, half in self.halves.items()}
        self.trainable = {master: master.requires_grad for master in self.halves}
        self.checksums = dict(zip(self.halves, _checksums(self.halves.values()), strict=True))
        self.updating = False
        owners = {module for module, _, _ in self.slots}
        self.hooks = [module.register_state_dict_post_hook(_Saving(self)) for module in owners]
        self.hooks += [module.register_load_state_dict_pre_hook(_Loading(self)) for module in owners]

    def follow_freezing(self, optimizers: Sequence[Optimizer]) -> None:
        """Keeps each pair frozen or thawed together, and keeps stand-ins out of groups that were added."""
        for master, half in self.halves.items():
            if master.requires_grad != half.requires_grad:
                self.trainable[master] = not self.trainable[master]
                master.requires_grad = half.requires_grad = self.trainable[master]
            self.trainable[master] = master.requires_grad
        for optimizer in optimizers:
            groups = [group["params"] for group in optimizer.param_groups]
            if any(param in self.masters for params in groups for param in params):
                held = {param for params in groups for param in params}
                for params in groups:
                    params[:] = [self.masters.get(p, p) for p in params if self.masters.get(p) not in held]

    @torch.no_grad()
    def take_edits(self, masters: Iterable[Tensor] | None = None) -> None:
        """Copies what was written to stand-ins. Checksums find it, since ``.data`` leaves no other sign."""
        chosen = list(self.halves if masters is None else masters)
        if not chosen or self.updating:
            return
        now = _checksums(self.halves[master] for master in chosen)
        edited = torch.stack(now) != torch.stack([self.checksums[master] for master in chosen])
        for position in edited.nonzero().view(-1).tolist():
            master, half = chosen[position], self.halves[chosen[position]]
            master.copy_(torch.where(half != master.to(half.dtype), half, master))
            self.checksums[master] = now[position]

    def begin_update(self, masters: Iterable[Tensor]) -> None:
        """Until ``refresh``, the modules hold the masters, so that hooks find the gradients that count."""
        self.take_edits()
        for master in masters:
            half = self.halves.get(master)
            if half is not None:
                master.grad = None if half.grad is None else half.grad.float()
                half.grad = None
        for module, name, master in self.slots:
            module._parameters[name] = master
        self.updating = True

    @torch.no_grad()
    def refresh(self) -> None:
        if self.updating:
            for module, name, master in self.slots:
                module._parameters[name], master.grad = self.halves[master], None
            self.updating = False
        if self.halves:
            torch._foreach_copy_(list(self.halves.values()), list(self.halves))
            self.checksums = dict(zip(self.halves, _checksums(self.halves.values()), strict=True))

    def close(self) -> None:
        self.take_edits()
        self.follow_freezing(())
        for hook in self.hooks:
            hook.remove()
        for module, name, master in self.slots:
            setattr(module, name, master)


def narrowed(root: nn.Module, kept: Collection[nn.Module]) -> dict[str, Tensor]:
    """The weights of which the model gets a 16-bit copy."""
    sensitive = [module for module in root.modules() if _stays_wide(module)]
    spared = {param for module in kept for param in module.parameters()}
    spared.update(param for module in sensitive for param in module.parameters(recurse=False))
    return {name: p for name, p in root.named_parameters() if p.dtype == torch.float32 and p not in spared}


def _stays_wide(module: nn.Module) -> bool:
    """Normalisation is small and sensitive, and torch cannot add sparse gradients in 16 bits."""
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return module.sparse
    return any("Norm" in cls.__name__ for cls in type(module).__mro__)


def _checksums(halves: Iterable[Tensor]) -> list[Tensor]:
    return [half.detach().view(torch.int16).sum(dtype=torch.int32) for half in halves]


class _Hook:
    def __init__(self, weights: MasterWeights | None) -> None:
        self.weights = weights

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no masters.
        return type(self), (None,)

    def _masters(self, module: nn.Module, state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
        masters = self.weights.masters if self.weights else {}
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        return {
            prefix + name: masters[half] for name, half in own if half in masters and prefix + name in state
        }


class _Saving(_Hook):
    """Puts the masters in a state dict, so that a checkpoint loses nothing and loads without this block."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        masters = self._masters(module, state, prefix)
        if self.weights:
            self.weights.take_edits(masters.values())
        state.update({key: master.detach() for key, master in masters.items()})


class _Loading(_Hook):
    """Gives the masters a loaded state dict at its full precision."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, master in self._masters(module, state, prefix).items():
            if state[key].shape == master.shape:
                master.detach().copy_(state[key])
