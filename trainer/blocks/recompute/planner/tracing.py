"""Records a forward and backward pass, keeping nothing for backward, to learn what keeping would cost."""

import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from trainer.blocks.recompute.planner import operations, torch_internals
from trainer.blocks.recompute.planner.heap import Heap, trim
from trainer.blocks.recompute.planner.kernels import Kernels
from trainer.blocks.recompute.planner.operations import Facts, Places, is_dense, is_plain, tensors_in
from trainer.blocks.recompute.planner.outside_writes import OutsideWrites
from trainer.blocks.recompute.planner.plain_paths import plain_paths
from trainer.blocks.recompute.planner.standins import Fake, Real
from trainer.blocks.recompute.planner.trace import NEVER, Operation, Trace, Value, collector_paused
from trainer.blocks.recompute.planner.untouched import untouched

COMPILED = "A pass cannot be traced inside torch.compile."

# Two copies of the CPU generator's state exist while a random operation is redone.
_GENERATOR_BYTES = 2 * 5056
_CUDA_BLOCK = 512
_FILLS = ("fill_", "zero_", "copy_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_")


def trace_pass(
    module: nn.Module,
    forward: Callable[[], Any],
    device: torch.device,
    real: bool,
    batch: Any = None,
    scratch: str | None = None,
) -> Trace:
    """Leaves the module, ``batch`` and the random state as they were.

    ``forward`` returns the loss, or a mapping with a ``loss`` whose other tensors live through backward.
    """
    weights = list(module.parameters())
    mode = next(
        (weight.fake_mode for weight in weights if isinstance(weight, torch_internals.FakeTensor)), None
    )
    with ExitStack() as stack:
        stack.callback(trim)
        stack.enter_context(torch_internals.unset_fake_temporarily())
        stack.enter_context(untouched(module, batch))
        stack.enter_context(_quiet())
        stack.enter_context(collector_paused())
        stack.enter_context(torch.enable_grad())
        # A scripted function changes its kernels after a few calls, and this one must not count.
        stack.enter_context(torch.jit.optimized_execution(False))
        runner = Real(scratch) if real else Fake(weights, mode)
        stack.callback(runner.undo)
        kernels = Kernels(device, frugal=mode is not None, is_stale=runner.is_stale)
        stack.callback(kernels.close)
        # A caller's autocast would otherwise keep the rehearsal's casts of the weights.
        stack.callback(torch.clear_autocast_cache)
        torch.clear_autocast_cache()
        recorder = _Recorder(module, runner, kernels)
        with recorder, torch.autograd.graph.saved_tensors_hooks(recorder.pack, recorder.unpack):
            with recorder.places, plain_paths(module, recorder.hidden_from_tape):
                output = forward()
            recorder.run_backward(output.get("loss") if isinstance(output, Mapping) else output)
        return recorder.finish()


@contextmanager
def _quiet() -> Iterator[None]:
    """The real pass repeats any warning that matters, and a failure of fake tensors is not the user's."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


@dataclass(slots=True)
class _Memory:
    """A storage, through all the writes to it."""

    size: int
    value: int
    born: int = -1
    died: int = NEVER
    first_use: int = NEVER
    last_use: int = -1
    blank: bool = False
    became_gradient: int | None = None


@dataclass
class _Saved:
    load: Callable[[], Tensor]
    memory: _Memory | None = None


class _Recorder(torch_internals.Mode):
    def __init__(self, module: nn.Module, runner: Real, kernels: Kernels) -> None:
        super().__init__()
        self.runner, self.kernels, self.places = runner, kernels, Places(module)
        self.trace = Trace(real=type(runner) is Real)
        self.state = {
            id(t.untyped_storage()) for t in (*module.parameters(), *module.buffers()) if is_dense(t)
        }
        self.live: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self.memories: list[_Memory] = []
        self.watchers: list[Any] = []
        self.extras: list[int] = [0]
        """For each slot, the bytes that exist in it alone."""
        self.outside, self.heap = OutsideWrites(), Heap(0, enabled=self.trace.real)
        self.forward, self.paused, self.hidden = True, False, False

    @property
    def now(self) -> int:
        return len(self.extras) - 1

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def hidden_from_tape(self) -> Iterator[None]:
        self.hidden = True
        try:
            yield
        finally:
            self.hidden = False

    def _at_death(self, thing: Any, memory: _Memory, field: str) -> None:
        self.watchers.append(weakref.ref(thing, lambda _: setattr(memory, field, self.now)))

    def _size(self, tensor: Tensor) -> int:
        if tensor.device.type != self.kernels.device.type:
            return 0
        size = tensor.untyped_storage().nbytes()
        return -(-size // _CUDA_BLOCK) * _CUDA_BLOCK if tensor.is_cuda else size

    def _memory(self, tensor: Tensor, new: bool = False) -> _Memory:
        storage = tensor.untyped_storage()
        if storage not in self.live:
            values = self.trace.values
            memory = self.live[storage] = _Memory(self._size(tensor), len(values), self.now if new else -1)
            values.append(Value(memory.size, is_state=id(storage) in self.state))
            self.memories.append(memory)
            if new:
                self._at_death(storage, memory, "died")
            elif self.forward:
                self.outside.written(tensor, values[-1], made=False)
        return self.live[storage]

    def _read(self, tensors: list[Tensor], overwritten: Sequence[Tensor] = ()) -> list[_Memory]:
        memories = [self._memory(tensor) for tensor in tensors]
        if self.forward:
            self.outside.check([tensor.untyped_storage() for tensor in tensors])
            for tensor, memory in zip(tensors, memories, strict=True):
                if memory.blank and not any(tensor is other for other in overwritten):
                    self.trace.values[memory.value].movable = False
        return memories

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = operations.facts_of(func)
        if self.paused or facts.is_view:
            return func(*args, **kwargs)
        if torch_internals.in_compiled_function():
            raise RuntimeError(COMPILED)
        inputs, written = list(tensors_in((args, kwargs))), facts.writes(args, kwargs)
        if facts.name == "lift_fresh":
            inputs = []  # Its argument is a constant that was made out of sight a moment ago.
        filled = written if facts.name in _FILLS or not self.trace.real else []
        read = self._read(list(filter(is_dense, inputs)), filled)
        older = [tensor for tensor in written if self._memory(tensor).born < 0]
        self.heap.tidy()
        output = self.runner.run(func, args, kwargs, older)
        flops = operations.flops_of(func, args, kwargs, output)
        self.trace.flops += flops
        scratch, output = self.kernels.measure(func, args, kwargs, output, flops)
        self.extras.append(scratch)
        results = operations.results(written, inputs, output)
        for tensor in tensors_in(output):
            for part in torch_internals.sparse_parts(tensor):
                self._memory(part, new=True)
        if self.forward:
            self._note(facts, inputs, [memory.value for memory in read], results, output, flops)
        for tensor in results:
            self._memory(tensor, new=True)
        for memory in read:
            if memory.became_gradient is not None:
                # Something else still needed it, so autograd gave the parameter a copy.
                self.memories.append(_Memory(memory.size, -1, memory.became_gradient, self.now))
                memory.became_gradient = self.now + 1
        return output

    def _note(
        self,
        facts: Facts,
        inputs: list[Tensor],
        read: list[int],
        results: list[Tensor],
        output: Any,
        flops: int,
    ) -> None:
        values, number = self.trace.values, len(self.trace.operations)
        tensors = [*inputs, *tensors_in(output)]
        outputs, scratch = [], self.extras[-1] + facts.random * _GENERATOR_BYTES
        for position, tensor in enumerate(results):
            overwrites = tensor.untyped_storage() in self.live
            memory = self._memory(tensor, new=True)
            if overwrites:
                old = values[memory.value]
                old.free_until, memory.value = self.now - 1, len(values)
                is_state, old.is_state = old.is_state, False
                memory.size = self._size(tensor)
                values.append(Value(memory.size, is_state=is_state))
            self.outside.written(tensor, values[memory.value], made=memory.born >= 0)
            # A collective may still be writing when its call returns.
            values[memory.value].movable = not (facts.collective or self.hidden)
            if memory.born < 0:
                scratch += memory.size
                continue
            values[memory.value].producer, values[memory.value].position = number, position
            memory.blank = facts.uninitialised
            outputs.append(memory.value)
        repeatable = (
            facts.repeatable
            and not self.hidden
            and all(map(is_plain, tensors))
            and not torch_internals.in_backward()
            # A custom autograd function may hand what it makes to a kernel that torch does not see.
            and (torch.is_grad_enabled() or not self.trace.real)
            and (not facts.random or self.kernels.device.type in ("cpu", "cuda"))
            and operations.kernel_settings() == self.kernels.settings
        )
        self.trace.operations.append(
            Operation(
                place="" if self.hidden else self.places.next(facts.name),
                callers=tuple(call for _, call, _ in self.places.stack[1:]),
                inputs=list(dict.fromkeys(read)),
                outputs=outputs,
                flops=flops,
                traffic=sum(tensor.nbytes for tensor in tensors if is_dense(tensor)),
                scratch=scratch,
                repeatable=repeatable,
                random=facts.random,
            )
        )

    def pack(self, tensor: Tensor) -> _Saved:
        with self._pause():
            memory = self._read([tensor])[0] if is_dense(tensor) else None
            if memory is not None and memory.born >= 0 and is_plain(tensor) and self.forward:
                saved = _Saved(self.runner.set_aside(tensor), memory)
            else:
                alias = tensor.detach()
                saved = _Saved(lambda: alias, memory if self.forward else None)
                if memory is not None and memory.born >= 0:
                    self.trace.values[memory.value].movable = False
        if saved.memory is not None:
            saved.memory.last_use = NEVER
            self._at_death(saved, saved.memory, "last_use")
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        with self._pause():
            tensor = saved.load()
        if (memory := saved.memory) is not None:
            if memory.first_use == NEVER:
                self.extras.append(0)
                memory.first_use = self.now
            if tensor.untyped_storage() not in self.live:
                self.live[tensor.untyped_storage()] = memory
                self._at_death(tensor.untyped_storage(), memory, "last_use")
        return tensor

    def run_backward(self, loss: Any) -> None:
        with self._pause():
            self.outside.check()
        self.forward = False
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            return
        leaves, self.trace.trains = _leaves(loss), True
        with ExitStack() as stack, torch_internals.without_autocast():
            for leaf in leaves:
                stack.enter_context(torch_internals.hooks_muted(leaf))
                stack.enter_context(leaf.register_hook(partial(self._deliver, leaf)))
            # Unlike backward(), this reaches neither .grad nor DDP's hooks.
            gradients = torch.autograd.grad(loss, leaves, torch.ones_like(loss), allow_unused=True)
        self.extras.append(0)
        del gradients

    def _deliver(self, leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        """A parameter takes its gradient over if the layouts agree, and gets a copy otherwise."""
        if gradient is None or not is_dense(gradient):
            return gradient
        steps = zip(leaf.shape, leaf.stride(), gradient.stride(), strict=True)
        memory = self._memory(gradient)
        self.trace.gradients.append((self.now, self._size(leaf)))
        if memory.became_gradient is not None or any(size > 1 and a != b for size, a, b in steps):
            return torch.empty_like(leaf).copy_(gradient)
        if gradient.nbytes == gradient.untyped_storage().nbytes():
            memory.became_gradient = self.now
        return gradient

    def finish(self) -> Trace:
        self.watchers.clear()
        trace, end = self.trace, self.now
        changes = [0] * (end + 3)
        for memory in self.memories:
            if memory.born >= 0:
                changes[memory.born] += memory.size
                changes[min(memory.died, end) + 1] -= memory.size
            if memory.value >= 0:
                value = trace.values[memory.value]
                value.free_until = memory.died
                if memory.last_use >= 0:
                    value.last_use = min(memory.last_use, end)
                    value.first_use = min(memory.first_use, value.last_use)
        for operation in trace.operations:
            if not all(trace.values[value].movable for value in (*operation.inputs, *operation.outputs)):
                operation.repeatable = False
        trace.floor = [level + extra for level, extra in zip(accumulate(changes), self.extras, strict=False)]
        trace.guessed = self.runner.guessed
        return trace


def _leaves(loss: Tensor) -> list[Tensor]:
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(loss).node]
    seen, leaves = set(pending), []
    while pending:
        node = pending.pop()
        if type(node).__name__ == "AccumulateGrad":
            leaves.append(node.variable)
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return leaves
