"""Tracks forward and backward passes. The model has unsharded weights inside them, and shards between."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.blocks.sharding import torch_internals
from trainer.blocks.sharding.gradients import Reducer, accumulate
from trainer.blocks.sharding.inputs import WritableInputs
from trainer.blocks.sharding.lockstep import Action, Lockstep, Request
from trainer.blocks.sharding.replicated import ReplicatedWeights
from trainer.blocks.sharding.slots import Slots
from trainer.blocks.sharding.units import Unit, UnitContext
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.site import Layout


class _Call(NamedTuple):
    """A running call of a module."""

    hooks: AbstractContextManager[Any]
    """The saved-tensor hooks that it has entered."""
    began_pass: bool
    handled_error: BaseException | None
    """The exception that was being handled when it began. Any other one at its end means that it failed."""


class Passes:
    """Begins and ends the passes of a sharded model, on all ranks together.

    Args:
        ranks: The ranks that share the weights.
        root: The outermost sharded module.
        replicated: The weights that are not sharded.
        slots: Where the modules hold their parameters.
        most_params: The largest number of weights in a unit.
        regathers: Whether a layer is freed after its forward pass, and all-gathered again for backward.
        layout: Says which of a pipeline's runs of layers a pass goes through.
    """

    def __init__(
        self,
        ranks: Ranks,
        root: torch_internals.Root,
        replicated: ReplicatedWeights,
        slots: Slots,
        most_params: int,
        regathers: bool,
        layout: Layout,
    ) -> None:
        self.ranks = ranks
        self.root = root
        self.replicated = replicated
        self.slots = slots
        slots.sharded_of.update(replicated.dtensors)
        self.lockstep = Lockstep(ranks, self._join_collective, self._expected_order, most_params)
        self.regathers = regathers
        self.layout = layout
        self.reducer = Reducer(ranks)
        self.context = UnitContext(ranks, slots, self.lockstep, self.reducer)
        self.units: list[Unit] = []
        self.root_unit: Unit | None = None
        """The unit of the weights outside the layers, which is unsharded throughout a pass."""
        self.in_backward = False
        self.has_run = False
        self._needs_release = False
        self._calls: list[_Call] = []

    def _join_collective(self, request: Request) -> None:
        if request.action == Action.GATHER:
            self.units[request.unit].join_all_gather()
        else:
            self.units[request.unit].join_reduce_scatter(request.present)

    def _expected_order(self, backward: bool) -> list[Request]:
        """Returns the requests of a pass that runs each layer once, in the order of their definition."""
        request = self.lockstep.request
        layers = [unit for unit in self.units if unit is not self.root_unit]
        root = [unit for unit in self.units if unit is self.root_unit]
        if not backward:
            return [request(Action.GATHER, unit.number) for unit in (*root, *layers)]
        gathers = deque(request(Action.GATHER, unit.number) for unit in reversed(layers) if self.regathers)
        order = [gathers.popleft()] if gathers else []
        for unit in (*reversed(layers), *root):
            if gathers:
                # fully_shard prefetches the layer before the one that is running.
                order.append(gathers.popleft())
            trainable = [shard.requires_grad for shard in unit.group.shards]
            if any(trainable):
                order.append(request(Action.REDUCE, unit.number, trainable))
        return order

    def _install_replicated(self, plain: bool) -> None:
        self.slots.check_all()
        self.replicated.install(plain)

    # Forward

    def around(self, run: Callable[[], Any]) -> Any:
        """Calls ``run`` as one forward pass, and returns its result."""
        self._begin_forward()
        try:
            output = run()
        finally:
            self.context.in_forward = False
        self._end_forward(output)
        return output

    def _begin_forward(self) -> None:
        self.release()
        self.lockstep.begin_pass(backward=False, run=self.layout.run)
        self.context.in_forward = True
        self.has_run = True
        self._install_replicated(plain=True)
        with torch.inference_mode(False):
            self.root.begin_forward()
        if self.root_unit is not None:
            self.root_unit.pin()

    def _end_forward(self, output: Any) -> None:
        self.context.in_forward = False
        self.root.end_forward()
        self.lockstep.wait_for(Action.END_OF_PASS)
        self._needs_release = True
        self.slots.refuse_gradients(self.slots.sharded_of)
        for unit in self.units:
            if unit.group.is_unsharded:
                unit.pause()
        self._install_replicated(plain=False)
        results = [tensor for tensor in _tensors(output) if tensor.grad_fn is not None]
        for tensor in results:
            tensor.register_hook(self._begin_backward)
        if not results:
            self.release()

    def add_hooks(self, module: nn.Module, unit: Unit | None) -> None:
        """Tracks the calls of ``module``. One outside any step, as from a callback, is a pass of its own."""
        module.register_forward_pre_hook(_Hook(self._enter, unit), prepend=True)
        module.register_forward_hook(_Hook(self._leave, unit), always_call=True)

    def _enter(self, unit: Unit | None, *_: Any) -> None:
        begins_pass = not self.context.in_forward and not self.in_backward
        if begins_pass:
            self._begin_forward()
        hooks: AbstractContextManager[Any] = nullcontext()
        if unit is not None:
            if torch.is_inference_mode_enabled():
                unit.gather()
            # Hooks that are active already belong to activation checkpointing, which calls the layer again.
            if torch.is_grad_enabled() and not torch_internals.saved_tensors_are_hooked():
                hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unit.unpack)
        hooks.__enter__()
        self._calls.append(_Call(hooks, begins_pass, sys.exception()))

    def _leave(self, unit: Unit | None, module: nn.Module, args: Any, output: Any) -> None:
        if not self._calls:
            return
        call = self._calls.pop()
        call.hooks.__exit__(None, None, None)
        succeeded = sys.exception() is call.handled_error
        if unit is not None:
            inputs = unit.inputs
            unit.inputs = WritableInputs()
            if succeeded:
                inputs.pass_changes_back()
        if call.began_pass:
            self.context.in_forward = False
            if succeeded:
                self._end_forward(output)
        elif self.context.in_forward and not self._calls and succeeded:
            # The step may go on to a collective of its own, such as a log with sync_dist.
            self.lockstep.wait_for(Action.END_OF_CALL)

    # Backward

    def _begin_backward(self, _: Tensor) -> None:
        if self.in_backward or self.context.in_forward:
            return
        self.in_backward = True
        self._needs_release = True
        self.lockstep.begin_pass(backward=True, run=self.layout.run)
        self.root.begin_backward(self._end_backward)
        self._install_replicated(plain=True)
        for unit in self.units:
            unit.group.wait_for_writes()
            if unit.group.is_unsharded:
                unit.group.put_in_module(unit.group.unsharded)
        if self.root_unit is not None:
            self.root_unit.pin()

    def _end_backward(self) -> None:
        for unit in self.units:
            unit.send_gradients()
        self.lockstep.wait_for(Action.END_OF_PASS)
        weights = [shard for unit in self.units for shard in unit.group.shards]
        self.reducer.end_pass(weights if self.lockstep.may_have_extra_collectives else [])
        trainable = [plain for plain in self.replicated.dtensors if plain.requires_grad]
        with torch.no_grad():
            self.ranks.average_gradients_(trainable)
            for plain in trainable:
                if plain.grad is not None:
                    accumulate(self.replicated.dtensors[plain], dtensor.local(plain.grad))
                plain.grad = None
        self._install_replicated(plain=False)
        self.in_backward = False
        self.release()

    def release(self) -> None:
        """Frees all unsharded weights, which the next change to the shards would make stale."""
        if self._needs_release:
            self._needs_release = False
            for unit in self.units:
                unit.pinned = False
            self.root.end_pass()
            for unit in self.units:
                unit.group.free()


class _Hook:
    """A module hook that calls ``method`` with the module's unit, and is never compiled."""

    def __init__(self, method: Callable[..., None], unit: Unit | None) -> None:
        self.method = method
        self.unit = unit

    @torch.compiler.disable
    def __call__(self, *args: Any) -> None:
        self.method(self.unit, *args)


def _tensors(value: Any) -> Iterator[Tensor]:
    """Yields the tensors in a module's output, which may have any of the usual containers."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors(vars(value))
