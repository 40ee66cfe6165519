"""A 16-bit model with fp32 master weights."""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn


class MasterWeights:
    """The model's own parameters become the masters, so optimizers and other blocks need not know.

    Its modules get 16-bit stand-ins. Normalisation layers stay in fp32: they are small and sensitive.
    """

    def __init__(self, root: nn.Module, dtype: torch.dtype, kept: Collection[nn.Module]) -> None:
        sensitive = [module for module in root.modules() if "Norm" in type(module).__name__]
        spared = {param for module in kept for param in module.parameters()}
        spared.update(param for module in sensitive for param in module.parameters(recurse=False))
        self.slots = [
            (module, name, param)
            for module in root.modules()
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
            if param.dtype == torch.float32 and param not in spared
        ]
        self.halves: dict[Tensor, nn.Parameter] = {}
        for module, name, master in self.slots:
            if master not in self.halves:
                self.halves[master] = nn.Parameter(master.detach().to(dtype), master.requires_grad)
            setattr(module, name, self.halves[master])
        owners = {module for module, _, _ in self.slots}
        self.hooks = [module.register_state_dict_post_hook(_Saving(self)) for module in owners]

    def take_gradients(self, masters: Iterable[Tensor]) -> None:
        for master in masters:
            half = self.halves.get(master)
            if half is not None:
                master.grad = None if half.grad is None else half.grad.float()
                half.grad = None

    def drop_gradients(self) -> None:
        for master in self.halves:
            master.grad = None

    def refresh(self) -> None:
        if self.halves:
            torch._foreach_copy_(list(self.halves.values()), list(self.halves))

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for module, name, master in self.slots:
            setattr(module, name, master)


class _Saving:
    """Puts the masters in a state dict, so that a checkpoint loses nothing and loads without this block."""

    def __init__(self, weights: MasterWeights | None) -> None:
        self.masters = {half: master for master, half in weights.halves.items()} if weights else {}

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no masters.
        return _Saving, (None,)

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name, half in module.named_parameters(recurse=False, remove_duplicate=False):
            if half in self.masters and prefix + name in state:
                state[prefix + name] = self.masters[half].detach()
