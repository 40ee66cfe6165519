"""What LAMB and LARS share: taking over an optimizer's groups, and which tensors decay and adapt."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import Runtime, Site
from trainer.chain.optimizers import OWN_DECAY, Group
from trainer.chain.patterns import select_tensors
from trainer.chain.shards import local, whole_norms

# On a CPU a chunk stays in cache between passes; on a GPU it bounds the scratch memory.
_CHUNK_VALUES = {"cpu": 1 << 18}
_ACCELERATOR_CHUNK_VALUES = 1 << 26


class LayerwiseOptimizer(Optimizer):
    """Steps each tensor by its own trust ratio. Shares the groups of the optimizer that it replaces."""

    site: Site | None = None

    def __init__(
        self, base: Optimizer, weight_decay: float, excluded: set[Tensor], always_adapt: bool
    ) -> None:
        for group in base.param_groups:
            group.setdefault(OWN_DECAY, group["weight_decay"] != base.defaults["weight_decay"])
            if not group[OWN_DECAY]:
                group["weight_decay"] = weight_decay
        super().__init__(base.param_groups, {**base.defaults, "weight_decay": weight_decay})
        for hooks in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            setattr(self, hooks, getattr(base, hooks))
        self.excluded, self.always_adapt = excluded, always_adapt
        self.trust_ratios: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{k: v for k, v in vars(self).items() if k[0] != "_" and k not in ("step", "site")},
        }

    def treatment(self, param: Tensor, group: Group) -> tuple[float, bool]:
        """The tensor's decay, and whether it adapts. A group's own zero decay counts as an exclusion."""
        decay = group["weight_decay"]
        if param in self.excluded or (
            decay == 0 and group.get(OWN_DECAY, self.defaults["weight_decay"] != 0)
        ):
            return 0.0, self.always_adapt
        return decay, True

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.trust_ratios = []
        with torch.no_grad():
            for group in self.param_groups:
                for params, (decay, adapt) in self._chunks(group):
                    grads = [p.grad.to_dense() if p.grad.is_sparse else local(p.grad) for p in params]
                    self._update(group, params, grads, decay, adapt)
        if self.site is not None and self.site.layout.owners:
            self._share_ratios(self.site)
        return loss

    def _share_ratios(self, site: Site) -> None:
        """Each rank has stepped other tensors. Places that none filled hold -1."""
        own = torch.full((len(site.weights),), -1.0, device=site.device)
        if self.trust_ratios:
            ratios = torch.cat(self.trust_ratios)
            own[: len(ratios)] = ratios
        self.trust_ratios = [site.ranks.gather(own).view(-1)]

    def norm_pairs(
        self, params: list[Tensor], first: list[Tensor], second: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The norms of two whole tensors for each of ``params``, given this rank's parts."""
        both = torch.stack([norms(first), norms(second)])
        both = both if self.site is None else whole_norms(both, params, self.site.ranks)
        return both[0], both[1]

    def _chunks(self, group: Group) -> Iterator[tuple[list[Any], tuple[float, bool]]]:
        kinds: dict[Any, list[Tensor]] = {}
        for param in group["params"]:
            if param.grad is not None:
                kinds.setdefault((self.treatment(param, group), param.device, param.dtype), []).append(param)
        for (treatment, device, _), params in kinds.items():
            limit, start, size = _CHUNK_VALUES.get(device.type, _ACCELERATOR_CHUNK_VALUES), 0, 0
            for end, param in enumerate(params, 1):
                size += param.numel()
                if size >= limit or end == len(params):
                    yield params[start:end], treatment
                    start, size = end, 0

    def _update(
        self, group: Group, params: list[Tensor], grads: list[Tensor], decay: float, adapt: bool
    ) -> None:
        raise NotImplementedError


def norms(tensors: list[Tensor]) -> Tensor:
    wide = torch.float32 if tensors[0].dtype.itemsize < 4 else None
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=wide))


class Replacing(Runtime):
    """The runtime of a block that puts a ``LayerwiseOptimizer`` in place."""

    def __init__(self, settings: Any, site: Site, optimizer: Callable[..., LayerwiseOptimizer]) -> None:
        self.settings, self.site, self.build = settings, site, optimizer
        key = settings.key("exclude_from_weight_decay")
        names = select_tensors(site.module, settings.exclude_from_weight_decay, key)
        self.excluded = {weight for name, weight in site.weights.items() if name in names}
        self.optimizers: list[LayerwiseOptimizer] = []

    def replace_optimizer(self, optimizer: Optimizer) -> Optimizer:
        decay = optimizer.defaults["weight_decay"]
        unset = inspect.signature(type(optimizer)).parameters.get("weight_decay")
        if unset is not None and decay not in (unset.default, self.settings.weight_decay):
            self.site.say(
                f"{self.settings.name} replaces the optimizer's weight_decay={decay:g} with its own, "
                f"{self.settings.weight_decay:g}. To keep yours, set {self.settings.key('weight_decay')}."
            )
        self.optimizers.append(self.build(optimizer, self.settings, self.excluded))
        self.optimizers[-1].site = self.site
        return self.optimizers[-1]

    def describe(self) -> str:
        excluded = f", {len(self.excluded)} tensors excluded" if self.excluded else ""
        return f"layer-wise rates, weight decay {self.settings.weight_decay:g}{excluded}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        chunks = [chunk for optimizer in self.optimizers for chunk in optimizer.trust_ratios]
        ratios = torch.cat([chunk.to(self.site.device) for chunk in chunks or [torch.empty(0)]])
        ratios = ratios[ratios != -1]
        if not len(ratios):
            return {}
        return {
            "trust_ratio_min": ratios.min(),
            "trust_ratio_mean": ratios.mean(),
            "trust_ratio_max": ratios.max(),
        }
