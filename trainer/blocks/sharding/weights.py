"""Stages 2 and 3: weights, gradients and optimizer state are split by rows, with ``fully_shard``."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from trainer.blocks.sharding import Sharding, layers, torch_internals
from trainer.blocks.sharding.embeddings import MaxNorms
from trainer.blocks.sharding.lockstep import Action
from trainer.blocks.sharding.passes import Passes
from trainer.blocks.sharding.slots import Slots
from trainer.blocks.sharding.units import Copies, Unit
from trainer.blocks.sharding.writes import whole_tensor_semantics
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State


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
        self.mesh = site.mesh.device_mesh(site.device.type, "dp")
        self.modules = [torch_internals.Original(part) for part in module.modules()]
        self.whole = layers.unsplittable(module)
        # A view that is changed in place loses fully_shard's hook, which Unit.unpack makes up for.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        self._shard()
        self.max_norms = MaxNorms(site)
        for original in self.modules:
            original.note_changes()
        self.undo = ExitStack()
        self.undo.enter_context(whole_tensor_semantics(self.mesh))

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
        root = torch_internals.Root(holder)
        copies.show(plain=False)
        most = max((len(torch_internals.Group(part).shards) for part, _, _ in taken), default=0)
        self.passes = passes = Passes(site.ranks, root, copies, Slots(module), most)
        passes.units += [Unit(passes, number, *unit) for number, unit in enumerate(taken)]
        units = {unit.module: unit for unit in passes.units}
        passes.rest = units.get(holder)
        for part in (*rest, *self.layers.values()):
            if next(part.parameters(), None) is not None and not isinstance(part, torch.jit.ScriptModule):
                passes.follow(part, units.get(part))
                site.layout.eager.add(part)
        sharded = dict(module.named_parameters())
        self.current = {original: sharded[name] for name, original in self.originals.items()}
        for original, weight in self.current.items():
            vars(weight).update(vars(original))
        for owner in dict.fromkeys(owner for owner, _, _ in self.slots):
            owner.register_state_dict_post_hook(_Saving(passes.slots))

    @torch.no_grad()
    def _take(self, part: nn.Module, params: list[nn.Parameter], kind: layers.Kind | None) -> None:
        """One unit at a time is whole on the device."""
        for param in params:
            moved = param.data.to(self.site.device)
            param.data, param.grad = moved if param in self.whole else moved.contiguous(), None
        self.site.ranks.broadcast_([param for param in params if param.numel()])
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
        if torch.is_grad_enabled():
            self._refuse_gradient_hooks()
        return self.passes.around(run)

    def _refuse_gradient_hooks(self) -> None:
        for name, weight in self.site.weights.items():
            if torch_internals.has_hooks(weight):
                raise Refused(
                    f"{name} has a gradient hook that would never run, because it was added after sharding. "
                    f"Add it when the model is built, or set {self.settings.key('stage')}=1."
                )

    def after_batches(self) -> None:
        self.passes.lockstep.wait_for(Action.END_OF_LOADER)

    def exchange(self, step: Step) -> None:
        """The backward pass has done it."""
        self.passes.slots.refuse_new(step.params)
        self.passes.release()
        self.max_norms.apply()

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

    def state_dict(self) -> State:
        return {"layout": self._layout(), "orders": self.passes.lockstep.backward_orders()}

    def load_state_dict(self, state: State) -> None:
        if state.get("layout") == self._layout():
            self.passes.lockstep.load_backward_orders(state["orders"])

    def rank_state_dict(self) -> State:
        return dict(self.max_norms.used)

    def load_rank_state_dict(self, state: State) -> None:
        self.max_norms.load(state)

    def _layout(self) -> list[int]:
        """What a saved order of collectives depends on."""
        return [self.settings.stage, *(len(unit.group.shards) for unit in self.passes.units)]

    def close(self) -> None:
        self.undo.close()
        error = sys.exception()
        # After a failure the other ranks may be gone, and a gather would wait for them.
        if error is not self.earlier_error and (self.passes.has_run or not isinstance(error, Refused)):
            for unit in self.passes.units:
                unit.abandon()
            return
        self.passes.release()
        for unit in self.passes.units:
            unit.watch(False)
        with torch.no_grad():
            for original, weight in self.current.items():
                if original not in self.whole:
                    whole = dtensor.gathered(weight.detach())
                    original.data = whole.new_empty_strided(whole.shape, self.strides[original]).copy_(whole)
                else:
                    original.data = dtensor.local(weight)
                original.requires_grad = weight.requires_grad
        for owner, name, original in self.slots:
            held = getattr(owner, name, None)
            if held is self.current[original]:
                setattr(owner, name, original)
            elif held is not None and dtensor.is_distributed(held):
                # A hook put it there after the last step.
                setattr(owner, name, nn.Parameter(dtensor.gathered(held.detach()), held.requires_grad))
        for module in self.modules:
            module.restore()
        self.passes.lockstep.close()


class _Saving:
    """A state dict holds the shards at any moment, and never a whole weight whose memory is about to go."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self.slots.check([module])
        for name, weight in self.slots.expected[module].items():
            if prefix + name in state and not dtensor.is_distributed(state[prefix + name]):
                state[prefix + name] = weight.detach()
