"""Runs a dry run's operations without lasting effect: on fake tensors, or on real ones with an undo."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import (
    View,
    as_bytes,
    facts_of,
    is_dense,
    is_plain,
    results,
    signature,
    tensors_in,
)
from trainer.blocks.recompute.planner.stores import Disk

# Larger tensors are faked even if they do not depend on a weight.
_MAX_REAL_BYTES = 1 << 26


class RealExecutor:
    """Runs every operation on real tensors.

    Saved activations go to disk, so the plain peak is not reached.
    """

    guessed = False

    def __init__(self, scratch: str | None) -> None:
        self.disk = Disk(scratch)
        self.backups: dict[int, tuple[UntypedStorage, Tensor]] = {}
        self.generators: list[tuple[torch.Generator, Tensor]] = []

    def run(self, func: torch_internals.OpOverload, args: Any, kwargs: Any, preexisting: list[Tensor]) -> Any:
        """Runs one operation.

        It first backs up ``preexisting``, the tensors from before the pass that it writes.
        """
        for storage in (tensor.untyped_storage() for tensor in preexisting):
            if id(storage) not in self.backups:
                self.backups[id(storage)] = storage, as_bytes(storage).to("cpu", copy=True)
        generator = facts_of(func).argument("generator", args, kwargs)
        if generator is not None:
            self.generators.append((generator, generator.get_state()))
        return func(*args, **kwargs)

    def is_stale(self, tensor: Tensor) -> bool:
        """Whether a real tensor lacks a write that the pass made to it."""
        return False

    def stash(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Takes a tensor that autograd saves out of memory, and returns a function that brings it back."""
        view, load = View.of(tensor), self.disk.put(tensor.untyped_storage())
        return lambda: view.on(load())

    def undo(self) -> None:
        """Restores the tensors and generators that the dry run has changed."""
        for storage, content in self.backups.values():
            as_bytes(storage)[: len(content)].copy_(content)
        for generator, state in reversed(self.generators):
            generator.set_state(state)


@dataclass
class _CachedTensor:
    """The metadata of one output in a cached result."""

    view: View


class FakeExecutor(RealExecutor):
    """Runs on fake tensors whatever depends on a weight.

    The rest, such as masks and token counts, is cheap and stays real, because models branch on it.

    Args:
        weights: The model's parameters.
        mode: The mode of those parameters, if they are fake themselves. A model that reads a fake tensor's
            value is then given 1, since there are no real weights to fall back on.
    """

    def __init__(self, weights: Iterable[Tensor], mode: torch_internals.FakeTensorMode | None) -> None:
        super().__init__(None)
        self.may_guess = mode is not None
        self.mode = mode or torch_internals.new_fake_mode()
        self.unknown = weakref.WeakSet(weight.untyped_storage() for weight in weights if is_dense(weight))
        """Real storages whose content must not be used."""
        self.stale: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        """Those of them that the pass has written to, in simulation only."""
        self.cache: dict[Any, Any] = {}

    def is_stale(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self.stale

    def _is_known(self, tensor: Tensor) -> bool:
        return (
            not isinstance(tensor, torch_internals.FakeTensor)
            and tensor.untyped_storage() not in self.unknown
        )

    def run(self, func: torch_internals.OpOverload, args: Any, kwargs: Any, preexisting: list[Tensor]) -> Any:
        facts, inputs = facts_of(func), list(tensors_in((args, kwargs)))
        if facts.collective:
            raise NotImplementedError("the model communicates with other ranks")
        if not all(map(is_dense, inputs)):
            raise NotImplementedError("the model has sparse, nested or wrapped tensors")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if all(map(self._is_known, inputs)) and not torch_internals.in_backward():
            size = 0
            with suppress(Exception):
                output = self._run_fake_cached(func, args, kwargs)
                size = sum(tensor.nbytes for tensor in tensors_in(output))
                if any(tensor.is_cuda for tensor in tensors_in(output)) and not torch.cuda.is_available():
                    return output
            if size <= _MAX_REAL_BYTES:
                return super().run(func, args, kwargs, preexisting)
        if self.may_guess and torch.Tag.data_dependent_output in func.tags:
            self.guessed = True
            dtype = inputs[0].dtype if facts.name == "_local_scalar_dense" else torch.bool
            if dtype == torch.bool:
                return True
            return 1.0 if dtype.is_floating_point else 1
        for tensor in facts.writes(args, kwargs):
            self.unknown.add(tensor.untyped_storage())
            self.stale.add(tensor.untyped_storage())
        return self._run_fake_cached(func, args, kwargs)

    def _run_fake_cached(self, func: torch_internals.OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns the operation's fake outputs. Layers repeat, so most of them come from the cache."""
        key = (func, signature((args, tuple(kwargs.items()))))
        if key in self.cache:
            return torch_internals.tree_map_only(
                _CachedTensor, lambda cached: cached.view.fake(self.mode), self.cache[key]
            )
        output = self._run_fake(func, args, kwargs)
        inputs, outputs = list(tensors_in((args, kwargs))), list(tensors_in(output))
        fresh = all(map(is_plain, outputs)) and len(results([], inputs, output)) == len(outputs) > 0
        if fresh and facts_of(func).is_aten and not facts_of(func).name.startswith(("_unsafe", "unsafe")):
            self.cache[key] = torch_internals.tree_map_only(
                Tensor, lambda tensor: _CachedTensor(View.of(tensor)), output
            )
        return output

    def _run_fake(self, func: torch_internals.OpOverload, args: Any, kwargs: Any) -> Any:
        originals: dict[int, Tensor] = {}

        def convert(tensor: Tensor) -> Tensor:
            if isinstance(tensor, torch_internals.FakeTensor):
                return tensor
            fake = View.of(tensor).fake(self.mode)
            originals[id(fake)] = tensor
            return fake

        args, kwargs = torch_internals.tree_map_only(Tensor, convert, (args, kwargs))
        with self.mode:
            output = func(*args, **kwargs)
        # An in-place operation returns its argument.
        return torch_internals.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), output)

    def stash(self, tensor: Tensor) -> Callable[[], Tensor]:
        return partial(View.of(tensor).fake, self.mode)
