"""Frees the weights of other stages' layers, and keeps equal what every stage holds."""

import inspect
import traceback
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from trainer.chain import Refused, Site, deferred
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor, stages

_ROUNDING = 1e-4
_UPDATES_WATCHED = 3
PLACEHOLDERS = (
    "Under pipeline, the weights of other stages' layers are meta tensors, which have no values. For all of "
    "them, use trainer.save_checkpoint, or read the module after the fit."
)


class Placement:
    """Puts a meta tensor in the place of each parameter that another stage holds.

    Names, shapes, patterns and the optimizer's groups thus stay the same on all ranks.

    Args:
        site: Where the block runs.
        owners: The stage of each weight that only one stage holds, by name.
    """

    def __init__(self, site: Site, owners: Mapping[str, int]) -> None:
        self.site, self.owners = site, owners
        self.ranks = stages.ranks_of(site.mesh)
        self.originals = dict(site.weights)
        self.local_shapes = {name: dtensor.local(param).shape for name, param in self.originals.items()}
        self.placeholders: dict[Tensor, nn.Parameter] = {}
        for name, param in self.originals.items():
            if not deferred.is_deferred(param):
                # As under DDP, every rank starts from the weights of rank 0.
                self._broadcast(dtensor.local(param), source=0)
            if owners.get(name, self.ranks.rank) != self.ranks.rank:
                self._free(param)
        self._replace(self.placeholders)
        site.layout.staged.update(owners)
        others = set(self.placeholders.values())
        self.hooks = [
            owner.register_state_dict_pre_hook(_warn_of_placeholders)
            for owner in site.module.modules()
            if not others.isdisjoint(owner.parameters(recurse=False))
        ]
        self.frozen: list[dict[str, int]] = []
        """For each of the first updates, the checksums of this stage's frozen weights."""

    @torch.no_grad()
    def _broadcast(self, tensor: Tensor, source: int) -> None:
        if tensor.numel():
            on_device = tensor.data.to(self.site.device)
            self.ranks.broadcast_from_(source, [on_device])
            tensor.data.copy_(on_device)

    def _free(self, param: Tensor) -> None:
        meta = torch.empty(param.shape, dtype=param.dtype, device="meta")
        self.placeholders[param] = nn.Parameter(meta, param.requires_grad)
        param.grad = None
        if not deferred.is_deferred(param):
            _allocate(param, (0,))

    def _replace(self, replacements: Mapping[Tensor, Tensor]) -> None:
        for owner in self.site.module.modules():
            for name, param in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if param in replacements:
                    setattr(owner, name, replacements[param])

    @torch.no_grad()
    def sum_shared_gradients(self) -> None:
        """Sums over the stages the gradients of the weights that all of them hold, which keeps any tie."""
        shared = [w for name, w in self.site.weights.items() if name not in self.owners and w.requires_grad]
        dtensor.match_gradient_placements(shared)
        used = self.ranks.all_reduce_numbers([weight.grad is not None for weight in shared], "max")
        for weight, on_any_stage in zip(shared, used, strict=True):
            if on_any_stage:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else _dense(weight.grad)
        # Under master weights a stage's own gradient has 16 bits, and the zeros of another stage have 32.
        for weight in shared:
            if weight.grad is not None and weight.grad.dtype != weight.dtype:
                weight.grad = weight.grad.to(weight.dtype)
        self.ranks.sum_each_([dtensor.local(weight.grad) for weight in shared if weight.grad is not None])

    def refuse_unequal_gradients(self, params: Mapping[str, Tensor]) -> None:
        """Refuses a step in which a hook has scaled the stages' copies of a gradient differently."""
        shared = [p.grad for name, p in params.items() if name not in self.owners and p.grad is not None]
        if not shared:
            return
        norm = float(torch.nn.utils.get_total_norm(dtensor.local_parts(shared)))
        largest, negative_smallest = self.ranks.all_reduce_numbers([norm, -norm], "max")
        if largest + negative_smallest > _ROUNDING * largest:
            raise Refused(
                "A hook has changed the gradients differently on each stage of the pipeline. It sees only "
                "its own stage's gradients, so a norm over them, as in clip_grad_norm_, is not the whole "
                "model's. Use the clip block instead."
            )

    def refuse_changed_frozen_weights(self) -> None:
        """Refuses a hook that updates a teacher, because ``add_`` silently ignores a meta tensor."""
        if len(self.frozen) == _UPDATES_WATCHED:
            return
        own = {name: self.site.weights[name] for name, at in self.owners.items() if at == self.ranks.rank}
        frozen = {name: dtensor.local(weight) for name, weight in own.items() if not weight.requires_grad}
        now = dict(zip(frozen, checksums(list(frozen.values())).tolist(), strict=True))
        before = self.frozen[-1] if self.frozen else {}
        self.frozen.append(now)
        changed = [name for name, value in now.items() if before.get(name, value) != value]
        if names := [name for of_rank in self.site.world.all_gather_object(changed) for name in of_rank]:
            raise Refused(
                f"A hook changes the frozen weight {names[0]}, as for a teacher that averages the student. "
                "Under pipeline it has the values of its own stage's layers only. For an average to validate "
                "and export, use the ema block, and for a teacher, sharding or tensor_parallel."
            )

    def restore(self, fetch: bool) -> None:
        """Puts the original parameters back. With ``fetch``, all ranks call this for the trained values."""
        for hook in self.hooks:
            hook.remove()
        self._replace({placeholder: original for original, placeholder in self.placeholders.items()})
        for original, placeholder in self.placeholders.items():
            original.requires_grad_(placeholder.requires_grad)
        for name, owner in self.owners.items() if fetch else ():
            if owner != self.ranks.rank:
                _allocate(self.originals[name], self.local_shapes[name])
            self._broadcast(dtensor.local(self.originals[name]), owner)


def _warn_of_placeholders(*_: object) -> None:
    """torch saves meta tensors without complaint, so a task's own file would lack weights unnoticed."""
    frames = traceback.walk_stack(inspect.currentframe().f_back)  # type: ignore[union-attr]
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    callers = (package for package in packages if package not in ("torch", "transformers", "peft"))
    if next(callers, None) not in ("trainer", "pytorch_lightning", "lightning"):
        warnings.warn(f"This state_dict() is incomplete. {PLACEHOLDERS}", stacklevel=1)


def _allocate(param: Tensor, shape: Sequence[int]) -> None:
    """Gives this rank's part of ``param`` new memory of that shape."""
    empty = dtensor.local(param).new_empty(shape)
    if dtensor.is_distributed(param):
        # local() returns an alias, so assigning its data would leave the DTensor as it was.
        dtensor.replace_local(param, empty)
    else:
        param.data = empty


def _dense(grad: Tensor) -> Tensor:
    return grad.to_dense() if grad.is_sparse else grad


class SharedBuffers:
    """Gives all stages the buffers, such as batch norm's statistics, of the stage that really uses each.

    Args:
        site: Where the block runs.
        owners: The stage of each buffer that a step uses, by name.
        layers: The names of the layers.
    """

    def __init__(self, site: Site, owners: Mapping[str, int], layers: Sequence[str]) -> None:
        self.module, self.ranks = site.module, stages.ranks_of(site.mesh)
        saved = site.module.state_dict().keys()
        self.owners = {name: owner for name, owner in owners.items() if name in saved}
        prefixes = tuple(f"{layer}." for layer in layers)
        self._outside = [name for name in self.owners if not name.startswith(prefixes)]

    def outside_layers(self) -> dict[str, Tensor]:
        """Returns the buffers that a step may write to while it skips layers."""
        return {name: self.module.get_buffer(name) for name in self._outside}

    def current(self) -> dict[str, Tensor]:
        """Returns the buffers by name. A module may replace one at any time."""
        return {name: self.module.get_buffer(name) for name in self.owners}

    def checksums(self) -> Tensor:
        return checksums(list(self.current().values()))

    def synchronize(self, before: Tensor) -> None:
        """Broadcasts the buffers that have changed on any stage since they had the checksums ``before``."""
        if not self.owners:
            return
        changed = self.ranks.all_reduce_numbers((self.checksums() != before).tolist(), "max")
        buffers = {
            name: value for (name, value), flag in zip(self.current().items(), changed, strict=True) if flag
        }
        for stage in range(self.ranks.size):
            self.ranks.broadcast_from_(
                stage, [b for name, b in buffers.items() if self.owners[name] == stage]
            )
