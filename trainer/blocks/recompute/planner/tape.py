"""Executes a plan during a real forward pass.

The model's Python code runs once. Only single ATen operations are recomputed, below autocast, on the same
bytes and with the same random state. A pass that differs from the traced one keeps more, but computes the
same result.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from trainer.blocks.recompute.planner import operations, torch_internals
from trainer.blocks.recompute.planner.heap import heap_for
from trainer.blocks.recompute.planner.mode_sensitive import hiding_mode_sensitive
from trainer.blocks.recompute.planner.operations import (
    Facts,
    OperationIds,
    View,
    is_dense,
    is_plain,
    tensors_in,
)
from trainer.blocks.recompute.planner.plan import Plan
from trainer.blocks.recompute.planner.saved_values import Argument, Recipe, Value
from trainer.blocks.recompute.planner.stores import Store


@dataclass(slots=True)
class _Memory:
    """The present value of one storage. As in plain autograd, backward sees what was last written to it."""

    value: Value
    saved: bool = False


@dataclass(slots=True)
class _Saved:
    """What autograd holds in place of a tensor that it saves for backward."""

    tensor: Tensor
    """The tensor itself, or an empty alias that shares its version counter."""
    version: int
    memory: _Memory | None = None
    view: View | None = None


class Tape(torch_internals.DispatchMode):
    """Follows ``plan`` for one forward pass, which runs within ``recording()``.

    As a dispatch mode it records a recipe for each operation that the plan recomputes. Through saved-tensor
    hooks it gives autograd those recipes, or copies in ``store``, in place of the tensors.
    """

    def __init__(
        self, module: nn.Module, plan: Plan, device: torch.device, store: Store | None = None
    ) -> None:
        super().__init__()
        self.module = module
        self.plan = plan
        self.device = device
        self.store = store
        self.op_ids = OperationIds(module)
        self.heap = heap_for(plan.peak, device.type == "cpu" and bool(plan.redo or plan.offload))
        self.live: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self.values: weakref.WeakSet[Value] = weakref.WeakSet()
        self.recipe_count = 0
        self.kept = 0
        """After the pass, the bytes that it kept on the device. ``Plan.kept`` is the prediction."""

    @contextmanager
    def recording(self) -> Iterator[None]:
        """The context for the forward pass. Backward runs after it, as usual."""
        try:
            hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
            with (
                self.op_ids,
                hiding_mode_sensitive(self.module, torch_internals.without_dispatch_modes),
                self,
                hooks,
            ):
                yield
        finally:
            self.live.clear()
            if self.store is not None:
                self.store.flush()
            # Autograd holds on to the hooks, and so to the tape, for as long as the graph lives.
            self.store = None
        kept = {value.storage for value in self.values}
        state = (*self.module.parameters(), *self.module.buffers())
        kept -= {tensor.untyped_storage() for tensor in state if is_dense(tensor)}
        self.kept = sum(s.nbytes() for s in kept if s is not None and s.device.type == self.device.type)

    def _memory(self, storage: UntypedStorage) -> _Memory:
        memory = self.live.get(storage)
        if memory is None:
            memory = self.live[storage] = _Memory(Value(storage.nbytes()))
        elif memory.value.storage is None and not storage.resizable():
            # NumPy has been given this memory, and may have written to it.
            memory.value = Value(storage.nbytes())
            if memory.saved:
                self._keep(memory.value, storage)
        return memory

    def _keep(self, value: Value, storage: UntypedStorage) -> None:
        """Makes sure that backward can get ``value``: if it has no recipe, offloads or holds its storage."""
        if value.recipe is not None or value.load is not None or value.storage is not None:
            return
        if value.offloads and self.store is not None:
            value.load = self.store.put(storage)
        else:
            value.storage = storage
            self.values.add(value)

    def _unpack(self, saved: _Saved) -> Tensor:
        self.heap.trim_if_grown()
        return _restore(saved)

    def _pack(self, tensor: Tensor) -> _Saved:
        self.heap.trim_if_grown()
        if not is_dense(tensor):
            return _Saved(tensor.detach(), torch_internals.version(tensor))
        with torch_internals.without_dispatch_modes():
            memory = self._memory(tensor.untyped_storage())
            memory.saved = True
            self._keep(memory.value, tensor.untyped_storage())
            version = torch_internals.version(tensor)
            if isinstance(tensor, nn.Parameter) or not is_plain(tensor):
                return _Saved(tensor if tensor.is_leaf else tensor.detach(), version, memory)
            return _Saved(torch_internals.version_alias(tensor), version, memory, View.of(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = operations.facts_of(func)
        if facts.is_view:
            return func(*args, **kwargs)
        op_id = self.op_ids.next(facts.name)
        redo, offload = self.plan.redo.get(op_id, ()), self.plan.offload.get(op_id, ())
        if not (redo or offload or facts.written):
            return func(*args, **kwargs)
        inputs, written = list(tensors_in((args, kwargs))), facts.writes(args, kwargs)
        recipe = None
        if redo and all(map(is_plain, inputs)):
            recipe = self._recipe(op_id, func, facts, args, kwargs, written)
            recipe.runs = self.plan.repeats.get(op_id, 1)
        for tensor in written:
            self._before_write(tensor.untyped_storage())
        output = func(*args, **kwargs)
        for position, tensor in enumerate(operations.results(written, inputs, output)):
            storage = tensor.untyped_storage()
            value = Value(storage.nbytes(), offloads=position in offload)
            if recipe is not None and position in redo:
                value.recipe = recipe
                recipe.outputs[position] = weakref.ref(value)
            memory = self._memory(storage)
            memory.value = value
            if memory.saved:
                self._keep(value, storage)
        return output

    def _before_write(self, storage: UntypedStorage) -> None:
        """Prepares for an in-place write: recipes get a copy of the old content, and offloading finishes."""
        memory = self.live.get(storage)
        if memory is not None:
            value = memory.value
            if value.watch is not None and value.storage is storage:
                value.storage = storage.clone()
                value.watch = None
            elif value.load is not None and self.store is not None:
                self.store.flush()

    def _recipe(
        self,
        op_id: str,
        func: torch_internals.OpOverload,
        facts: Facts,
        args: Any,
        kwargs: Any,
        written: list[Tensor],
    ) -> Recipe:
        """Records a call for recomputation, and keeps its inputs available."""

        def argument(tensor: Tensor) -> Argument:
            value = self._memory(tensor.untyped_storage()).value
            self._keep(value, tensor.untyped_storage())
            if value.storage is not None and value.watch is None:
                alias = tensor if tensor.is_inference() else torch_internals.version_alias(tensor)
                value.watch = alias, torch_internals.version(tensor)
            return Argument(value, View.of(tensor), any(tensor is other for other in written))

        generator = None
        if facts.random:
            first = next(tensors_in((args, kwargs)), None)
            device = torch.device(kwargs.get("device") or ("cpu" if first is None else first.device))
            generator = facts.argument("generator", args, kwargs) or _default_generator(device)
        self.recipe_count += 1
        return Recipe(
            self.recipe_count,
            op_id,
            func,
            torch_internals.tree_map_only(Tensor, argument, (args, kwargs)),
            generator,
        )


def _default_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    return torch.cuda.default_generators[
        torch.cuda.current_device() if device.index is None else device.index
    ]


def _restore(saved: _Saved) -> Tensor:
    """Returns the tensor that ``saved`` replaced, recomputed or loaded if need be."""
    # Autograd leaves this check to whoever installs hooks.
    if torch_internals.version(saved.tensor) != saved.version:
        shape = list(saved.tensor.shape if saved.view is None else saved.view.shape)
        raise RuntimeError(
            f"A tensor of shape {shape} that is needed for gradient computation has been modified by an "
            "inplace operation. Without recompute, torch.autograd.set_detect_anomaly(True) shows where."
        )
    if saved.memory is None or saved.view is None:
        return saved.tensor
    with torch_internals.without_dispatch_modes():
        return saved.view.on(saved.memory.value.get())
