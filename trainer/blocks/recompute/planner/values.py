"""What the tape holds in place of a tensor, and how the tensor comes back.

References run only from a value to its recipe and on to earlier values, so Python's reference counts
free each storage as soon as nothing can need it.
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
    """What a storage holds from one write to the next: at hand, in a store, or to be made again."""

    __slots__ = ("__weakref__", "load", "offloads", "recipe", "size", "storage", "watch")

    def __init__(self, size: int, recipe: "Recipe | None" = None, offloads: bool = False) -> None:
        self.size, self.recipe, self.offloads = size, recipe, offloads
        self.storage: UntypedStorage | None = None
        self.load: Load | None = None
        self.watch: tuple[Tensor, int] | None = None
        """Set while a recipe relies on a storage that others can still write to."""

    def get(self) -> UntypedStorage:
        if self.recipe is not None and self.storage is None:
            self.recipe.make()
        if self.load is not None:
            self.storage, self.load = self.load(), None
        assert self.storage is not None
        return self.storage

    @property
    def spoiled(self) -> bool:
        if self.watch is None or self.storage is None:
            return False
        return torch_internals.version(self.watch[0]) != self.watch[1] or self.storage.nbytes() != self.size


@dataclass(slots=True)
class Argument:
    value: Value
    view: View
    written: bool


class Recipe:
    """One call of an operation, with the state that its generator had."""

    def __init__(
        self, number: int, place: str, func: Any, call: Any, generator: torch.Generator | None
    ) -> None:
        self.number, self.place, self.func, self.call = number, place, func, call
        self.inputs = [leaf.value for leaf in torch_internals.tree_leaves(call) if isinstance(leaf, Argument)]
        self.outputs: dict[int, weakref.ref[Value]] = {}
        self.runs = 1
        """How often it is still to run."""
        self.random = None if generator is None else (generator, generator.clone_state())
        # Some kernels leave out what only backward needs when gradients are off.
        self.grad_enabled = torch.is_grad_enabled()

    def make(self) -> None:
        """Runs this recipe for the last time, after those that it waits for."""
        self.runs = 1
        order = self._with_ancestors()
        last_reader = {id(value): recipe for recipe in order for value in recipe.inputs}
        for recipe in order:
            recipe._run()
            recipe._let_go(last_reader)

    def _let_go(self, last_reader: dict[int, "Recipe"]) -> None:
        """Frees the results that will be made again, as soon as nothing is left that reads them now."""
        for value in (*self.inputs, *(reference() for reference in self.outputs.values())):
            if value is not None and value.recipe is not None and last_reader.get(id(value), self) is self:
                value.storage = None
        if not self.runs:
            self.call, self.inputs = None, []

    def _with_ancestors(self) -> list["Recipe"]:
        found, pending = {self}, [self]
        while pending:
            for value in pending.pop().inputs:
                if value.recipe is not None and value.recipe not in found:
                    found.add(value.recipe)
                    pending.append(value.recipe)
        return sorted(found, key=lambda recipe: recipe.number)

    def _run(self) -> None:
        if any(value.spoiled for value in self.inputs):
            raise RuntimeError(
                f"recompute: an input of {self.place} was changed in place between forward and backward, "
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
        with self._as_it_was():
            output = self.func(*args, **kwargs)
        written = operations.facts_of(self.func).writes(args, kwargs)
        results = operations.results(written, list(operations.tensors_in((args, kwargs))), output)
        self.runs -= 1
        for position, reference in self.outputs.items():
            if (value := reference()) is not None:
                value.storage, value.recipe = results[position].untyped_storage(), self if self.runs else None
                if value.storage.nbytes() != value.size:
                    raise RuntimeError(f"recompute: {self.place} gave another size when it ran again.")

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        with torch_internals.without_autocast(), torch.set_grad_enabled(self.grad_enabled):
            if self.random is None:
                yield
                return
            generator, then = self.random
            now = generator.get_state()
            generator.set_state(then.get_state())
            try:
                yield
            finally:
                generator.set_state(now)
