"""Recipes: immutable descriptions of how to get the values of a tensor's memory, and their evaluation."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.chain.trees import flatten, map_leaves


@dataclass(frozen=True, eq=False)
class Recipe:
    """The contents of one storage. This base class stands for memory that nothing has written to."""

    length: int
    dtype: torch.dtype
    device: torch.device

    def allocate(self) -> Tensor:
        """Returns a flat, uninitialised tensor of the storage's size."""
        # Not torch.empty, which is deferred while a model is built.
        return torch.empty_strided((self.length,), (1,), dtype=self.dtype, device=self.device)


@dataclass(frozen=True, eq=False)
class View:
    """A tensor in a recipe's storage."""

    recipe: Recipe
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def extent(self) -> int:
        """The number of the storage's elements from the view's first to its last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def of(self, storage: Tensor) -> Tensor:
        """Returns this view of a flat tensor that holds the recipe's values."""
        return storage.as_strided(self.shape, self.strides, self.offset)

    def on_meta(self) -> Tensor:
        """Returns a meta tensor with the view's type and layout."""
        return self.of(torch.empty(self.recipe.length, dtype=self.recipe.dtype, device="meta"))


@dataclass(frozen=True, eq=False)
class Stored(Recipe):
    """Values in a file, of which any range can be read alone."""

    read: Callable[[int, int], Tensor]
    """Given a start and a stop, returns those elements as a flat tensor with memory of its own."""


@dataclass(frozen=True, eq=False)
class Call(Recipe):
    """The result of a torch operation. ``View``s stand for the deferred tensors among its arguments."""

    operation: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    strides: tuple[int, ...] | None
    """Those of the result. None if the operation writes to its first argument, whose storage this then is."""
    random_state: Tensor | None = None
    """The state of the generator before an operation that draws random numbers."""
    inputs: list[View] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        leaves = flatten((self.arguments, self.keywords)).values()
        self.inputs.extend(leaf for leaf in leaves if isinstance(leaf, View))


def evaluate(view: View) -> Tensor:
    """Computes a view's values in new memory. Each intermediate result is freed after its last use."""
    order, uses = _calls_in_order(view)
    results: dict[Recipe, Tensor] = {}

    def fetch(part: View, writable: bool = False) -> Tensor:
        recipe = part.recipe
        if isinstance(recipe, Call):
            uses[recipe] -= 1
            if not uses[recipe]:
                return part.of(results.pop(recipe))
            return part.of(results[recipe].clone() if writable else results[recipe])
        if not isinstance(recipe, Stored):
            return part.of(recipe.allocate().zero_())
        if writable:
            return part.of(recipe.read(0, recipe.length))
        start = part.offset if part.extent else 0
        return recipe.read(start, start + part.extent).as_strided(part.shape, part.strides)

    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for call in order:
            results[call] = _run(call, fetch)
        value = fetch(view)
        # A part must not keep the memory of the whole.
        return value.detach() if value.nbytes == value.untyped_storage().nbytes() else value.clone()


def _calls_in_order(view: View) -> tuple[list[Call], Counter[Recipe]]:
    """Returns the calls that a view needs, each after its inputs, and how often each result is used."""
    order: list[Call] = []
    uses: Counter[Recipe] = Counter([view.recipe])
    seen: set[Recipe] = set()
    # Not recursive, because a tensor that is filled row by row has a long history.
    stack = [(view.recipe, False)]
    while stack:
        recipe, is_ready = stack.pop()
        if not isinstance(recipe, Call):
            continue
        if is_ready:
            order.append(recipe)
        elif recipe not in seen:
            seen.add(recipe)
            uses.update(part.recipe for part in recipe.inputs)
            stack.append((recipe, True))
            stack.extend((part.recipe, False) for part in recipe.inputs)
    return order, uses


def _run(call: Call, fetch: Callable[[View, bool], Tensor]) -> Tensor:
    """Returns the flat storage that ``call`` describes."""
    # The argument that is written to comes first, so that it is copied if another argument reads it too.
    arguments, keywords = map_leaves(
        (call.arguments, call.keywords),
        lambda keys, leaf: (
            fetch(leaf, call.strides is None and keys == (0, 0)) if isinstance(leaf, View) else leaf
        ),
    )
    with nullcontext() if call.random_state is None else _drawing_from(call.random_state, keywords):
        result = call.operation(*arguments, **keywords)
    if call.strides is None:
        return arguments[0].as_strided((call.length,), (1,), 0)
    found = (result.stride(), result.dtype, result.untyped_storage().nbytes())
    if found == (call.strides, call.dtype, call.length * call.dtype.itemsize):
        return result.as_strided((call.length,), (1,), 0)
    # A kernel may choose another layout than its meta kernel announced.
    storage = call.allocate()
    storage.as_strided(result.shape, call.strides).copy_(result)
    return storage


def generator_of(keywords: dict[str, Any]) -> torch.Generator:
    """Returns the generator that a CPU operation with these keyword arguments draws from."""
    return keywords.get("generator") or torch.default_generator


@contextmanager
def _drawing_from(state: Tensor, keywords: dict[str, Any]) -> Iterator[None]:
    generator = generator_of(keywords)
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)
