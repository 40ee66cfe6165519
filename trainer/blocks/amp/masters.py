"""A 16-bit model with fp32 master weights."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.optim import Optimizer

from trainer.chain import Refused, Site
from trainer.chain.checksums import checksums
from trainer.chain.distributed.dtensor import is_distributed


class MasterWeights:
    """The model's own parameters are the masters, so optimizers, callbacks and other blocks need not know.

    Between ``begin_compute`` and ``end_compute`` the modules hold 16-bit copies instead. Whatever is done to
    a copy or to its gradient in that time is then applied to its master.
    """

    def __init__(
        self, site: Site, dtype: torch.dtype, kept: Collection[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        self.site, self.dtype, self.optimizers = site, dtype, optimizers
        # A weight that is split over the ranks is a master already: it is cast as it is gathered.
        self.pairs = [
            _Pair(name, param, dtype)
            for name, param in narrowed(site.module, kept).items()
            if not is_distributed(param)
        ]
        self.halves: dict[Tensor, Tensor] = {pair.master: pair.half for pair in self.pairs}
        self.masters: dict[Tensor, Tensor] = {pair.half: pair.master for pair in self.pairs}
        self.computing = self.warned = False
        self.checksums = checksums([])
        self.slots: list[tuple[nn.Module, str]] = []
        owners = [m for m in site.module.modules() if any(p in self.halves for p in m.parameters(False))]
        # cuDNN moves a recurrent layer's weights into one buffer of its own.
        self.flattened = {p for m in owners if isinstance(m, nn.RNNBase) for p in m.parameters(False)}
        self.hooks = [module.register_state_dict_post_hook(_Saving(self)) for module in owners]
        self.hooks += [module.register_load_state_dict_pre_hook(_Loading(self)) for module in owners]

    @torch.no_grad()
    def begin_compute(self) -> None:
        """Puts fresh 16-bit copies in the modules, unless they are there already."""
        for pair in self.pairs:
            pair.share_gradient()
        if self.computing or not self.pairs:
            return
        for pair in self.pairs:
            pair.follow_master()
        # A write to a master through .data leaves no sign, so all are copied. Going through .data here keeps
        # a graph valid that was built before.
        torch._foreach_copy_([half.data for half in self.masters], list(self.halves))
        self.checksums = checksums(list(self.masters))
        self.slots = self._exchange(self.halves)
        self.computing = True

    @torch.no_grad()
    def end_compute(self) -> None:
        """Puts the masters back, with the gradients and with what was written to the copies."""
        if self.computing:
            self.computing = False
            self._exchange(self.masters)
            self._widen_replacements()
            self._put_masters_in_optimizers()
            self._take_writes()
        for pair in self.pairs:
            pair.share_gradient()

    def begin_update(self, params: Iterable[Tensor]) -> None:
        """Gives ``params`` their gradients in fp32."""
        self.end_compute()
        chosen = set(params)
        for pair in self.pairs:
            if pair.master in chosen:
                pair.widen_gradient()

    def _take_writes(self) -> None:
        """Finds the written copies by checksum, since ``.data`` leaves no other sign, in one device read."""
        changed = checksums(list(self.masters)) != self.checksums
        for pair, written in zip(self.pairs, changed.tolist(), strict=True):
            if pair.half.dtype != self.dtype and self.site.ranks.size > 1:
                # DDP would no longer hear of this weight's gradients.
                raise Refused(
                    f"{pair.name}.data was given the type {pair.half.dtype} inside a step, where "
                    f"amp.master_weights stores it as {self.dtype}. Write with .data.copy_(), or name its "
                    "module in amp.keep_fp32."
                )
            if written:
                pair.take_values()
                self._warn_of_rounding(pair.name)
            if pair.half.data_ptr() != pair.address and pair.master not in self.flattened:
                pair.own_memory()
            pair.take_freezing()

    @torch.no_grad()
    def take_writes_to(self, masters: Collection[Tensor]) -> None:
        """Brings some masters up to date in the middle of a step, without a device read."""
        for place, pair in enumerate(self.pairs):
            if pair.master in masters and pair.half.shape == pair.master.shape:
                changed = checksums([pair.half])[0] != self.checksums[place]
                pair.master.data.copy_(torch.where(changed, pair.merged(), pair.master))

    def _warn_of_rounding(self, name: str) -> None:
        if not self.warned:
            self.warned = True
            self.site.say(
                f"amp.master_weights: {name} is written to inside a step, where it has 16 bits, so a small "
                "change is lost to rounding. Write between steps, or name its module in amp.keep_fp32."
            )

    def _exchange(self, others: dict[Tensor, Tensor]) -> list[tuple[nn.Module, str]]:
        """Looks at every module anew, because a hook may have tied, renamed or replaced parameters."""
        slots = []
        for module in self.site.module.modules():
            table: Any = module._parameters
            for name, param in list(table.items()):
                if param in others:
                    table[name] = others[param]
                    slots.append((module, name))
        return slots

    def _widen_replacements(self) -> None:
        """A new parameter that a step made from a 16-bit copy would stay in 16 bits for good."""
        for module, name in self.slots:
            param = getattr(module, name, None)
            if isinstance(param, nn.Parameter) and param.dtype == self.dtype:
                grad, param.grad = param.grad, None
                param.data = param.data.float()
                param.grad = None if grad is None else grad.float()

    def _put_masters_in_optimizers(self) -> None:
        """A parameter group that was added inside a step holds copies."""
        for optimizer in self.optimizers:
            groups = [group["params"] for group in optimizer.param_groups]
            if any(param in self.masters for params in groups for param in params):
                held = {param for params in groups for param in params}
                for params in groups:
                    params[:] = [self.masters.get(p, p) for p in params if self.masters.get(p) not in held]

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.end_compute()
        for pair in self.pairs:
            pair.widen_gradient()
            pair.master.grad_dtype = pair.master.dtype


class _Pair:
    """A master and its 16-bit copy. Until an update they share one 16-bit gradient."""

    def __init__(self, name: str, master: Any, dtype: torch.dtype) -> None:
        self.name, self.master, self.dtype = name, master, dtype
        self.half: Any = nn.Parameter(master.detach().to(dtype), master.requires_grad)
        vars(self.half).update(vars(master))
        master.grad_dtype = None  # Lets an fp32 parameter hold a 16-bit gradient.
        self.address, self.trainable = self.half.data_ptr(), master.requires_grad
        self.gradient: Tensor | None = None
        self.relays_hooks = False

    def follow_master(self) -> None:
        master, half = self.master, self.half
        if half.shape != master.shape or half.dtype != self.dtype:
            half.data = master.detach().to(self.dtype)
            self.address = half.data_ptr()
        self.trainable = half.requires_grad = master.requires_grad
        has_hooks = master._backward_hooks or master._post_accumulate_grad_hooks
        if has_hooks and self.trainable and not self.relays_hooks:
            self.relays_hooks = True
            half.register_hook(partial(_run_gradient_hooks, master))
            half.register_post_accumulate_grad_hook(self._run_accumulation_hooks)

    def _run_accumulation_hooks(self, _: Tensor) -> None:
        self.share_gradient()
        for hook in list((self.master._post_accumulate_grad_hooks or {}).values()):
            hook(self.master)
        self.share_gradient()

    def share_gradient(self) -> None:
        """Follows whichever of the two was given another gradient, or none."""
        grad = self.half.grad if self.master.grad is self.gradient else self.master.grad
        if grad is not None and grad.shape != self.half.shape:
            grad = None  # It is from before the weight was given another shape.
        if grad is not None:
            grad = grad.to(self.dtype)
        if self.half.grad is not grad:
            self.half.grad = grad
        if self.master.grad is not grad:
            self.master.grad = grad
        self.gradient = grad

    def widen_gradient(self) -> None:
        if self.gradient is not None:
            self.master.grad = self.gradient.to(self.master.dtype)
            self.half.grad = self.gradient = None

    def merged(self) -> Tensor:
        """The copy's values where they differ from the master's. The others keep their precision."""
        return torch.where(self.half != self.master.to(self.half.dtype), self.half, self.master)

    def take_values(self) -> None:
        master, half = self.master, self.half
        if half.shape == master.shape:
            master.data.copy_(self.merged())
        else:
            master.data = half.detach().to(master.dtype, copy=True)

    def own_memory(self) -> None:
        """After ``a.data = b.data``, refreshing one copy would overwrite the other."""
        self.half.data = self.half.detach().clone()
        self.address = self.half.data_ptr()

    def take_freezing(self) -> None:
        if self.half.requires_grad != self.trainable:
            self.trainable = self.master.requires_grad = self.half.requires_grad


def _run_gradient_hooks(master: Tensor, grad: Tensor) -> Tensor:
    """Autograd never reaches a master, so the hooks that were registered on it run on its copy."""
    wide = grad.to(master.dtype)
    for hook in list((master._backward_hooks or {}).values()):
        result = hook(wide)
        wide = wide if result is None else result
    return wide.to(grad.dtype)


def narrowed(root: nn.Module, kept: Collection[nn.Module]) -> dict[str, Tensor]:
    """The weights of which the model gets a 16-bit copy."""
    spared = {param for module in kept for param in module.parameters()}
    for module in root.modules():
        spared.update(_sensitive_weights(module))
    return {name: p for name, p in root.named_parameters() if p.dtype == torch.float32 and p not in spared}


def _sensitive_weights(module: nn.Module) -> Iterable[nn.Parameter]:
    """Those of a module's weights that stay in fp32."""
    if isinstance(module, ParametrizationList):
        # The weight is computed from these, with fp32 buffers or with operations that fail in 16 bits.
        return module.parameters()
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
        # torch cannot add sparse gradients in 16 bits, and max_norm writes to the weight in every step.
        return module.parameters(recurse=False)
    if any("Norm" in cls.__name__ for cls in type(module).__mro__):
        return module.parameters(recurse=False)
    hooks = module._forward_pre_hooks.values()
    if any(isinstance(hook, SpectralNorm | WeightNorm | BasePruningMethod) for hook in hooks):
        # torch's older parametrizations keep their parameters in the module itself.
        own = module.named_parameters(recurse=False)
        return [param for name, param in own if name.endswith(("_orig", "_g", "_v"))]
    return ()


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
    """Puts the masters in a state dict that is taken inside a step, so that it loses nothing."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        masters = self._masters(module, state, prefix)
        if self.weights and masters:
            self.weights.take_writes_to(set(masters.values()))
        state.update({key: master.detach() for key, master in masters.items()})


class _Loading(_Hook):
    """Gives the masters a state dict that is loaded inside a step at its full precision."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, master in self._masters(module, state, prefix).items():
            if state[key].shape == master.shape:
                master.detach().copy_(state[key])
