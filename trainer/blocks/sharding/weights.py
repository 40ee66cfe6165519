"""Stages 2 and 3: weights, gradients and optimizer state are split by rows, with ``fully_shard``."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from trainer.blocks.sharding import Sharding, layers, seams
from trainer.blocks.sharding.lockstep import Wish
from trainer.blocks.sharding.passes import Passes
from trainer.blocks.sharding.units import Copies, Unit
from trainer.chain import Refused, Runtime, Site, Step, shards


class _Holder(nn.Module):
    """The root for ``fully_shard``, so that the task keeps its class and any of its methods may be a step."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        raise NotImplementedError


class ShardedWeights(Runtime):
    def __init__(self, settings: Sharding, site: Site) -> None:
        self.settings, self.site, module = settings, site, site.module
        self.earlier_error = sys.exception()
        self.layers = layers.choose_layers(module, settings.layers, settings.key("layers"))
        self.originals = dict(site.weights)
        self.slots = [
            (owner, name, param)
            for owner in module.modules()
            for name, param in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.strides = {param: param.stride() for param in self.originals.values() if not param.is_sparse}
        self.mesh = DeviceMesh.from_group(cast(Any, dist.group.WORLD), site.device.type)
        self.modules = [seams.Original(part) for part in module.modules()]
        self.whole = layers.unsplittable(module)
        self.checked = False
        # A view that is changed in place loses fully_shard's hook, which Unit.unpack makes up for.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        self._shard()
        for original in self.modules:
            original.note_changes()

    def _shard(self) -> None:
        site, module = self.site, self.site.module
        names = {param: name for name, param in self.originals.items()}
        holder, rest = _Holder(module), layers.outside(module, self.layers.values())
        groups = [(layer, list(layer.modules())) for layer in self.layers.values()] + [(holder, rest)]
        taken: list[tuple[nn.Module, list[nn.Module], torch.dtype]] = []
        for part, members in groups:
            params = list(dict.fromkeys(p for member in members for p in member.parameters(recurse=False)))
            kinds = {
                p: (p.dtype, site.layout.narrow.get(names[p], p.dtype)) for p in params if p not in self.whole
            }
            kind = layers.main_kind(kinds)
            self.whole.update(param for param in kinds if kinds[param] != kind)
            owners = [m for m in members if not self.whole.issuperset(m.parameters(recurse=False))]
            self._take(part, params, kind)
            if kind is not None:
                taken.append((part, owners, kind[1]))
        copies = Copies([slot for slot in self.slots if slot[2] in self.whole], self.mesh)
        root = seams.Root(holder)
        copies.show(plain=False)
        most = max((len(seams.Group(part).shards) for part, _, _ in taken), default=0)
        self.passes = passes = Passes(site.ranks, root, copies, most)
        passes.units += [Unit(passes, number, *unit) for number, unit in enumerate(taken)]
        units = {unit.module: unit for unit in passes.units}
        passes.rest = units.get(holder)
        for part in (*rest, *self.layers.values()):
            if next(part.parameters(), None) is not None and not isinstance(part, torch.jit.ScriptModule):
                passes.follow(part, units.get(part))
                site.layout.eager.add(part)
        cast(dict[str, Tensor], site.weights).update(module.named_parameters())
        for name, original in self.originals.items():
            vars(site.weights[name]).update(vars(original))
        self.current = {original: site.weights[name] for name, original in self.originals.items()}
        for owner in dict.fromkeys(owner for owner, _, _ in self.slots):
            owner.register_state_dict_post_hook(
                _Saving([s for s in self.slots if s[0] is owner], self.current)
            )

    @torch.no_grad()
    def _take(self, part: nn.Module, params: list[nn.Parameter], kind: layers.Kind | None) -> None:
        """One unit at a time is whole on the device."""
        for param in params:
            moved = param.data.to(self.site.device)
            param.data, param.grad = moved if param in self.whole else moved.contiguous(), None
        self.site.ranks.copy_from_first_([param for param in params if param.numel()])
        if kind is not None or isinstance(part, _Holder):
            fully_shard(
                part,
                mesh=self.mesh,
                reshard_after_forward=self.settings.stage == 3 and not isinstance(part, _Holder),
                mp_policy=MixedPrecisionPolicy(kind and kind[1], cast_forward_inputs=False),
                ignored_params=cast(set[nn.Parameter], self.whole),
            )
        for param in params:
            if param not in self.whole:
                # Frees the memory, and shows up whoever still computes with the replaced parameter.
                param.data = param.new_full((), math.nan).expand(param.shape)

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        current = set(self.site.weights.values())
        held = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
        if any(param not in current for param in held):
            raise Refused(
                f"{self.settings.key('stage')}={self.settings.stage} replaces the module's parameters, but "
                "the optimizer holds others. Build it in configure_optimizers, from self.parameters(), or "
                "use stage 1."
            )

    def around_step(self, run: Callable[[], Any]) -> Any:
        if not self.checked and torch.is_grad_enabled():
            self.checked = True
            for name in (name for name, weight in self.site.weights.items() if seams.has_hooks(weight)):
                raise Refused(
                    f"{name} has a gradient hook that would never run, because it was added after sharding. "
                    f"Add it when the model is built, or set {self.settings.key('stage')}=1."
                )
        return self.passes.around(run)

    def after_batches(self) -> None:
        self.passes.lockstep.wait_for(Wish.END_OF_LOADER)

    def exchange(self, step: Step) -> None:
        """The backward pass has done it."""
        self.passes.release()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.passes.release()
        yield

    def describe(self) -> str:
        count = sum(unit is not self.passes.rest for unit in self.passes.units)
        when = "for forward and again for backward" if self.settings.stage == 3 else "once a batch"
        kept = sum(original in self.whole for original in self.originals.values())
        return (
            f"stage {self.settings.stage} over {self.site.ranks.size} ranks, gathers {count} layers {when}"
            f"{f', {kept} tensors stay whole' if kept else ''}"
        )

    def close(self) -> None:
        error = sys.exception()
        # After a failure the other ranks may be gone, and a gather would wait for them.
        if error is not self.earlier_error and (self.passes.has_run or not isinstance(error, Refused)):
            return
        self.passes.release()
        for unit in self.passes.units:
            unit.watch(False)
        with torch.no_grad():
            for original, weight in self.current.items():
                if original not in self.whole:
                    whole = shards.gathered(weight.detach())
                    original.data = whole.new_empty_strided(whole.shape, self.strides[original]).copy_(whole)
                original.requires_grad = weight.requires_grad
        for owner, name, original in self.slots:
            setattr(owner, name, original)
        for module in self.modules:
            module.restore()
        self.passes.lockstep.close()


class _Saving:
    """A state dict holds the shards at any moment, and never a whole weight whose memory is about to go."""

    def __init__(self, slots: list[tuple[nn.Module, str, Any]], current: dict[Tensor, Tensor]) -> None:
        self.weights = {name: current[original] for _, name, original in slots}

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        for name, weight in self.weights.items():
            if prefix + name in state and not shards.is_distributed(state[prefix + name]):
                state[prefix + name] = weight.detach()
