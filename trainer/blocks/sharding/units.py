"""A unit: the weights of one layer, or all that are left over, which are gathered and freed together."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainer.blocks.sharding import torch_internals
from trainer.blocks.sharding.inputs import WritableInputs
from trainer.blocks.sharding.lockstep import Action
from trainer.chain import Refused
from trainer.chain.distributed import dtensor

if TYPE_CHECKING:
    from trainer.blocks.sharding.passes import Passes


class Unit:
    def __init__(
        self,
        passes: "Passes",
        number: int,
        module: nn.Module,
        owners: Sequence[nn.Module],
        dtype: torch.dtype,
    ) -> None:
        """``owners`` hold the weights as attributes, and ``dtype`` is the type that they are gathered in."""
        self.passes, self.number, self.module, self.owners, self.dtype = passes, number, module, owners, dtype
        self.group = torch_internals.Group(module)
        self.pinned = False
        """Whether the whole weights stay until the pass ends, since they are used outside their layer."""
        self.bytes = sum(shard.numel() for shard in self.group.padded_shards()) * dtype.itemsize
        self.group.intercept(gather=self._gather, show=self._show, free=self._free, reduce=self._reduce)
        self.inputs = WritableInputs()
        self.group.intercept_inputs(lambda given, passed: self.inputs.alias(given, passed))
        self.buffers: list[Tensor] = []
        """The memory that all-gathers fill, one tensor for each whole weight."""
        self.unwritten: list[tuple[Tensor, bool]] = []
        """While the weights are whole: this rank's rows of each, and ``requires_grad``, before any write."""
        self.watch(True)

    # Gathering and freeing

    def gather(self) -> None:
        if not self.group.is_whole:
            # The buffers last, so they must not be made for inference alone.
            with torch.inference_mode(False), torch.no_grad():
                self.group.gather()

    def pin(self) -> None:
        self.pinned = True
        self.gather()

    def _gather(self, proceed: Callable[[], None]) -> None:
        if not self.group.is_whole and not self.group.is_on_its_way:
            self.passes.lockstep.wait_for(Action.GATHER, self.number)
            self._count_gather()
            self.group.follow_shards()
        proceed()

    def serve_gather(self) -> None:
        """Sends this rank's rows to ranks that run the layer while this one does not."""
        self.group.follow_shards()
        own = torch.cat(self.group.padded_shards()).to(self.dtype)
        self._count_gather()
        ranks = self.passes.ranks
        torch_internals.collective("all_gather")(own.new_empty(len(own) * ranks.size), own, group=ranks.group)

    def _count_gather(self) -> None:
        self.passes.ranks.bytes_sent += self.bytes * (self.passes.ranks.size - 1)

    def _show(self, proceed: Callable[[], None]) -> None:
        is_new = not self.group.is_whole
        self.watch(False)
        if is_new:
            self.passes.slots.check(self.owners)
        proceed()
        if not self.buffers:
            self.buffers = [whole.data for whole in self.group.wholes]
            self.passes.slots.stands_for.update(zip(self.group.wholes, self.group.shards, strict=True))
        if is_new:
            self.unwritten = list(map(_own_state, self.group.wholes, self.group.shards))

    def _free(self, proceed: Callable[[], None]) -> None:
        if self.group.is_whole and not self.pinned:
            self.keep_writes()
            self.unwritten = []
            self.watch(False)
            proceed()
            self.watch(True)

    @torch.no_grad()
    def keep_writes(self) -> None:
        """A pass may write to its weights, as a codebook does, or freeze them."""
        self.passes.slots.check(self.owners)
        weights = zip(self.group.shards, self.group.wholes, self.buffers, self.unwritten, strict=True)
        for shard, whole, buffer, (old_rows, was_trainable) in weights:
            is_assigned = whole.data_ptr() != buffer.data_ptr() or whole.stride() != buffer.stride()
            if whole.shape != buffer.shape or not whole.untyped_storage().nbytes():
                raise Refused(
                    f"{self.passes.slots.names[shard]}.data was assigned a tensor of another shape, or "
                    "another layer's weight, inside a sharded step. Write with .data.copy_(), or use stage 1."
                )
            # Only what changed is taken, because a hook may have written to the shard meanwhile.
            own, rows = dtensor.local(shard), dtensor.own_shard(whole, shard)
            own.copy_(torch.where(rows != old_rows, rows, own))
            if is_assigned:
                buffer.copy_(whole.clone())
                whole.data = buffer
            if whole.requires_grad != was_trainable:
                shard.requires_grad = whole.requires_grad
        self.group.wait_for_writes()

    def pause(self) -> None:
        """Between forward and backward, hooks such as zero_grad must find what the optimizer holds."""
        self.keep_writes()
        self.unwritten = list(map(_own_state, self.group.wholes, self.group.shards))
        self.group.put_in_module(self.group.shards)

    def abandon(self) -> None:
        """After a failure. Moving the module off its device needs the shards in place, and must not raise."""
        self.pinned = True
        self.watch(False)
        self.group.put_in_module(self.group.shards)

    # Gradients

    def _reduce(self, proceed: Callable[[], None]) -> None:
        if self.passes.in_forward:
            # A step that calls autograd.grad differentiates through these weights again later.
            self.pinned = True
        else:
            self.send_gradients()
        proceed()

    def send_gradients(self) -> None:
        present = [whole.grad is not None for whole in self.group.wholes]
        if any(present):
            self.serve_reduce(self.passes.lockstep.wait_for(Action.REDUCE, self.number, present), own=True)

    def serve_reduce(self, present: Sequence[bool], own: bool = False) -> None:
        chosen = [place for place, is_there in enumerate(present) if is_there]
        wholes = self.group.wholes if own else []
        grads = [wholes[place].grad if own else None for place in chosen]
        for whole in wholes:
            whole.grad = None
        self.passes.reducer.start([self.group.shards[place] for place in chosen], grads)

    # Uses outside the layer's own forward

    def watch(self, on: bool) -> None:
        for owner in self.owners:
            table = dict(dict.items(torch_internals.parameter_table(owner)))
            torch_internals.set_parameter_table(owner, _Watched(table, self, owner) if on else table)

    def unpack(self, tensor: Tensor) -> Tensor:
        """Backward can enter a layer elsewhere than at its output, through an auxiliary loss."""
        self.gather()
        return tensor


def _own_state(whole: Tensor, shard: Tensor) -> tuple[Tensor, bool]:
    return dtensor.own_shard(whole.detach(), shard).clone(), whole.requires_grad


class _Watched(dict[str, Any]):
    """A module's parameters while they are shards. Whoever asks for one during a step gets it whole."""

    def __init__(self, table: dict[str, Any], unit: Unit, owner: nn.Module) -> None:
        super().__init__(table)
        self.unit, self.owner = unit, owner

    @torch.compiler.disable
    def _table(self) -> dict[str, Any]:
        if self.unit.passes.in_forward:
            self.unit.pin()
        return torch_internals.parameter_table(self.owner)

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self._table(), name)

    def items(self) -> Any:
        return dict.items(self._table())

    def values(self) -> Any:
        return dict.values(self._table())


class Copies:
    """Weights that cannot be split, such as scalars. Outside a pass they too are DTensors, as torch's
    optimizers take no mixture."""

    def __init__(self, slots: Sequence[tuple[nn.Module, str, Tensor]], mesh: Any) -> None:
        from torch.distributed.tensor import DTensor, Replicate

        self.slots, self.are_plain = slots, True
        self.pairs: dict[Tensor, Tensor] = {}
        for _, _, plain in slots:
            if plain not in self.pairs:
                value = DTensor.from_local(plain.detach(), mesh, [Replicate()])
                self.pairs[plain] = nn.Parameter(value, plain.requires_grad)

    @torch.no_grad()
    def show(self, plain: bool) -> None:
        if plain == self.are_plain:
            return
        self.are_plain = plain
        for original, copy in self.pairs.items():
            source, target = (copy, original) if plain else (original, copy)
            target.requires_grad = source.requires_grad
            # The two share their memory, until something assigns to the .data of the one that is shown.
            if dtensor.local(copy).is_set_to(original):
                continue
            if plain:
                original.data = dtensor.local(copy)
            else:
                copy.data = original.detach()
        for owner, name, original in self.slots:
            torch_internals.parameter_table(owner)[name] = original if plain else self.pairs[original]
