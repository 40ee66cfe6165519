"""Watches the operations and saved tensors of a dry run, and builds a ``Trace`` from them."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from trainer.blocks.recompute.planner import operations, torch_internals
from trainer.blocks.recompute.planner.executors import RealExecutor
from trainer.blocks.recompute.planner.heap import Heap
from trainer.blocks.recompute.planner.kernels import Kernels
from trainer.blocks.recompute.planner.operations import Facts, OperationIds, is_dense, is_plain, tensors_in
from trainer.blocks.recompute.planner.outside_writes import OutsideWrites
from trainer.blocks.recompute.planner.trace import NEVER, Operation, Trace, Value

# Two copies of the CPU generator's state exist while a random operation is recomputed.
_GENERATOR_BYTES = 2 * 5056
# CUDA's caching allocator rounds every size up to a multiple of this.
_CUDA_BLOCK = 512
# In-place operations that overwrite a tensor without reading it.
_FILLS = ("fill_", "zero_", "copy_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_")


class CompiledFunctionError(RuntimeError):
    """The model calls a function under ``torch.compile``, which cannot be traced."""


@dataclass(slots=True)
class _Memory:
    """The life of one storage in slots, through all the writes to it."""

    size: int
    value: int
    """The index of its present value in ``Trace.values``."""
    allocated: int = -1
    """The slot in which it was allocated, or -1 if it is older than the pass."""
    freed: int = NEVER
    first_use: int = NEVER
    last_use: int = -1
    uninitialized: bool = False
    became_gradient: int | None = None
    """The slot in which a parameter took it over as its gradient."""


@dataclass
class _Saved:
    """What autograd holds in place of a tensor that it saves for backward."""

    load: Callable[[], Tensor]
    memory: _Memory | None = None


class TraceRecorder(torch_internals.DispatchMode):
    """The dispatch mode and the saved-tensor hooks that build a ``Trace``."""

    def __init__(self, module: nn.Module, executor: RealExecutor, kernels: Kernels) -> None:
        super().__init__()
        self.executor = executor
        self.kernels = kernels
        self.op_ids = OperationIds(module)
        self.trace = Trace(real=type(executor) is RealExecutor)
        self.state_storages = {
            id(t.untyped_storage()) for t in (*module.parameters(), *module.buffers()) if is_dense(t)
        }
        self.live: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self.memories: list[_Memory] = []
        self.watchers: list[weakref.ref[object]] = []
        self.transient: list[int] = [0]
        """For each slot so far, the bytes that exist only during that slot."""
        self.outside = OutsideWrites()
        self.heap = Heap(0, enabled=self.trace.real)
        self.in_forward = True
        self.paused = False
        self.hidden = False

    @property
    def now(self) -> int:
        """The present slot."""
        return len(self.transient) - 1

    @contextmanager
    def _pause(self) -> Iterator[None]:
        """Keeps the recorder's own operations out of the trace."""
        before = self.paused
        self.paused = True
        try:
            yield
        finally:
            self.paused = before

    @contextmanager
    def hidden_from_tape(self) -> Iterator[None]:
        """Marks operations that the tape will not see, so that the plan leaves them alone."""
        self.hidden = True
        try:
            yield
        finally:
            self.hidden = False

    def _record_when_freed(self, thing: object, memory: _Memory, field: str) -> None:
        """Sets ``field`` of ``memory`` to the slot in which ``thing`` is freed."""
        self.watchers.append(weakref.ref(thing, lambda _: setattr(memory, field, self.now)))

    def _size(self, tensor: Tensor) -> int:
        if tensor.device.type != self.kernels.device.type:
            return 0
        size = tensor.untyped_storage().nbytes()
        return math.ceil(size / _CUDA_BLOCK) * _CUDA_BLOCK if tensor.is_cuda else size

    def _memory(self, tensor: Tensor, new: bool = False) -> _Memory:
        """Returns the record of the tensor's storage. ``new`` says that an unknown one was just allocated."""
        storage = tensor.untyped_storage()
        if storage not in self.live:
            values = self.trace.values
            memory = self.live[storage] = _Memory(self._size(tensor), len(values), self.now if new else -1)
            values.append(Value(memory.size, is_state=id(storage) in self.state_storages))
            self.memories.append(memory)
            if new:
                self._record_when_freed(storage, memory, "freed")
            elif self.in_forward:
                self.outside.record(tensor, values[-1], made=False)
        return self.live[storage]

    def _read(self, tensors: list[Tensor], overwritten: Sequence[Tensor] = ()) -> list[_Memory]:
        """Returns the records of an operation's inputs, and marks uninitialized ones as not movable."""
        memories = [self._memory(tensor) for tensor in tensors]
        if self.in_forward:
            self.outside.check([tensor.untyped_storage() for tensor in tensors])
            for tensor, memory in zip(tensors, memories, strict=True):
                if memory.uninitialized and not any(tensor is other for other in overwritten):
                    self.trace.values[memory.value].movable = False
        return memories

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = operations.facts_of(func)
        if self.paused or facts.is_view:
            return func(*args, **kwargs)
        if torch_internals.in_compiled_function():
            raise CompiledFunctionError("A pass cannot be traced inside torch.compile.")
        inputs, written = list(tensors_in((args, kwargs))), facts.writes(args, kwargs)
        if facts.name == "lift_fresh":
            inputs = []  # Its argument is a constant that torch has just made outside the dispatcher.
        filled = written if facts.name in _FILLS or not self.trace.real else []
        read = self._read(list(filter(is_dense, inputs)), filled)
        preexisting = [tensor for tensor in written if self._memory(tensor).allocated < 0]
        self.heap.trim_if_grown()
        output = self.executor.run(func, args, kwargs, preexisting)
        flops = operations.flops_of(func, args, kwargs, output)
        self.trace.flops += flops
        scratch, output = self.kernels.measure(func, args, kwargs, output, flops)
        self.transient.append(scratch)
        results = operations.results(written, inputs, output)
        for tensor in tensors_in(output):
            for part in torch_internals.sparse_parts(tensor):
                self._memory(part, new=True)
        if self.in_forward:
            self._record_operation(facts, inputs, [memory.value for memory in read], results, output, flops)
        for tensor in results:
            self._memory(tensor, new=True)
        for memory in read:
            if memory.became_gradient is not None:
                # Something else still needed it, so autograd gave the parameter a copy.
                self.memories.append(_Memory(memory.size, -1, memory.became_gradient, self.now))
                memory.became_gradient = self.now + 1
        return output

    def _record_operation(
        self,
        facts: Facts,
        inputs: list[Tensor],
        read: list[int],
        results: list[Tensor],
        output: Any,
        flops: int,
    ) -> None:
        """Adds an operation of the forward pass to the trace, with a new value for each of its results."""
        values, number = self.trace.values, len(self.trace.operations)
        tensors = [*inputs, *tensors_in(output)]
        outputs = []
        scratch = self.transient[-1]
        if facts.random:
            scratch += _GENERATOR_BYTES
        for position, tensor in enumerate(results):
            overwrites = tensor.untyped_storage() in self.live
            memory = self._memory(tensor, new=True)
            if overwrites:
                old = values[memory.value]
                old.alive_until = self.now - 1
                memory.value = len(values)
                memory.size = self._size(tensor)
                values.append(Value(memory.size, is_state=old.is_state))
                old.is_state = False
            self.outside.record(tensor, values[memory.value], made=memory.allocated >= 0)
            # A collective may still be writing when its call returns.
            values[memory.value].movable = not (facts.collective or self.hidden)
            if memory.allocated < 0:
                scratch += memory.size
                continue
            values[memory.value].producer = number
            values[memory.value].position = position
            memory.uninitialized = facts.uninitialized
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
                op_id="" if self.hidden else self.op_ids.next(facts.name),
                callers=tuple(call for _, call, _ in self.op_ids.stack[1:]),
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
        """The hook for a tensor that autograd saves. It takes the tensor out of memory where it can."""
        with self._pause():
            memory = self._read([tensor])[0] if is_dense(tensor) else None
            if memory is not None and memory.allocated >= 0 and is_plain(tensor) and self.in_forward:
                saved = _Saved(self.executor.stash(tensor), memory)
            else:
                alias = tensor.detach()
                saved = _Saved(lambda: alias, memory if self.in_forward else None)
                if memory is not None and memory.allocated >= 0:
                    self.trace.values[memory.value].movable = False
        if saved.memory is not None:
            saved.memory.last_use = NEVER
            self._record_when_freed(saved, saved.memory, "last_use")
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        """The hook for a saved tensor that backward asks for. The first request gets a slot of its own."""
        with self._pause():
            tensor = saved.load()
        memory = saved.memory
        if memory is not None:
            if memory.first_use == NEVER:
                self.transient.append(0)
                memory.first_use = self.now
            if tensor.untyped_storage() not in self.live:
                self.live[tensor.untyped_storage()] = memory
                self._record_when_freed(tensor.untyped_storage(), memory, "last_use")
        return tensor

    def run_backward(self, loss: Any) -> None:
        """Ends the forward pass, and records the backward pass if ``loss`` has one."""
        with self._pause():
            self.outside.check()
        self.in_forward = False
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            return
        self.trace.trains = True
        leaves = _leaves(loss)
        with ExitStack() as stack, torch_internals.without_autocast():
            for leaf in leaves:
                stack.enter_context(torch_internals.hooks_muted(leaf))
                stack.enter_context(leaf.register_hook(partial(self._accumulate_grad, leaf)))
            # Unlike backward(), this reaches neither .grad nor DDP's hooks.
            gradients = torch.autograd.grad(loss, leaves, torch.ones_like(loss), allow_unused=True)
        self.transient.append(0)
        del gradients

    def _accumulate_grad(self, leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        """Imitates autograd: a parameter takes its gradient over if the strides agree, or gets a copy."""
        if gradient is None or not is_dense(gradient):
            return gradient
        dims = zip(leaf.shape, leaf.stride(), gradient.stride(), strict=True)
        memory = self._memory(gradient)
        self.trace.gradients.append((self.now, self._size(leaf)))
        if memory.became_gradient is not None or any(size > 1 and a != b for size, a, b in dims):
            return torch.empty_like(leaf).copy_(gradient)
        if gradient.nbytes == gradient.untyped_storage().nbytes():
            memory.became_gradient = self.now
        return gradient

    def finish(self) -> Trace:
        """Returns the trace, completed with the lifetimes of the values and the baseline memory."""
        self.watchers.clear()
        trace, end = self.trace, self.now
        changes = [0] * (end + 3)
        for memory in self.memories:
            if memory.allocated >= 0:
                changes[memory.allocated] += memory.size
                changes[min(memory.freed, end) + 1] -= memory.size
            if memory.value >= 0:
                value = trace.values[memory.value]
                value.alive_until = memory.freed
                if memory.last_use >= 0:
                    value.last_use = min(memory.last_use, end)
                    value.first_use = min(memory.first_use, value.last_use)
        for operation in trace.operations:
            if not all(trace.values[value].movable for value in (*operation.inputs, *operation.outputs)):
                operation.repeatable = False
        trace.baseline = [
            level + extra for level, extra in zip(accumulate(changes), self.transient, strict=False)
        ]
        trace.guessed = self.executor.guessed
        return trace


def _leaves(loss: Tensor) -> list[Tensor]:
    """Returns the leaf tensors that ``loss`` has gradients for."""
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
