"""The record of one forward and backward pass, as plain numbers. Time is counted in slots."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

NEVER = 1 << 60


@dataclass(slots=True)
class Value:
    """What a storage holds from one write to the next."""

    size: int
    """Bytes on the planned device."""
    producer: int = -1
    """The operation that wrote it, or -1 if the storage is older than the pass, as a weight's is."""
    position: int = 0
    """Its index among the producer's results."""
    alive_until: int = NEVER
    """The last slot in which it exists anyway, so that keeping it costs nothing."""
    first_use: int = NEVER
    """The slot in which backward first asks for it."""
    last_use: int = -1
    """The slot after which backward releases it, or -1 if autograd does not save it."""
    movable: bool = True
    """Whether it can be offloaded or recomputed: a copy taken when it is first saved is sure to be right."""
    is_state: bool = False
    """Whether a parameter or a buffer holds it when the forward pass ends."""


@dataclass(slots=True)
class Operation:
    """One ATen operation of the forward pass. Its inputs and outputs are indices into ``Trace.values``."""

    op_id: str
    callers: tuple[str, ...]
    """The module calls that it ran in, outermost first."""
    inputs: list[int]
    outputs: list[int]
    flops: int
    traffic: int
    """Bytes read and written."""
    scratch: int
    """The bytes that a recomputation allocates besides its outputs."""
    repeatable: bool
    """Whether recomputing it gives the same bits."""
    random: bool


@dataclass
class Trace:
    """All that the search needs to know about a pass."""

    operations: list[Operation] = field(default_factory=list)
    """The operations of the forward pass in order, without views."""
    values: list[Value] = field(default_factory=list)
    gradients: list[tuple[int, int]] = field(default_factory=list)
    """For each parameter, the slot in which it gets its gradient, and that gradient's bytes."""
    baseline: list[int] = field(default_factory=list)
    """The bytes in use in each slot if nothing were kept for backward."""
    flops: int = 0
    """The FLOPs of forward and backward together."""
    trains: bool = False
    """Whether there was a loss to differentiate."""
    real: bool = False
    """Whether it was taken on real tensors."""
    guessed: bool = False
    """Whether the model asked a fake tensor for its value, and was given 1."""


@contextmanager
def gc_paused() -> Iterator[None]:
    """Disables the garbage collector, which would free cycles at another point in each trace, and is slow."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
