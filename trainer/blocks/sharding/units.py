"""A unit: weights that are all-gathered and freed together. Each layer is one, and the rest is another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.sharding import torch_internals
from trainer.blocks.sharding.gradients import Reducer
from trainer.blocks.sharding.inputs import WritableInputs
from trainer.blocks.sharding.lockstep import Action, Lockstep
from trainer.blocks.sharding.slots import Slots
from trainer.chain import Refused
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks


@dataclass
class UnitContext:
    """What all units of a model share."""

    ranks: Ranks
    slots: Slots
    lockstep: Lockstep
    reducer: Reducer
    in_forward: bool = False
    """Whether a forward pass is running."""


class Unit:
    """Controls when ``fully_shard`` all-gathers and frees one group of weights, and reduces their gradients.

    Args:
        context: What it shares with the other units.
        number: Its index, which is the same on all ranks.
        module: The module that ``fully_shard`` was called on.
        owners: The modules that hold the weights as attributes.
        dtype: The dtype that the weights are cast to for the all-gather, if any.
    """

    def __init__(
        self,
        context: UnitContext,
        number: int,
        module: nn.Module,
        owners: Sequence[nn.Module],
        dtype: torch.dtype | None,
    ) -> None:
        self.context = context
        self.number = number
        self.module = module
        self.owners = owners
        self.dtype = dtype
        self.group = torch_internals.Group(module)
        self.pinned = False
        """Whether the weights stay unsharded until the pass ends, since they are used outside their layer."""
        padded = self.group.padded_shards()
        self.widths = [shard.numel() for shard in padded]
        self.shard_bytes = sum(shard.numel() * (dtype or shard.dtype).itemsize for shard in padded)
        self.group.intercept(
            all_gather=self._on_all_gather,
            install=self._on_install,
            free=self._on_free,
            backward_done=self._on_backward_done,
        )
        self.inputs = WritableInputs()
        self.group.intercept_inputs(lambda given, passed: self.inputs.alias(given, passed))
        self.buffers: list[Tensor] = []
        """The memory that all-gathers fill, one tensor for each unsharded weight."""
        self.before_writes: list[tuple[Tensor, bool]] = []
        """While the weights are unsharded: this rank's rows of each, and ``requires_grad``, as gathered."""
        self.gather_on_access(True)

    # All-gathering and freeing

    def gather(self) -> None:
        """Makes the weights unsharded, unless they are already."""
        if not self.group.is_unsharded:
            # The buffers are reused in training, so they must not be inference tensors.
            with torch.inference_mode(False), torch.no_grad():
                self.group.gather()

    def pin(self) -> None:
        """Makes the weights unsharded until the pass ends."""
        self.pinned = True
        self.gather()

    def _on_all_gather(self, proceed: Callable[[], None]) -> None:
        if not self.group.is_unsharded and not self.group.is_being_gathered:
            self.context.lockstep.wait_for(Action.GATHER, self.number)
            self._count_all_gather()
            self.group.follow_shards()
        proceed()

    def join_all_gather(self) -> None:
        """Sends this rank's shards to ranks that run the layer while this one does not."""
        self.group.follow_shards()
        shards = [shard.to(self.dtype or shard.dtype) for shard in self.group.padded_shards()]
        if len({shard.dtype for shard in shards}) > 1:
            # As fully_shard sends them.
            shards = [shard.view(torch.uint8) for shard in shards]
        own = torch.cat(shards)
        self._count_all_gather()
        ranks = self.context.ranks
        torch_internals.collective("all_gather")(own.new_empty(len(own) * ranks.size), own, group=ranks.group)

    def _count_all_gather(self) -> None:
        self.context.ranks.bytes_sent += self.shard_bytes * (self.context.ranks.size - 1)

    def _on_install(self, proceed: Callable[[], None]) -> None:
        was_sharded = not self.group.is_unsharded
        self.gather_on_access(False)
        if was_sharded:
            self.context.slots.check(self.owners)
        proceed()
        if not self.buffers:
            self.buffers = [dtensor.local(weight).data for weight in self.group.unsharded]
            self.context.slots.sharded_of.update(zip(self.group.unsharded, self.group.shards, strict=True))
        if was_sharded:
            self._record_values()

    def _on_free(self, proceed: Callable[[], None]) -> None:
        if self.group.is_unsharded and not self.pinned:
            self._keep_writes()
            self.before_writes = []
            self.gather_on_access(False)
            proceed()
            self.gather_on_access(True)

    def _record_values(self) -> None:
        self.before_writes = [
            (self._own_rows(weight).clone(), weight.requires_grad) for weight in self.group.unsharded
        ]

    def _own_rows(self, weight: Tensor) -> Tensor:
        """Returns this rank's rows of an all-gathered weight, which a model axis may still split."""
        values, ranks = dtensor.local(weight).detach(), self.context.ranks
        rows = dtensor.chunk(range(len(values)), ranks.size, ranks.rank)
        return values[rows.start : rows.stop]

    @torch.no_grad()
    def _keep_writes(self) -> None:
        """Applies to the shards what a pass did to the unsharded weights: writes to them, and freezing."""
        self.context.slots.check(self.owners)
        weights = zip(self.group.shards, self.group.unsharded, self.buffers, self.before_writes, strict=True)
        for shard, weight, buffer, (old_rows, was_trainable) in weights:
            values = dtensor.local(weight)
            is_assigned = values.data_ptr() != buffer.data_ptr() or values.stride() != buffer.stride()
            if values.shape != buffer.shape or (values.numel() and not values.untyped_storage().nbytes()):
                raise Refused(
                    f"{self.context.slots.names[shard]}.data was assigned a tensor of another shape, or "
                    "another layer's weight, inside a sharded step. Write with .data.copy_(), or use stage 1."
                )
            # Only changed values are copied, because a hook may have written to the shard meanwhile.
            own = dtensor.local(shard)
            rows = self._own_rows(weight)
            if own.numel():
                own.copy_(torch.where(rows != old_rows, rows, own))
            if is_assigned:
                buffer.copy_(values.clone())
                weight.data = dtensor.from_local(buffer, weight)
            if weight.requires_grad != was_trainable:
                shard.requires_grad = weight.requires_grad
        self.group.wait_for_writes()

    def pause(self) -> None:
        """Puts the shards in the modules until the backward pass, without freeing the unsharded weights.

        Between forward and backward, hooks such as zero_grad must find what the optimizer holds.
        """
        self._keep_writes()
        self._record_values()
        self.group.put_in_module(self.group.shards)

    def abandon(self) -> None:
        """Puts the shards in the modules after a failure, so that moving them off the device cannot raise."""
        self.pinned = True
        self.gather_on_access(False)
        self.group.put_in_module(self.group.shards)

    # Gradients

    def _on_backward_done(self, proceed: Callable[[], None]) -> None:
        if self.context.in_forward:
            # A step that calls autograd.grad differentiates through these weights again later.
            self.pinned = True
        else:
            self.send_gradients()
        proceed()

    def send_gradients(self) -> None:
        """Starts the reduce-scatter of the gradients, if this rank has any."""
        present = [weight.grad is not None for weight in self.group.unsharded]
        if any(present):
            on_any_rank = self.context.lockstep.wait_for(Action.REDUCE, self.number, present)
            self.join_reduce_scatter(on_any_rank, own=True)

    def join_reduce_scatter(self, present: Sequence[bool], own: bool = False) -> None:
        """Reduce-scatters the gradients that are ``present``. Unless ``own``, this rank sends zeros."""
        indices = [index for index, is_present in enumerate(present) if is_present]
        grads: list[Tensor | None] = [None] * len(indices)
        if own:
            weights = self.group.unsharded
            dtensor.match_gradient_placements(weights)
            grads = [dtensor.local(weights[index].grad) for index in indices]
            for weight in weights:
                weight.grad = None
        shards = [self.group.shards[index] for index in indices]
        self.context.reducer.start(shards, grads, [self.widths[index] for index in indices])

    # Uses outside the layer's own forward

    def gather_on_access(self, enabled: bool) -> None:
        """Sets whether reading one of the weights from its module during a step all-gathers them."""
        for owner in self.owners:
            table = dict(dict.items(torch_internals.parameter_table(owner)))
            if enabled:
                table = _GatherOnAccess(table, self, owner)
            torch_internals.set_parameter_table(owner, table)

    def unpack(self, tensor: Tensor) -> Tensor:
        """A saved-tensor hook that all-gathers the weights.

        Through an auxiliary loss, the backward pass can enter a layer elsewhere than at its output.
        """
        self.gather()
        return tensor


class _GatherOnAccess(dict[str, Any]):
    """A module's parameters while they are sharded. Code that reads one during a step gets it unsharded."""

    def __init__(self, table: dict[str, Any], unit: Unit, owner: nn.Module) -> None:
        super().__init__(table)
        self.unit = unit
        self.owner = owner

    @torch.compiler.disable
    def _table(self) -> dict[str, Any]:
        if self.unit.context.in_forward:
            self.unit.pin()
        return torch_internals.parameter_table(self.owner)

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self._table(), name)

    def items(self) -> Any:
        return dict.items(self._table())

    def values(self) -> Any:
        return dict.values(self._table())
