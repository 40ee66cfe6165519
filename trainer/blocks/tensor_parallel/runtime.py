"""Puts DTensors and wrappers in the model, and takes them out again."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from trainer.blocks._common.arguments import rebuild
from trainer.blocks._common.dtensor_writes import plain_scalars, unsharded_semantics
from trainer.blocks._common.tensors import refuse_dtensors, refuse_lazy
from trainer.blocks._common.wrapping import ForwardWrapper
from trainer.blocks.tensor_parallel import TensorParallel
from trainer.blocks.tensor_parallel.check import MIXED_TENSORS, Check
from trainer.blocks.tensor_parallel.collectives import TensorGroup
from trainer.blocks.tensor_parallel.hooks import HookWatch
from trainer.blocks.tensor_parallel.logits import gathered_logits
from trainer.blocks.tensor_parallel.pairs import COLUMNS, ROWS
from trainer.blocks.tensor_parallel.plan import SplitPlan, make_plan
from trainer.blocks.tensor_parallel.projections import ColumnWise, RowWise, VocabularyWise
from trainer.blocks.tensor_parallel.regions import Region, RegionWrapper
from trainer.blocks.tensor_parallel.state import PassState, slots_of
from trainer.chain import Refused, Runtime, Site, Step, deferred
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.mesh import TENSOR_PARALLEL

_BATCHES_COMPARED = 3


def wrap(root: nn.Module, plan: SplitPlan, state: PassState, check: Check) -> list[ForwardWrapper]:
    """Installs the wrappers that run ``root`` on split weights, fills ``state.splits``, and returns them."""
    wrappers: list[ForwardWrapper] = []
    for module, style in plan.styles.items():
        for slot, dim in plan.dims_of(module, state.group.size).items():
            state.splits[slot] = dim, getattr(*slot).size(dim)
        if style in COLUMNS:
            wrappers.append(ColumnWise(plan.linears[module], state, module in plan.heads).install())
        elif style in ROWS:
            wrappers.append(RowWise(plan.linears[module], state).install())
        elif style == "embedding_rowwise":
            wrappers.append(VocabularyWise(module, state).install())
    layers = [layer for layer in plan.layers.values() if not plan.styles.keys().isdisjoint(layer.modules())]
    owners = {*layers, *plan.pairs}
    covered = {part for owner in owners for part in owner.modules()}
    owners |= {m for m, style in plan.styles.items() if m not in covered or style == "gather_weights"}
    for name, module in root.named_modules():
        if module in owners:
            region = Region(name, module, plan.pairs.get(module, []), state, check)
            wrappers.append(RegionWrapper(region).install())
    return wrappers


def _is_deterministic(device: torch.device) -> bool:
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return device.type == "cpu" or (torch.are_deterministic_algorithms_enabled() and is_strict)


def _is_split_by_tp(tensor: Any) -> bool:
    axes = [tensor.device_mesh.mesh_dim_names[dim] for dim in dtensor.sharded_mesh_dims(tensor)]
    return TENSOR_PARALLEL in axes


def _has_fsdp_shards(step: Step) -> bool:
    return any(dtensor.is_distributed(grad) and not _is_split_by_tp(grad) for grad in step.grads)


class TensorParallelRuntime(Runtime):
    """Replaces the split weights with DTensors, in the model's own layout, until it closes."""

    def __init__(self, settings: TensorParallel, site: Site) -> None:
        self.settings, self.site = settings, site
        self.earlier_error = sys.exception()
        """The exception that was being handled at the start. Any other in ``close`` is a failure."""
        self.undo = ExitStack()
        self.undo_in_torch = ExitStack()
        """For the settings of the whole process, which are restored after a failure too."""
        self.split: dict[Tensor, nn.Parameter] = {}
        """The DTensor for each original weight."""
        self.meshes: list[DeviceMesh] = []
        self.has_run = False
        self.batches_compared = 0
        self.has_uneven_shards = False
        self.slots = [(*slot, getattr(*slot)) for slot in slots_of(site.module)]
        self.groups: dict[Optimizer, list[dict[str, Any]]] = {}
        """The own parameter groups of an optimizer that is in the middle of an update."""
        if settings.degree > 1:
            refuse_lazy(settings.name, site.weights.items())
            refuse_dtensors(settings.name, site.weights.items())
            self._start(make_plan(site.module, settings))

    def _start(self, plan: SplitPlan) -> None:
        site, device = self.site, self.site.device
        mesh = site.mesh.device_mesh(device.type, TENSOR_PARALLEL)
        group = TensorGroup(site.mesh[TENSOR_PARALLEL], mesh)
        on_gpu = device.type == "cuda"
        state = PassState(
            group, torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        )
        self.check = Check(self.settings, plan, device, site.say)
        wrappers = wrap(site.module, plan, state, self.check)
        for wrapper in wrappers:
            self.undo.callback(wrapper.remove)
        self.hooks = HookWatch((w.region for w in wrappers if isinstance(w, RegionWrapper)), group.ranks)
        self.hooks.update()
        dims = {getattr(*slot): dim for slot, (dim, _) in state.splits.items()}
        self.has_uneven_shards = any(length % group.size for _, length in state.splits.values())
        for weight in site.weights.values():
            if weight in dims:
                self.split[weight] = self._split(weight, dims[weight], group)
            elif not deferred.is_deferred(weight) and weight.layout == torch.strided:
                weight.data.copy_(self._of_rank_zero(weight, group))
        for owner, name, weight in self.slots:
            owner._parameters[name] = self.split.get(weight, weight)
        self.meshes = [mesh]
        self.undo_in_torch.enter_context(unsharded_semantics(self.meshes))
        # torch's fused inference path reads the weights of a layer's submodules without calling them.
        attention = torch.backends.mha
        self.undo_in_torch.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)

    def _of_rank_zero(self, weight: Tensor, group: TensorGroup) -> Tensor:
        """Moves one weight at a time to the device, which therefore never holds the whole model."""
        whole = weight.detach().to(self.site.device)
        group.ranks.broadcast_([whole])
        return whole

    @torch.no_grad()
    def _split(self, weight: Any, dim: int, group: TensorGroup) -> nn.Parameter:
        whole = weight if deferred.is_deferred(weight) else self._of_rank_zero(weight, group)
        split = nn.Parameter(group.distribute(whole, dim, self.site.device), weight.requires_grad)
        vars(split).update({name: value for name, value in vars(weight).items() if not name.startswith("_")})
        if not deferred.is_deferred(weight):
            # This frees the memory, and gives NaN to any code that still uses the replaced parameter.
            filler = torch.nan if weight.is_floating_point() else 0
            weight.data, weight.grad = weight.new_full((), filler).expand(weight.shape), None
        return split

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        for optimizer in optimizers:
            if any(param in self.split for group in optimizer.param_groups for param in group["params"]):
                raise Refused(
                    "tensor_parallel replaces the module's parameters, but the optimizer holds the old ones. "
                    "Build it in configure_optimizers, from self.parameters()."
                )
            self.undo.callback(optimizer.register_step_post_hook(self._restore_groups).remove)
        self._refuse_cut_ties()

    def _refuse_cut_ties(self) -> None:
        """Runs after all blocks have started, because any of them may have replaced a weight."""
        names = {module: name for name, module in self.site.module.named_modules()}
        first: dict[Tensor, tuple[str, Tensor]] = {}
        for owner, name, original in self.slots:
            held = owner._parameters.get(name)
            if original in self.split and held is not None and not held.is_meta:
                other, expected = first.setdefault(original, (f"{names[owner]}.{name}", held))
                if held is not expected:
                    raise Refused(
                        f"{names[owner]}.{name} and {other} were one weight, and are two in the split model, "
                        "so they would train apart. Remove the block or hook that replaces one of them."
                    )

    def dry_run(self, forward: Callable[[Any], Tensor], batch: Any) -> None:
        """A loader that divides its data by the global rank would mix parts of different samples."""
        if not self.split or self.batches_compared == _BATCHES_COMPARED:
            return
        self.batches_compared += 1
        tensors: list[Tensor] = []
        rebuild(batch, Tensor, tensors.append, [])
        dense = [tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]
        own = [tensor.shape for tensor in dense], checksums(dense).tolist()
        if any(other != own for other in self.site.mesh[TENSOR_PARALLEL].all_gather_object(own)):
            raise Refused(
                "The ranks of a tensor_parallel group compute one batch together, but have received "
                "different ones. Divide the data by trainer.strategy.ranks.rank and .size, and not by the "
                "global rank."
            )

    def around_step(self, run: Callable[[], Any]) -> Any:
        self.has_run = True
        if self.split:
            for region in self.hooks.update():
                self.check.tell_of_hook(region)
        try:
            with plain_scalars(self.meshes):
                # What a step returns may be read later, and on one rank only.
                return gathered_logits(run())
        except RuntimeError as error:
            if self.split and MIXED_TENSORS in str(error):
                raise Refused(
                    "The task computes with a split weight directly, outside the module that holds it. Call "
                    f"that module, or keep it whole: in {self.settings.key('plan')}, map '**' to auto and "
                    "the module to replicate."
                ) from error
            raise

    def transform(self, step: Step) -> None:
        """Each rank computes the gradients of the whole weights for itself, and must get the same bits."""
        # FSDP's rounding depends on the sizes of all that it reduces together.
        rounds_apart = self.has_uneven_shards and self.site.mesh["dp"].size > 2 and _has_fsdp_shards(step)
        if self.split and (rounds_apart or not _is_deterministic(self.site.device)):
            whole = [
                grad for grad in step.grads if grad.layout == torch.strided and not _is_split_by_tp(grad)
            ]
            self.site.mesh[TENSOR_PARALLEL].broadcast_(dtensor.local_parts(whole))

    def before_update(self, step: Step) -> None:
        """torch's fused and foreach optimizers cannot take DTensors and plain tensors in one group."""
        optimizer = step.optimizer
        is_torchs = any(cls.__module__.startswith("torch.optim.") for cls in type(optimizer).__mro__[:-2])
        if not self.split or not is_torchs or "foreach" not in optimizer.defaults:
            return
        groups = self.groups.setdefault(optimizer, optimizer.param_groups)
        optimizer.param_groups = []
        for group in groups:
            by_mesh: dict[Any, list[Tensor]] = {}
            for param in group["params"]:
                by_mesh.setdefault(getattr(param, "device_mesh", None), []).append(param)
            optimizer.param_groups += [{**group, "params": params} for params in by_mesh.values()]

    def _restore_groups(self, optimizer: Optimizer, *_: Any) -> None:
        optimizer.param_groups = self.groups.pop(optimizer, optimizer.param_groups)

    def describe(self) -> str:
        return self.settings.summary(self.split, {weight for _, _, weight in self.slots})

    def _leave_graph(self) -> None:
        """Gives the module aliases of its shards.

        Lightning calls ``module.cpu()`` next. That fails on a DTensor that the graph of an unfinished step
        still holds, and its error would replace the real one.
        """
        aliases = {w: nn.Parameter(w.detach(), w.requires_grad) for w in self.split.values()}
        for owner, name, _ in self.slots:
            if (held := owner._parameters.get(name)) in aliases:
                owner._parameters[name] = aliases[held]

    def close(self) -> None:
        self.undo_in_torch.close()
        error = sys.exception()
        # After a failure the other ranks may be gone, and a gather would wait for them.
        if error is not self.earlier_error and (self.has_run or not isinstance(error, Refused)):
            self._leave_graph()
            return
        self.undo.close()
        for original, weight in self.split.items():
            if not deferred.applies_to(self.site.module):
                original.data = dtensor.gathered(weight.detach())
            original.requires_grad = weight.requires_grad
        for owner, name, original in self.slots:
            if original in self.split:
                owner._parameters[name] = original
