"""A 16-bit model with fp32 master weights."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks.amp.selection import low_precision_weights
from trainer.chain import Refused, Site
from trainer.chain.checksums import checksums
from trainer.chain.distributed.dtensor import is_distributed


class MasterWeights:
    """The model's own parameters are the masters, so optimizers, callbacks and other blocks need not know.

    Between ``begin_compute`` and ``end_compute`` the modules hold 16-bit copies instead. Whatever is done to
    a copy or to its gradient in that time is then applied to its master. A weight that is frozen at the start
    has a copy only while it is thawed; until then autocast casts it where it is used.

    Args:
        site: Where the block runs.
        dtype: The dtype of the copies.
        kept: The modules that stay in fp32.
        optimizers: The final optimizers.
    """

    def __init__(
        self, site: Site, dtype: torch.dtype, kept: Collection[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        self.site = site
        self.dtype = dtype
        self.optimizers = optimizers
        # A sharded weight needs no copy, because it is cast as it is all-gathered.
        weights = {
            name: param
            for name, param in low_precision_weights(site.module, kept).items()
            if not is_distributed(param) and not param.is_meta
        }
        self.frozen_at_start = {name: param for name, param in weights.items() if not param.requires_grad}
        self._set_pairs([_Pair(name, param, dtype) for name, param in weights.items() if param.requires_grad])
        self.computing = False
        """Whether the modules hold the copies."""
        self.warned = False
        self.checksums = checksums([])
        """The checksums of the copies when they were put in the modules."""
        self.slots: list[tuple[nn.Module, str]] = []
        """Where the copies were put: each module with the attribute name."""
        chosen = set(weights.values())
        owners = [m for m in site.module.modules() if any(p in chosen for p in m.parameters(False))]
        # cuDNN moves a recurrent layer's weights into one buffer of its own.
        self.flattened = {p for m in owners if isinstance(m, nn.RNNBase) for p in m.parameters(False)}
        self.hooks = [module.register_state_dict_post_hook(_StateDictHook(self)) for module in owners]
        self.hooks += [
            module.register_load_state_dict_pre_hook(_LoadStateDictHook(self)) for module in owners
        ]
        # Autocast leaves a lookup in its table's type, which would turn the activations after it to fp32.
        frozen = set(self.frozen_at_start.values())
        tables = [m for m in owners if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.weight in frozen]
        self.hooks += [table.register_forward_hook(_CastLookup(self)) for table in tables]

    def _set_pairs(self, pairs: list["_Pair"]) -> None:
        self.pairs = pairs
        self.halves: dict[Tensor, Tensor] = {pair.master: pair.half for pair in pairs}
        self.masters: dict[Tensor, Tensor] = {pair.half: pair.master for pair in pairs}

    def _follow_thawing(self) -> None:
        """Makes a copy of each weight that has thawed, and frees it again if the weight is frozen anew."""
        frozen = self.frozen_at_start
        if all(param.requires_grad == (param in self.halves) for param in frozen.values()):
            return
        pairs = []
        for pair in self.pairs:
            if pair.name in frozen and not pair.master.requires_grad:
                pair.release()
            else:
                pairs.append(pair)
        thawed = {name: p for name, p in frozen.items() if p.requires_grad and p not in self.halves}
        self._set_pairs(pairs + [_Pair(name, param, self.dtype) for name, param in thawed.items()])

    @torch.no_grad()
    def begin_compute(self) -> None:
        """Puts fresh 16-bit copies in the modules, unless they are there already."""
        if not self.computing:
            self._follow_thawing()
        for pair in self.pairs:
            pair.share_gradient()
        if self.computing or not self.pairs:
            return
        for pair in self.pairs:
            pair.match_master()
        # A write to a master through .data cannot be detected, so all are copied. Writing through .data here
        # keeps an autograd graph valid that was built earlier.
        torch._foreach_copy_([half.data for half in self.masters], list(self.halves))
        self.checksums = checksums(list(self.masters))
        self.slots = self._swap_parameters(self.halves)
        self.computing = True

    @torch.no_grad()
    def end_compute(self) -> None:
        """Puts the masters back, with the gradients and with what was written to the copies."""
        if self.computing:
            self.computing = False
            self._swap_parameters(self.masters)
            self._upcast_replacements()
            self._put_masters_in_optimizers()
            self._apply_writes()
        for pair in self.pairs:
            pair.share_gradient()

    def begin_update(self, params: Iterable[Tensor]) -> None:
        """Gives ``params`` their gradients in fp32."""
        self.end_compute()
        chosen = set(params)
        for pair in self.pairs:
            if pair.master in chosen:
                pair.upcast_gradient()

    def _apply_writes(self) -> None:
        """Applies changes of the copies to the masters.

        A write through ``.data`` shows only in the values, so it is found by checksum, in one device read.
        """
        changed = checksums(list(self.masters)) != self.checksums
        for pair, written in zip(self.pairs, changed.tolist(), strict=True):
            if pair.half.dtype != self.dtype and self.site.ranks.size > 1:
                # DDP's gradient hook would no longer run for this weight.
                raise Refused(
                    f"{pair.name}.data was given the type {pair.half.dtype} inside a step, where "
                    f"amp.master_weights stores it as {self.dtype}. Write with .data.copy_(), or name its "
                    "module in amp.keep_fp32."
                )
            if written:
                pair.apply_values()
                self._warn_of_rounding(pair.name)
            if pair.half.data_ptr() != pair.address and pair.master not in self.flattened:
                pair.unshare_memory()
            pair.apply_freezing()

    @torch.no_grad()
    def apply_writes_to(self, masters: Collection[Tensor]) -> None:
        """Brings some masters up to date in the middle of a step, without a device read."""
        for index, pair in enumerate(self.pairs):
            if pair.master in masters and pair.half.shape == pair.master.shape:
                changed = checksums([pair.half])[0] != self.checksums[index]
                pair.master.data.copy_(torch.where(changed, pair.merged(), pair.master))

    def _warn_of_rounding(self, name: str) -> None:
        if not self.warned:
            self.warned = True
            self.site.say(
                f"amp.master_weights: {name} is written to inside a step, where it has 16 bits, so a small "
                "change is lost to rounding. Write between steps, or name its module in amp.keep_fp32."
            )

    def _swap_parameters(self, others: dict[Tensor, Tensor]) -> list[tuple[nn.Module, str]]:
        """Replaces each key of ``others`` in the modules with its value, and returns where it did so.

        It visits every module each time, because a hook may have tied, renamed or replaced parameters.
        """
        slots = []
        for module in self.site.module.modules():
            table: Any = module._parameters
            for name, param in list(table.items()):
                if param in others:
                    table[name] = others[param]
                    slots.append((module, name))
        return slots

    def _upcast_replacements(self) -> None:
        """Converts to fp32 any new parameter that a step has made from a 16-bit copy."""
        for module, name in self.slots:
            param = getattr(module, name, None)
            if isinstance(param, nn.Parameter) and param.dtype == self.dtype:
                grad = param.grad
                param.grad = None
                param.data = param.data.float()
                param.grad = None if grad is None else grad.float()

    def _put_masters_in_optimizers(self) -> None:
        """Replaces the copies in a parameter group that was added inside a step."""
        for optimizer in self.optimizers:
            groups = [group["params"] for group in optimizer.param_groups]
            if any(param in self.masters for params in groups for param in params):
                held = {param for params in groups for param in params}
                for params in groups:
                    params[:] = [self.masters.get(p, p) for p in params if self.masters.get(p) not in held]

    def close(self) -> None:
        """Leaves the module with its fp32 weights and gradients."""
        for hook in self.hooks:
            hook.remove()
        self.end_compute()
        for pair in self.pairs:
            pair.release()


class _Pair:
    """A master and its 16-bit copy. Until an update they share one 16-bit gradient."""

    def __init__(self, name: str, master: Any, dtype: torch.dtype) -> None:
        self.name = name
        self.master = master
        self.dtype = dtype
        self.half: Tensor = nn.Parameter(master.detach().to(dtype), master.requires_grad)
        vars(self.half).update(vars(master))
        master.grad_dtype = None  # Lets an fp32 parameter hold a 16-bit gradient.
        self.address = self.half.data_ptr()
        self.trainable = master.requires_grad
        self.gradient: Tensor | None = None
        self.relays_hooks = False

    def match_master(self) -> None:
        """Gives the copy the master's present shape, ``requires_grad`` and gradient hooks."""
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
        """Gives both tensors the gradient of whichever was last assigned a new one, or None."""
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

    def upcast_gradient(self) -> None:
        """Moves the shared gradient to the master, in fp32."""
        if self.gradient is not None:
            self.master.grad = self.gradient.to(self.master.dtype)
            self.half.grad = self.gradient = None

    def release(self) -> None:
        """Leaves the master as an ordinary fp32 parameter."""
        self.share_gradient()
        self.upcast_gradient()
        self.master.grad_dtype = self.master.dtype

    def merged(self) -> Tensor:
        """Returns the copy's values where they were changed, and the master's more precise ones elsewhere."""
        return torch.where(self.half != self.master.to(self.half.dtype), self.half, self.master)

    def apply_values(self) -> None:
        """Applies a write to the copy to the master."""
        master, half = self.master, self.half
        if half.shape == master.shape:
            master.data.copy_(self.merged())
        else:
            master.data = half.detach().to(master.dtype, copy=True)

    def unshare_memory(self) -> None:
        """Gives the copy its own memory. After ``a.data = b.data``, refreshing one would overwrite both."""
        self.half.data = self.half.detach().clone()
        self.address = self.half.data_ptr()

    def apply_freezing(self) -> None:
        """Applies a change of the copy's ``requires_grad`` to the master."""
        if self.half.requires_grad != self.trainable:
            self.trainable = self.master.requires_grad = self.half.requires_grad


def _run_gradient_hooks(master: Tensor, grad: Tensor) -> Tensor:
    """Autograd never reaches a master, so the hooks that were registered on it run on its copy."""
    upcast = grad.to(master.dtype)
    for hook in list((master._backward_hooks or {}).values()):
        result = hook(upcast)
        upcast = upcast if result is None else result
    return upcast.to(grad.dtype)


class _Hook:
    """The base of the hooks that ``MasterWeights`` puts on modules."""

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


class _CastLookup(_Hook):
    """Gives the output of a frozen embedding the type that a 16-bit copy of its table would give it."""

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.weights and torch.is_tensor(output) and torch.is_autocast_enabled(output.device.type):
            return output.to(self.weights.dtype)
        return output


class _StateDictHook(_Hook):
    """Puts the masters in a state dict that is taken inside a step, so that it loses nothing."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        masters = self._masters(module, state, prefix)
        if self.weights and masters:
            self.weights.apply_writes_to(set(masters.values()))
        state.update({key: master.detach() for key, master in masters.items()})


class _LoadStateDictHook(_Hook):
    """Gives the masters a state dict that is loaded inside a step at its full precision."""

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, master in self._masters(module, state, prefix).items():
            if state[key].shape == master.shape:
                master.detach().copy_(state[key])
