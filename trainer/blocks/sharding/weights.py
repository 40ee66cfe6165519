"""Stages 2 and 3: weights, gradients and optimizer state are sharded by rows, with ``fully_shard``."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from trainer.blocks._common.dtensor_writes import unsharded_semantics
from trainer.blocks.sharding import Sharding, layers, torch_internals
from trainer.blocks.sharding.embeddings import MaxNorms
from trainer.blocks.sharding.lockstep import Action
from trainer.blocks.sharding.passes import Passes
from trainer.blocks.sharding.replicated import ReplicatedWeights
from trainer.blocks.sharding.runtime import ShardingRuntime
from trainer.blocks.sharding.slots import Slots
from trainer.blocks.sharding.units import Unit
from trainer.chain import Refused, Site, Step, deferred
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.mesh import TENSOR_PARALLEL
from trainer.chain.runtime import State


class _Root(nn.Module):
    """The root for ``fully_shard``, so that the task keeps its class and any of its methods may be a step."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self) -> None:
        raise NotImplementedError


class ShardedWeights(ShardingRuntime):
    """Replaces the module's parameters with sharded DTensors, and puts the originals back when it closes."""

    def __init__(self, settings: Sharding, site: Site) -> None:
        super().__init__(settings, site)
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
        self.mesh = site.mesh.device_mesh(site.device.type, settings.exchange_axis())
        self.original_modules = [torch_internals.Original(part) for part in module.modules()]
        self.absent = {param for param in self.originals.values() if param.is_meta}
        """The weights of other pipeline stages."""
        self.unshardable = layers.unsplittable(module) - self.absent
        # A view that is changed in place loses fully_shard's hook, which Unit.unpack makes up for.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module")
        self._shard()
        self.max_norms = MaxNorms(site)
        for original in self.original_modules:
            original.note_changes()
        self.undo = ExitStack()
        meshes = {cast(Any, shard).device_mesh for unit in self.passes.units for shard in unit.group.shards}
        self.undo.enter_context(unsharded_semantics({self.mesh, *meshes}))

    def _shard(self) -> None:
        site, module = self.site, self.site.module
        narrow = {self.originals[name]: dtype for name, dtype in site.layout.narrow.items()}
        root_module = _Root(module)
        outside_layers = layers.outside(module, self.layers.values())
        members_of = {layer: list(layer.modules()) for layer in self.layers.values()}
        members_of[root_module] = outside_layers
        sharded_parts: list[tuple[nn.Module, list[nn.Module], torch.dtype | None]] = []
        for part, members in members_of.items():
            listed = dict.fromkeys(p for member in members for p in member.parameters(recurse=False))
            params = [param for param in listed if param not in self.absent]
            chosen, dtype = layers.gathered_together([p for p in params if p not in self.unshardable], narrow)
            self.unshardable.update(set(params).difference(chosen))
            owners = [member for member in members if not set(chosen).isdisjoint(member.parameters(False))]
            self._move_to_device(params)
            if chosen or part is root_module:
                self._shard_unit(part, chosen, dtype)
            deferred.load(part.parameters())
            if chosen:
                sharded_parts.append((part, owners, dtype))

        replicated_slots = [(owner, name, p) for owner, name, p in self.slots if p in self.unshardable]
        replicated = ReplicatedWeights(replicated_slots, self.mesh)
        root = torch_internals.Root(root_module)
        replicated.install(plain=False)
        most_params = max(
            (len(torch_internals.Group(part).shards) for part, _, _ in sharded_parts), default=0
        )
        regathers = self.settings.stage == 3
        self.passes = passes = Passes(
            self.group, root, replicated, Slots(module), most_params, regathers, site.layout
        )
        passes.units += [Unit(passes.context, number, *part) for number, part in enumerate(sharded_parts)]
        units = {unit.module: unit for unit in passes.units}
        passes.root_unit = units.get(root_module)
        for part in (*outside_layers, *self.layers.values()):
            if layers.holds_weights(part) and not isinstance(part, torch.jit.ScriptModule):
                passes.add_hooks(part, units.get(part))
                site.layout.eager.add(part)

        sharded = dict(module.named_parameters())
        self.sharded_by_original = {original: sharded[name] for name, original in self.originals.items()}
        for original, weight in self.sharded_by_original.items():
            # The attributes of a subclass are its own.
            if type(original) is nn.Parameter:
                vars(weight).update(vars(original))
        for owner in dict.fromkeys(owner for owner, _, _ in self.slots):
            owner.register_state_dict_post_hook(_StateDictHook(passes.slots))

    @torch.no_grad()
    def _move_to_device(self, params: list[nn.Parameter]) -> None:
        """Moves one unit, so that the device never holds the whole model, and makes the ranks equal."""
        for param in params:
            if not dtensor.is_distributed(param):
                moved = param.data.to(self.site.device)
                param.data = moved if param in self.unshardable else moved.contiguous()
            param.grad = None
        real = [param for param in params if not deferred.is_deferred(param)]
        self.site.ranks.broadcast_([part for part in map(dtensor.local, real) if part.numel()])
        if self.site.mesh.shape.get(TENSOR_PARALLEL, 1) > 1:
            plain = [param for param in real if not dtensor.is_distributed(param) and param.numel()]
            self.site.mesh[TENSOR_PARALLEL].broadcast_(plain)

    @torch.no_grad()
    def _shard_unit(self, part: nn.Module, params: list[nn.Parameter], dtype: torch.dtype | None) -> None:
        fully_shard(
            part,
            mesh=self.mesh,
            reshard_after_forward=self.settings.stage == 3 and not isinstance(part, _Root),
            mp_policy=MixedPrecisionPolicy(dtype, cast_forward_inputs=False),
            ignored_params=cast(set[nn.Parameter], self.unshardable | self.absent),
        )
        for param in params:
            if not deferred.is_deferred(param):
                # This frees the memory, and gives NaN to any code that still uses the replaced parameter.
                values = dtensor.local(param)
                filler = math.nan if values.is_floating_point() else 0
                _set_values(param, values.new_full((), filler).expand(values.shape))

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        current = set(self.site.weights.values())
        held = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
        if any(param not in current for param in held):
            raise Refused(
                f"{self.settings.key('stage')}={self.settings.stage} replaces the module's parameters, but "
                "the optimizer holds others. Build it in configure_optimizers, from self.parameters(), or "
                "use stage 1."
            )
        super().attach(optimizers)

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
        text = f"stage {self.settings.stage} over {self.group.size} ranks, gathers {count} layers {when}"
        if kept:
            text += f", {kept} tensors stay unsharded"
        return text + super().describe()

    def state_dict(self) -> State:
        state = {"layout": self._layout(), "orders": self.passes.lockstep.backward_orders()}
        # Each group has orders of its own. A checkpoint holds those of all groups, by their first ranks.
        first = self.group.members[0]
        return {f"group {first}": state} if first else state

    def load_state_dict(self, state: State) -> None:
        if first := self.group.members[0]:
            state = state.get(f"group {first}", {})
        if state.get("layout") == self._layout():
            self.passes.lockstep.load_backward_orders(state["orders"])

    def rank_state_dict(self) -> State:
        return self.max_norms.pending()

    def load_rank_state_dict(self, state: State) -> None:
        self.max_norms.load(state)

    def _layout(self) -> list[int]:
        """Returns what a saved order of collectives depends on."""
        return [self.settings.stage, *(len(unit.group.shards) for unit in self.passes.units)]

    def close(self) -> None:
        super().close()
        self.undo.close()
        error = sys.exception()
        refused_at_start = isinstance(error, Refused) and not self.passes.has_run
        # After any other failure some ranks may be gone, and an all-gather would wait for them.
        if error is not self.earlier_error and not refused_at_start:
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
                original.requires_grad = weight.requires_grad
                if original in self.absent or deferred.is_deferred(original):
                    # No rank is to hold a whole model that was built without memory.
                    continue
                if original in self.unshardable:
                    _set_values(original, dtensor.local(weight))
                elif dtensor.is_distributed(original):
                    _set_values(
                        original, dtensor.own_shard(dtensor.unsharded(weight.detach()), original).clone()
                    )
                else:
                    value = dtensor.gathered(weight.detach())
                    original.data = value.new_empty_strided(value.shape, self.strides[original]).copy_(value)
        for owner, name, original in self.slots:
            held = getattr(owner, name, None)
            if held is self.sharded_by_original[original]:
                setattr(owner, name, original)
            elif held is not None and dtensor.is_distributed(held):
                # A hook put it there after the last step.
                setattr(owner, name, nn.Parameter(dtensor.gathered(held.detach()), held.requires_grad))


def _set_values(param: Any, values: Tensor) -> None:
    """Replaces the memory of a parameter, or of this rank's shard of it."""
    if dtensor.is_distributed(param):
        torch_internals.set_local_tensor(param, values)
    else:
        param.data = values


class _StateDictHook:
    """Puts the shards in a state dict that is taken inside a pass, as unsharded weights are soon freed."""

    def __init__(self, slots: Slots) -> None:
        self.slots = slots

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        self.slots.check([module])
        for name, weight in self.slots.expected(module).items():
            if prefix + name in state and _placements(state[prefix + name]) != _placements(weight):
                state[prefix + name] = weight.detach()


def _placements(tensor: Any) -> Any:
    return tensor.placements if dtensor.is_distributed(tensor) else None
