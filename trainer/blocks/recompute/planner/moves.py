"""The moves that the search can make: the ways to get one value out of memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.blocks.recompute.planner.timeline import Action, Choice, Timeline

_MAX_OPERATIONS_PER_MOVE = 48
# Values smaller than this fraction of the largest are not worth a move of their own.
_MIN_RELATIVE_SIZE = 1 / 256
_MIN_OFFLOAD_BYTES = 1024

# Choices that are made together.
Move = tuple[Choice, ...]


@dataclass(frozen=True)
class Options:
    """What the block's settings allow the search to do."""

    layers: Sequence[str] = ()
    """The model's repeated layers, or the modules that the user named."""
    only_layers: bool = False
    """Whether only operations inside ``layers`` may be recomputed."""
    offload: bool = False


class Moves:
    """Lists the moves that are possible in the present state of a ``Timeline``."""

    def __init__(self, timeline: Timeline, options: Options) -> None:
        self.timeline = timeline
        self.operations = timeline.operations
        self.values = timeline.values
        self.offload = options.offload
        layers = set(options.layers)
        calls: dict[str, list[int]] = {}
        for number, operation in enumerate(self.operations):
            for caller in operation.callers:
                if caller.rpartition("#")[0] in layers:
                    calls.setdefault(caller, []).append(number)
                    break
        inside = {number for call in calls.values() for number in call}
        self.allowed = [
            operation.repeatable and (number in inside or not options.only_layers)
            for number, operation in enumerate(self.operations)
        ]
        """For each operation, whether it may be recomputed."""
        self.layers = [self._layer(call) for call in calls.values()]
        """For each call of a layer, the move that keeps only its inputs, as checkpointing the layer would."""
        kept = (value.size for value in self.values if value.producer >= 0 and value.last_use >= 0)
        smallest = max(1, max(kept, default=0) * _MIN_RELATIVE_SIZE)
        self.large = [value.producer >= 0 and value.size >= smallest for value in self.values]

    def _layer(self, call: list[int]) -> Move:
        inside = set(call)
        return tuple(
            (number, Action.ONCE)
            for number in call
            if self.allowed[number]
            and all(
                inside.issuperset(self.timeline.readers[value]) for value in self.operations[number].outputs
            )
        )

    def takes_memory(self, value: int) -> bool:
        """Whether the value is large enough to matter, and is held longer than it would live anyway."""
        return self.large[value] and self.timeline.spans[value][1] > 0

    def is_candidate(self, value: int) -> bool:
        return self.takes_memory(value) and self.timeline.is_kept(value)

    def may_offload(self, value: int) -> bool:
        return self.offload and self.values[value].movable and self.values[value].size >= _MIN_OFFLOAD_BYTES

    def of(self, value: int, repeatedly: bool) -> list[Move]:
        """Returns the moves that could free ``value``. ``repeatedly`` allows several recomputations."""
        producer = self.values[value].producer
        kept = self.timeline.is_kept(value)
        moves: list[Move] = []
        if kept and self.may_offload(value):
            moves.append(((~value, Action.ONCE),))
        if self.timeline.is_dropped(value):
            # Keeping it breaks up a sequence of recomputations whose results would all be in memory at once.
            moves.append(((producer, Action.KEEP),))
        actions = []
        if self.allowed[producer] and kept:
            actions.append(Action.ONCE)
        if self.allowed[producer] and repeatedly:
            actions.append(Action.AGAIN)
        for action in actions:
            for group in self._groups(producer, action):
                moves.append(tuple((number, action) for number in sorted(group)))
        return list(dict.fromkeys(moves))

    def _groups(self, producer: int, action: Action) -> Iterator[set[int]]:
        """Yields sets of operations to recompute together: ``producer`` with ever more ancestors."""
        yield {producer}
        for products in (0, 1, _MAX_OPERATIONS_PER_MOVE):
            group, newly_kept = self._ancestry(producer, products, action)
            yield group
            # Keeping an input instead may pay only once its other cheap readers give up their results too.
            yield group | {
                reader
                for source in newly_kept
                for reader in self.timeline.readers[source]
                if self.allowed[reader] and not self.operations[reader].flops
                if any(map(self.is_candidate, self.operations[reader].outputs))
            }
            if not newly_kept:
                return

    def _ancestry(self, first: int, products: int, action: Action) -> tuple[set[int], set[int]]:
        """Returns an operation with its ancestors, and the values that must be kept to recompute them.

        The walk stops at values that are available anyway, and after ``products`` matrix products.
        """
        timeline = self.timeline
        group = {first}
        newly_kept = set()
        pending = [first]
        for number in pending:
            for value in self.operations[number].inputs:
                producer = self.values[value].producer
                available = timeline.end[value] >= 0 if action == Action.ONCE else timeline.is_kept(value)
                if producer < 0 or producer in group or available:
                    continue
                own_products = int(self.operations[producer].flops > 0)
                if (
                    self.allowed[producer]
                    and products >= own_products
                    and len(group) < _MAX_OPERATIONS_PER_MOVE
                ):
                    products -= own_products
                    group.add(producer)
                    pending.append(producer)
                else:
                    newly_kept.add(value)
        return group, newly_kept
