"""What the wrappers of one model share while it runs."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.tensor_parallel.collectives import TensorGroup
from trainer.chain.seeds import derive

Slot = tuple[nn.Module, str]
"""Where a parameter is held: a module, and the attribute's name."""
Change = tuple[Any, str, Any]
"""An object, the name of one of its attributes or parameters, and a new value."""
TOKENS = -2
"""The dimension of the hidden states that sequence parallelism splits."""


class PassState:
    """The state of the forward pass that is under way.

    Args:
        group: The ranks that split the model.
        generator: The default random generator of the device, or None to leave random numbers alone.
    """

    # Without a __dict__, activation checkpointing does not take this for a layer's state and roll it back.
    __slots__ = (
        *("checking", "generator", "group", "inputs", "layouts", "scatter"),
        *("shared_random", "splits", "tokens", "whole"),
    )

    def __init__(self, group: TensorGroup, generator: torch.Generator | None) -> None:
        self.group, self.generator = group, generator
        self.splits: dict[Slot, tuple[int, int]] = {}
        """For each split weight, the dimension that is split and its whole length."""
        self.whole = False
        """Whether the modules hold whole weights, so that they run as they were written."""
        self.checking = False
        self.layouts: dict[nn.Module, Any] = {}
        """The ``Layout`` of each projection of the running pairs, or None if its activations are gathered."""
        self.inputs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        """Inputs of column-wise projections by id and version, each with the form in which they take it."""
        self.tokens: list[int] | None = None
        """While each rank has only its share of the tokens, the size of each share."""
        self.scatter: list[int] | None = None
        """The shares in which row-wise projections should leave their result, if any."""
        self.shared_random: tuple[Tensor, int, Tensor] | None = None
        """While each rank draws its own random numbers: the shared state, its hash, and the rank's first."""

    def local(self, slot: Slot) -> Tensor:
        """Returns this rank's shard of a split weight as a plain tensor, through which its gradient flows."""
        return getattr(*slot).to_local()

    def draw_own_random_numbers(self, own: bool) -> None:
        """Switches between random numbers that all ranks share, and this rank's own.

        Dropout needs equal masks on replicated activations, and independent ones on split activations. The
        rank's seed follows from the shared state, so a recomputation or a resumed run repeats it.
        """
        generator = self.generator
        if generator is None or own == (self.shared_random is not None):
            return
        if self.shared_random is None:
            shared = generator.get_state()
            digest = int.from_bytes(hashlib.blake2b(shared.numpy().tobytes(), digest_size=8).digest())
            generator.manual_seed(derive(digest, self.group.rank))
            self.shared_random = shared, digest, generator.get_state()
            return
        (shared, digest, first), self.shared_random = self.shared_random, None
        if torch.equal(generator.get_state(), first):
            # Without dropout, the model's other random numbers stay those of the unsplit run.
            generator.set_state(shared)
        else:
            generator.manual_seed(derive(digest, "shared"))

    @contextmanager
    def keeping_random_mode(self) -> Iterator[None]:
        """Undoes, on exit, any ``draw_own_random_numbers`` inside."""
        own = self.shared_random is not None
        try:
            yield
        finally:
            self.draw_own_random_numbers(own)


@contextmanager
def changed(changes: Iterable[Change]) -> Iterator[None]:
    """Inside, attributes have other values. A module's parameter can be replaced by any tensor."""
    undo: list[Change] = []
    try:
        for change in changes:
            undo.append(_apply(*change))
        yield
    finally:
        for change in reversed(undo):
            _apply(*change)


def _apply(owner: Any, name: str, value: Any) -> Change:
    if isinstance(owner, nn.Module) and name in owner._parameters:
        before, owner._parameters[name] = owner._parameters[name], value
    else:
        before = getattr(owner, name)
        object.__setattr__(owner, name, value)
    return owner, name, before


def slots_of(module: nn.Module) -> list[Slot]:
    """Returns where ``module`` and its submodules hold parameters."""
    return [
        (owner, name)
        for owner in module.modules()
        for name, param in owner._parameters.items()
        if param is not None
    ]
