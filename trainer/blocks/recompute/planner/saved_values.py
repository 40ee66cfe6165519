"""What the tape holds in place of a tensor, and how the tensor is recomputed or loaded.

References run only from a value to its recipe and on to earlier values, so Python's reference counting frees
each storage as soon as nothing can need it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner import operations, torch_internals
from trainer.blocks.recompute.planner.operations import View
from trainer.blocks.recompute.planner.stores import Load


class Value:
    """What a storage holds from one write to the next. It is in memory, offloaded, or to be recomputed."""

    __slots__ = ("__weakref__", "load", "offloads", "recipe", "size", "storage", "watch")

    def __init__(self, size: int, recipe: "Recipe | None" = None, offloads: bool = False) -> None:
        self.size = size
        self.recipe = recipe
        self.offloads = offloads
        self.storage: UntypedStorage | None = None
        self.load: Load | None = None
        self.watch: tuple[Tensor, int] | None = None
        """While a recipe relies on a storage that others can write to: a version alias, and its version then.
        """

    def get(self) -> UntypedStorage:
        """Returns the storage, after recomputing or loading it if it is not in memory."""
        if self.recipe is not None and self.storage is None:
            self.recipe.recompute()
        if self.load is not None:
            self.storage = self.load()
            self.load = None
        assert self.storage is not None
        return self.storage

    @property
    def overwritten(self) -> bool:
        """Whether the storage has been changed in place since a recipe recorded it as an input."""
        if self.watch is None or self.storage is None:
            return False
        return torch_internals.version(self.watch[0]) != self.watch[1] or self.storage.nbytes() != self.size


@dataclass(slots=True)
class Argument:
    """A tensor argument of a recorded call. ``written`` says whether the call changes it in place."""

    value: Value
    view: View
    written: bool


class Recipe:
    """One recorded call of an operation, from which its results can be recomputed.

    Args:
        number: Its position in the forward pass, among the recipes.
        op_id: The operation's id, for messages.
        func: The ATen operator.
        call: ``(args, kwargs)``, with an ``Argument`` in place of each tensor.
        generator: The generator that the operation is about to draw from, if it is random.
    """

    def __init__(
        self,
        number: int,
        op_id: str,
        func: torch_internals.OpOverload,
        call: Any,
        generator: torch.Generator | None,
    ) -> None:
        self.number = number
        self.op_id = op_id
        self.func = func
        self.call = call
        self.inputs = [leaf.value for leaf in torch_internals.tree_leaves(call) if isinstance(leaf, Argument)]
        self.outputs: dict[int, weakref.ref[Value]] = {}
        self.runs = 1
        """How many more times it may have to run."""
        self.random = None if generator is None else (generator, generator.clone_state())
        # Some kernels leave out what only backward needs when gradients are off.
        self.grad_enabled = torch.is_grad_enabled()

    def recompute(self) -> None:
        """Runs this recipe for the last time, after the recipes of any inputs that are not in memory."""
        self.runs = 1
        order = self._with_ancestors()
        last_reader = {id(value): recipe for recipe in order for value in recipe.inputs}
        for recipe in order:
            recipe._run()
            recipe._release(last_reader)

    def _release(self, last_reader: dict[int, "Recipe"]) -> None:
        """Frees the results that will be recomputed later, once no recipe of this round still reads them."""
        for value in (*self.inputs, *(reference() for reference in self.outputs.values())):
            if value is not None and value.recipe is not None and last_reader.get(id(value), self) is self:
                value.storage = None
        if not self.runs:
            self.call = None
            self.inputs = []

    def _with_ancestors(self) -> list["Recipe"]:
        found, pending = {self}, [self]
        while pending:
            for value in pending.pop().inputs:
                if value.recipe is not None and value.recipe not in found:
                    found.add(value.recipe)
                    pending.append(value.recipe)
        return sorted(found, key=lambda recipe: recipe.number)

    def _run(self) -> None:
        if any(value.overwritten for value in self.inputs):
            raise RuntimeError(
                f"recompute: an input of {self.op_id} was changed in place between forward and backward, "
                "so its old value is lost. Change it after backward."
            )
        copies: dict[Value, UntypedStorage] = {}
        for leaf in torch_internals.tree_leaves(self.call):
            if isinstance(leaf, Argument) and leaf.written and leaf.value not in copies:
                copies[leaf.value] = leaf.value.get().clone()

        def tensor_for(argument: Argument) -> Tensor:
            return argument.view.on(
                copies[argument.value] if argument.value in copies else argument.value.get()
            )

        args, kwargs = torch_internals.tree_map_only(Argument, tensor_for, self.call)
        with self._original_context():
            output = self.func(*args, **kwargs)
        written = operations.facts_of(self.func).writes(args, kwargs)
        results = operations.results(written, list(operations.tensors_in((args, kwargs))), output)
        self.runs -= 1
        for position, reference in self.outputs.items():
            value = reference()
            if value is not None:
                value.storage = results[position].untyped_storage()
                value.recipe = self if self.runs else None
                if value.storage.nbytes() != value.size:
                    raise RuntimeError(f"recompute: {self.op_id} gave another size when it ran again.")

    @contextmanager
    def _original_context(self) -> Iterator[None]:
        """Restores the grad mode and the random state of the first run, with autocast off."""
        with torch_internals.without_autocast(), torch.set_grad_enabled(self.grad_enabled):
            if self.random is None:
                yield
                return
            generator, recorded = self.random
            present = generator.get_state()
            generator.set_state(recorded.get_state())
            try:
                yield
            finally:
                generator.set_state(present)
