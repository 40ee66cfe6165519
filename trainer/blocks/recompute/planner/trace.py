"""One forward and backward pass as plain numbers. Time is counted in slots, one for each event."""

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
    """Its place among the producer's results."""
    free_until: int = NEVER
    """The last slot in which it exists anyway, so that keeping it costs nothing."""
    first_use: int = NEVER
    """The slot in which backward first asks for it."""
    last_use: int = -1
    """The slot after which backward lets go of it."""
    movable: bool = True
    """Whether a copy taken when it is first kept is sure to be right."""
    is_state: bool = False
    """Whether a parameter or a buffer holds it when the forward pass ends."""


@dataclass(slots=True)
class Operation:
    place: str
    callers: tuple[str, ...]
    """The module calls that it ran in, outermost first."""
    inputs: list[int]
    outputs: list[int]
    flops: int
    traffic: int
    """Bytes read and written."""
    scratch: int
    """What a second run allocates besides its outputs."""
    repeatable: bool
    random: bool


@dataclass
class Trace:
    operations: list[Operation] = field(default_factory=list)
    """Those of the forward pass, without views."""
    values: list[Value] = field(default_factory=list)
    gradients: list[tuple[int, int]] = field(default_factory=list)
    """The slot in which each parameter gets its gradient, and the size of that."""
    floor: list[int] = field(default_factory=list)
    """The bytes in use in each slot if nothing were kept for backward."""
    flops: int = 0
    """Of both passes."""
    trains: bool = False
    """Whether there was a loss to differentiate."""
    real: bool = False
    """Whether it was taken on real tensors."""
    guessed: bool = False
    """Whether the model asked a fake tensor for its value, and was given 1."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """Garbage in cycles would otherwise be freed at another point in each trace. It is also faster."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
