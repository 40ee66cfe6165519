"""Stages 2 and 3: weights, gradients and optimizer state are sharded by rows, with ``fully_shard``."""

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
from trainer.blocks.sharding.replicated import ReplicatedWeights
from trainer.blocks.sharding.slots import Slots
from trainer.blocks.sharding.units import Unit
from trainer.blocks.sharding.writes import unsharded_semantics
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State


class _Root(nn.Module):
    """The root for ``fully_shard``, so that the task keeps its class and any of its methods may be a step."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        raise NotImplementedError


class ShardedWeights(Runtime):
    """Replaces the module's parameters with sharded DTensors, and puts the originals back when it closes."""

    def __init__(self, settings: Sharding, site: Site) -> None:
        self.settings = settings
        self.site = site
        module = site.module
        self.earlier_error = sys.exception()
        """The exception that was being handled at the start. Any other in ``close`` is a failure."""
        self.layers = layers.choose_layers(module, settings.layers, settings.key("layers"))
        self.originals = dict(site.weights)
        self.slots = [
            (owner, name, param)
            for owner in module.modules()
            for name, param in owner.named_parameters(recurse=False, remove_duplicate=False)
        ]
        self.strides = {param: param.stride() for param in self.originals.values() if not param.is_sparse}
        self.mesh = site.mesh.device_mesh(site.device.type, "dp")
        self.original_modules = [torch_internals.Original(part) for part in module.modules()]
        self.unshardable = layers.unsplittable(module)
        # A view that is changed in place loses fully_shard's hook, which Unit.unpack makes up for.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        self._shard()
        self.max_norms = MaxNorms(site)
        for original in self.original_modules:
            original.note_changes()
        self.undo = ExitStack()
        self.undo.enter_context(unsharded_semantics(self.mesh))

    def _shard(self) -> None:
        site, module = self.site, self.site.module
        names = {param: name for name, param in self.originals.items()}
        root_module = _Root(module)
        outside_layers = layers.outside(module, self.layers.values())
        members_of = {layer: list(layer.modules()) for layer in self.layers.values()}
        members_of[root_module] = outside_layers
        sharded_parts: list[tuple[nn.Module, list[nn.Module], torch.dtype]] = []
        for part, members in members_of.items():
            params = list(dict.fromkeys(p for member in members for p in member.parameters(recurse=False)))
            dtypes_of = {
                param: layers.Dtypes(param.dtype, site.layout.narrow.get(names[param], param.dtype))
                for param in params
                if param not in self.unshardable
            }
            dtypes = layers.main_dtypes(dtypes_of)
            self.unshardable.update(param for param in dtypes_of if dtypes_of[param] != dtypes)
            owners = [m for m in members if not self.unshardable.issuperset(m.parameters(recurse=False))]
            self._shard_unit(part, params, dtypes)
            if dtypes is not None:
                sharded_parts.append((part, owners, dtypes.computed))

        replicated_slots = [(owner, name, p) for owner, name, p in self.slots if p in self.unshardable]
        replicated = ReplicatedWeights(replicated_slots, self.mesh)
        root = torch_internals.Root(root_module)
        replicated.install(plain=False)
        most_params = max(
            (len(torch_internals.Group(part).shards) for part, _, _ in sharded_parts), default=0
        )
        self.passes = passes = Passes(site.ranks, root, replicated, Slots(module), most_params)
        passes.units += [Unit(passes.context, number, *part) for number, part in enumerate(sharded_parts)]
        units = {unit.module: unit for unit in passes.units}
        passes.root_unit = units.get(root_module)
        for part in (*outside_layers, *self.layers.values()):
            if next(part.parameters(), None) is not None and not isinstance(part, torch.jit.ScriptModule):
                passes.add_hooks(part, units.get(part))
                site.layout.eager.add(part)

        sharded = dict(module.named_parameters())
        self.sharded_by_original = {original: sharded[name] for name, original in self.originals.items()}
        for original, weight in self.sharded_by_original.items():
            vars(weight).update(vars(original))
        for owner in dict.fromkeys(owner for owner, _, _ in self.slots):
            owner.register_state_dict_post_hook(_StateDictHook(passes.slots))

    @torch.no_grad()
    def _shard_unit(self, part: nn.Module, params: list[nn.Parameter], dtypes: layers.Dtypes | None) -> None:
        """Moves one unit to the device and shards it, so that the device never holds the unsharded model."""
        for param in params:
            moved = param.data.to(self.site.device)
            param.data = moved if param in self.unshardable else moved.contiguous()
            param.grad = None
        self.site.ranks.broadcast_([param for param in params if param.numel()])
        if dtypes is not None or isinstance(part, _Root):
            fully_shard(
                part,
                mesh=self.mesh,
                reshard_after_forward=self.settings.stage == 3 and not isinstance(part, _Root),
                mp_policy=MixedPrecisionPolicy(
                    dtypes.computed if dtypes else None, cast_forward_inputs=False
                ),
                ignored_params=cast(set[nn.Parameter], self.unshardable),
            )
        for param in params:
            if param not in self.unshardable:
                # This frees the memory, and gives NaN to any code that still uses the replaced parameter.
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
        """Only prepares the update, because the backward pass has already reduce-scattered the gradients."""
        self.passes.slots.refuse_new(step.params)
        self.passes.release()
        self.max_norms.apply()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.passes.release()
        yield

    def describe(self) -> str:
        count = sum(unit is not self.passes.root_unit for unit in self.passes.units)
        when = "for forward and again for backward" if self.settings.stage == 3 else "once a batch"
        kept = sum(original in self.unshardable for original in self.originals.values())
        text = f"stage {self.settings.stage} over {self.site.ranks.size} ranks, gathers {count} layers {when}"
        if kept:
            text += f", {kept} tensors stay unsharded"
        return text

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
        """Returns what a saved order of collectives depends on."""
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
            unit.gather_on_access(False)
        self._restore_parameters()
        for module in self.original_modules:
            module.restore()
        self.passes.lockstep.close()

    def _restore_parameters(self) -> None:
        """Puts the original parameters back in the modules, with the trained values."""
        with torch.no_grad():
            for original, weight in self.sharded_by_original.items():
                if original not in self.unshardable:
                    value = dtensor.gathered(weight.detach())
                    original.data = value.new_empty_strided(value.shape, self.strides[original]).copy_(value)
                else:
                    original.data = dtensor.local(weight)
                original.requires_grad = weight.requires_grad
        for owner, name, original in self.slots:
            held = getattr(owner, name, None)
            if held is self.sharded_by_original[original]:
                setattr(owner, name, original)
            elif held is not None and dtensor.is_distributed(held):
                # A hook put it there after the last step.
                setattr(owner, name, nn.Parameter(dtensor.gathered(held.detach()), held.requires_grad))


class _StateDictHook:
    """Puts the shards in a state dict that is taken inside a pass, as unsharded weights are soon freed."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self.slots.check([module])
        for name, weight in self.slots.expected(module).items():
            if prefix + name in state and not dtensor.is_distributed(state[prefix + name]):
                state[prefix + name] = weight.detach()
