"""What LAMB and LARS share: replacing an optimizer, and each tensor's weight decay and trust ratio."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.stacks import Stacks, is_stacked
from trainer.chain import Runtime, Site
from trainer.chain.distributed.dtensor import local_parts, whole_norms
from trainer.chain.kernels import Kernels
from trainer.chain.optimizers import OWN_DECAY, Group
from trainer.chain.patterns import select_tensors
from trainer.chain.site import all_norms

# On a CPU a chunk stays in cache between passes; on a GPU it bounds the scratch memory.
_CHUNK_VALUES = {"cpu": 1 << 18}
_ACCELERATOR_CHUNK_VALUES = 1 << 26
# On small tensors, making views of a scratch copy costs more than the arithmetic. So copies of up to this
# many values are kept between steps.
_KEPT_VALUES = 1 << 20
_GRAD, _IS_SPARSE = attrgetter("grad"), attrgetter("is_sparse")


class TensorOptions(NamedTuple):
    """How an optimizer updates one tensor, for a block that makes the update in the optimizer's place."""

    decay: float
    decoupled: bool
    """Whether the weight decay is applied to the weight, as in AdamW, and not added to the gradient."""
    adapt: bool
    """Whether a trust ratio scales the update."""


def tensor_options(param: Tensor, optimizer: Optimizer, group: Group) -> TensorOptions:
    """Returns the options for ``param`` of torch's SGD, Adam or AdamW, or of a ``LayerwiseOptimizer``."""
    if isinstance(optimizer, LayerwiseOptimizer):
        return optimizer.options_for(param, group)
    return TensorOptions(group["weight_decay"], group.get("decoupled_weight_decay", False), adapt=False)


def lamb_trust_ratios(weight_norms: Tensor, update_norms: Tensor, default: float = 1.0) -> Tensor:
    """Returns ‖w‖ / ‖r‖ for each weight w and its update r, or ``default`` where either norm is zero."""
    return torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, default)


@dataclass
class Chunk:
    """Parameters that are stepped together, ordered so that those of one shape and layout are adjacent."""

    decay: float
    adapt: bool
    fused: bool = False
    """Whether compiled kernels step them, one tensor at a time."""
    params: list[Tensor] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """How many there are of each shape and layout."""
    keeps_scratch: bool = False
    scratch: Stacks | None = None

    def grads(self) -> list[Tensor]:
        """Returns this rank's parts of the gradients, dense."""
        grads = list(map(_GRAD, self.params))
        if any(map(_IS_SPARSE, grads)):
            grads = [grad.to_dense() if grad.is_sparse else grad for grad in grads]
        return local_parts(grads)

    def copy_of_grads(self) -> Stacks:
        """Returns a scratch copy of ``grads()``, which the caller may overwrite."""
        grads = self.grads()
        copy = Stacks(grads, self.counts) if self.scratch is None else self.scratch.refilled(grads)
        self.scratch = copy if self.keeps_scratch else None
        return copy


class LayerwiseOptimizer(Optimizer):
    """Scales each tensor's update by its own trust ratio.

    Args:
        base: The optimizer that it replaces. They share their parameter groups, so schedulers keep working.
        weight_decay: For the groups that do not set their own.
        excluded: The tensors that get no weight decay.
        always_adapt: Whether excluded tensors still get a trust ratio.
    """

    decoupled_decay: ClassVar[bool]
    """Whether the weight decay bypasses the optimizer's moments."""
    site: Site | None = None
    _step_has_begun = False
    _adapted: list[Tensor]
    """The parameters that ``trust_ratios`` belong to."""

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
        self.excluded = excluded
        self.always_adapt = always_adapt
        self.trust_ratios: list[Tensor] = []

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            **{k: v for k, v in vars(self).items() if k[0] != "_" and k not in ("step", "site")},
        }

    @property
    def kernels(self) -> Kernels:
        return Kernels() if self.site is None else self.site.kernels

    def options_for(self, param: Tensor, group: Group) -> TensorOptions:
        """Returns how ``param`` is updated. A group that sets its own weight decay to zero is excluded."""
        decay = group["weight_decay"]
        group_is_excluded = decay == 0 and group.get(OWN_DECAY, self.defaults["weight_decay"] != 0)
        if param in self.excluded or group_is_excluded:
            return TensorOptions(0.0, self.decoupled_decay, self.always_adapt)
        return TensorOptions(decay, self.decoupled_decay, adapt=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.update()
        self._step_has_begun = False
        if self.site is not None and self.site.layout.staged:
            self._add_ratios_of_other_stages(self.site)
        if self.site is not None and self.site.layout.owners:
            self._all_gather_ratios(self.site)
        return loss

    @torch.no_grad()
    def update(self) -> None:
        """Steps the parameters that have gradients. A closure may call it to make a part of its step."""
        if not self._step_has_begun:
            self.trust_ratios, self._adapted, self._step_has_begun = [], [], True
        for number, group in enumerate(self.param_groups):
            for chunk in self._chunks(number, group):
                self._update(group, chunk)
                if chunk.adapt:
                    self._adapted += chunk.params

    def _add_ratios_of_other_stages(self, site: Site) -> None:
        """Gives every stage of a pipeline the trust ratios of the whole model. Unused entries hold -1."""
        ratios = all_norms(site, self._adapted, torch.cat(self.trust_ratios or [torch.zeros(0)]))
        self.trust_ratios = [ratios.where(ratios > 0, -1)]

    def _all_gather_ratios(self, site: Site) -> None:
        """Collects the trust ratios when each rank has stepped other tensors. Unused entries hold -1."""
        own = torch.full((len(site.weights),), -1.0, device=site.device)
        if self.trust_ratios:
            ratios = torch.cat(self.trust_ratios)
            own[: len(ratios)] = ratios
        self.trust_ratios = [site.ranks.all_gather(own).view(-1)]

    def norm_pairs(self, chunk: Chunk, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """Turns two norms of this rank's shard of each parameter into those of the unsharded tensors."""
        both = torch.stack([first, second])
        if self.site is not None:
            both = whole_norms(both, chunk.params, self.site.ranks)
        return both[0], both[1]

    def _chunks(self, number: int, group: Group) -> list[Chunk]:
        """Returns the chunks of the group with this ``number``.

        Making them takes a quarter of a step on small tensors, so they are cached until the tensors change.
        """
        params = [param for param in group["params"] if param.grad is not None]
        identities = list(map(id, params)), list(map(Tensor.data_ptr, params))
        key = identities, group["weight_decay"], group.get(OWN_DECAY), self.kernels.compiler is None
        # A copy of the optimizer starts without this attribute.
        cache = vars(self).setdefault("_kept_chunks", {})
        if number not in cache or cache[number][0] != key:
            chunks = list(self._make_chunks(params, group))
            room = _KEPT_VALUES // len(self.param_groups)
            for chunk in chunks:
                if chunk.params[0].is_cpu and is_stacked(chunk.params[0]):
                    room -= sum(map(Tensor.numel, chunk.params))
                    chunk.keeps_scratch = room >= 0
            cache[number] = key, chunks
        return cache[number][1]

    def _make_chunks(self, params: list[Tensor], group: Group) -> Iterator[Chunk]:
        """Divides ``params`` into chunks, in the same way on all ranks, whatever their shards' sizes."""
        runs: dict[Any, list[Tensor]] = {}
        for p in params:
            key = p.shape, p.stride(), p.dtype, p.device, p in self.excluded, getattr(p, "placements", None)
            runs.setdefault(key, []).append(p)
        kinds: dict[Any, list[list[Tensor]]] = {}
        for run in runs.values():
            first = run[0]
            options = self.options_for(first, group)
            kind = options, first.device, self.kernels.takes(first), first.dtype, is_stacked(first)
            kinds.setdefault(kind, []).append(run)
        for (options, device, fused, *_), of_kind in kinds.items():
            limit = _CHUNK_VALUES.get(device.type, _ACCELERATOR_CHUNK_VALUES)
            if fused:
                # Compiled kernels have no scratch copy to keep in the cache.
                limit = _ACCELERATOR_CHUNK_VALUES
            chunk, room = Chunk(options.decay, options.adapt, fused), limit
            for run in of_kind:
                size = max(1, run[0].numel())
                while run:
                    count = min(len(run), math.ceil(room / size))
                    chunk.params += run[:count]
                    chunk.counts.append(count)
                    run = run[count:]
                    room -= count * size
                    if room <= 0:
                        yield chunk
                        chunk, room = Chunk(options.decay, options.adapt, fused), limit
            if chunk.params:
                yield chunk

    def _update(self, group: Group, chunk: Chunk) -> None:
        """Steps the parameters of ``chunk``, and appends their ratios to ``trust_ratios``."""
        raise NotImplementedError


class _Settings(Protocol):
    """What the runtime reads of the ``lamb`` and ``lars`` blocks."""

    name: ClassVar[str]
    weight_decay: float
    exclude_from_weight_decay: tuple[str, ...]

    def key(self, setting: str) -> str: ...


class LayerwiseRuntime(Runtime):
    """The runtime of a block that puts a ``LayerwiseOptimizer`` in place."""

    def __init__(self, settings: _Settings, site: Site, optimizer: Callable[..., LayerwiseOptimizer]) -> None:
        self.settings = settings
        self.site = site
        self.optimizer_class = optimizer
        key = settings.key("exclude_from_weight_decay")
        names = select_tensors(site.module, settings.exclude_from_weight_decay, key)
        self.excluded = {weight for name, weight in site.weights.items() if name in names}
        self.optimizers: list[LayerwiseOptimizer] = []

    def replace_optimizer(self, optimizer: Optimizer) -> Optimizer:
        decay = optimizer.defaults["weight_decay"]
        parameter = inspect.signature(type(optimizer)).parameters.get("weight_decay")
        if parameter is not None and decay not in (parameter.default, self.settings.weight_decay):
            self.site.say(
                f"{self.settings.name} replaces the optimizer's weight_decay={decay:g} with its own, "
                f"{self.settings.weight_decay:g}. To keep yours, set {self.settings.key('weight_decay')}."
            )
        replacement = self.optimizer_class(optimizer, self.settings, self.excluded)
        replacement.site = self.site
        self.optimizers.append(replacement)
        return replacement

    def describe(self) -> str:
        excluded = f", {len(self.excluded)} tensors excluded" if self.excluded else ""
        return f"layer-wise learning rates, weight decay {self.settings.weight_decay:g}{excluded}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        chunks = [chunk for optimizer in self.optimizers for chunk in optimizer.trust_ratios]
        if not chunks:
            return {}
        ratios = torch.cat([chunk.to(self.site.device) for chunk in chunks])
        ratios = ratios[ratios != -1]
        if not len(ratios):
            return {}
        return {
            "trust_ratio_min": ratios.min(),
            "trust_ratio_mean": ratios.mean(),
            "trust_ratio_max": ratios.max(),
        }
