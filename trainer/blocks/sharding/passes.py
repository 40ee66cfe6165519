"""Follows forward and backward passes: the model holds whole weights inside them, and shards between."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.sharding import torch_internals
from trainer.blocks.sharding.gradients import Reducer, accumulate
from trainer.blocks.sharding.inputs import WritableInputs
from trainer.blocks.sharding.lockstep import Action, Lockstep, Request
from trainer.blocks.sharding.slots import Slots
from trainer.blocks.sharding.units import Copies, Unit
from trainer.chain.distributed.group import Ranks


class Passes:
    def __init__(
        self, ranks: Ranks, root: torch_internals.Root, copies: Copies, slots: Slots, most_params: int
    ) -> None:
        self.ranks, self.root, self.copies, self.slots = ranks, root, copies, slots
        slots.stands_for.update(copies.pairs)
        self.lockstep, self.reducer = Lockstep(ranks, self._serve, most_params), Reducer(ranks)
        self.units: list[Unit] = []
        self.rest: Unit | None = None
        """The unit of the weights outside the layers, which is whole throughout a pass."""
        self.in_forward = self.in_backward = self.has_run = False
        self._waiting = False
        self._calls: list[tuple[AbstractContextManager[Any], bool, BaseException | None]] = []

    def _serve(self, request: Request) -> None:
        if request.action == Action.GATHER:
            self.units[request.unit].serve_gather()
        else:
            self.units[request.unit].serve_reduce(request.present)

    def _show_copies(self, plain: bool) -> None:
        self.slots.check_all()
        self.copies.show(plain)

    # Forward

    def around(self, run: Callable[[], Any]) -> Any:
        self._begin_forward()
        try:
            output = run()
        finally:
            self.in_forward = False
        self._end_forward(output)
        return output

    def _begin_forward(self) -> None:
        self.release()
        self.lockstep.begin_pass(backward=False)
        self.in_forward = self.has_run = True
        self._show_copies(plain=True)
        with torch.inference_mode(False):
            self.root.begin_forward()
        if self.rest is not None:
            self.rest.pin()

    def _end_forward(self, output: Any) -> None:
        self.in_forward = False
        self.root.end_forward()
        self.lockstep.wait_for(Action.END_OF_PASS)
        self._waiting = True
        self.slots.refuse_gradients(self.slots.stands_for)
        for unit in self.units:
            if unit.group.is_whole:
                unit.pause()
        self._show_copies(plain=False)
        results = [tensor for tensor in _tensors(output) if tensor.grad_fn is not None]
        for tensor in results:
            tensor.register_hook(self._begin_backward)
        if not results:
            self.release()

    def follow(self, module: nn.Module, unit: Unit | None) -> None:
        """A call of ``module`` from outside any step, as a callback makes, is a pass of its own."""
        module.register_forward_pre_hook(_Hook(self._enter, unit), prepend=True)
        module.register_forward_hook(_Hook(self._leave, unit), always_call=True)

    def _enter(self, unit: Unit | None, *_: Any) -> None:
        opens = not self.in_forward and not self.in_backward
        if opens:
            self._begin_forward()
        context: AbstractContextManager[Any] = nullcontext()
        if unit is not None:
            if torch.is_inference_mode_enabled():
                unit.gather()
            # Hooks that are there already belong to a checkpoint, which calls the layer again by itself.
            if torch.is_grad_enabled() and not torch_internals.saved_tensors_are_hooked():
                context = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unit.unpack)
        context.__enter__()
        self._calls.append((context, opens, sys.exception()))

    def _leave(self, unit: Unit | None, module: nn.Module, args: Any, output: Any) -> None:
        if not self._calls:
            return
        context, opened, error = self._calls.pop()
        context.__exit__(None, None, None)
        if unit is not None:
            inputs, unit.inputs = unit.inputs, WritableInputs()
            if sys.exception() is error:
                inputs.pass_changes_back()
        if opened:
            self.in_forward = False
            if sys.exception() is error:
                self._end_forward(output)
        elif self.in_forward and not self._calls and sys.exception() is error:
            # The step may go on to a collective of its own, such as a log with sync_dist.
            self.lockstep.wait_for(Action.END_OF_CALL)

    # Backward

    def _begin_backward(self, _: Tensor) -> None:
        if self.in_backward or self.in_forward:
            return
        self.in_backward = self._waiting = True
        self.lockstep.begin_pass(backward=True)
        self.root.begin_backward(self._end_backward)
        self._show_copies(plain=True)
        for unit in self.units:
            unit.group.wait_for_writes()
            if unit.group.is_whole:
                unit.group.put_in_module(unit.group.wholes)
        if self.rest is not None:
            self.rest.pin()

    def _end_backward(self) -> None:
        for unit in self.units:
            unit.send_gradients()
        self.lockstep.wait_for(Action.END_OF_PASS)
        weights = [shard for unit in self.units for shard in unit.group.shards]
        self.reducer.end_pass(weights if self.lockstep.served_in_vain else [])
        trainable = [plain for plain in self.copies.pairs if plain.requires_grad]
        with torch.no_grad():
            self.ranks.average_gradients_(trainable)
            for plain in trainable:
                if plain.grad is not None:
                    accumulate(self.copies.pairs[plain], plain.grad)
                plain.grad = None
        self._show_copies(plain=False)
        self.in_backward = False
        self.release()

    def release(self) -> None:
        """Frees all whole weights, which the next change to the shards would make stale."""
        if self._waiting:
            self._waiting = False
            for unit in self.units:
                unit.pinned = False
            self.root.end_pass()
            for unit in self.units:
                unit.group.free()


class _Hook:
    def __init__(self, method: Callable[..., None], unit: Unit | None) -> None:
        self.method, self.unit = method, unit

    @torch.compiler.disable
    def __call__(self, *args: Any) -> None:
        self.method(self.unit, *args)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors(vars(value))
