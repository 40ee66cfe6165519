"""The steps that a search may take: the ways to get one value out of memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer.blocks.recompute.planner.timeline import Choice, Timeline, Way

_MOST_OPERATIONS_A_STEP = 48
# Values smaller than this part of the largest are not worth a step of their own.
_SMALLEST_SHARE = 1 / 256
_SMALLEST_OFFLOAD = 1024

Step = tuple[Choice, ...]


@dataclass(frozen=True)
class Options:
    layers: Sequence[str] = ()
    """The model's repeated layers, or the modules that the user named."""
    only_layers: bool = False
    offload: bool = False


class Steps:
    def __init__(self, line: Timeline, options: Options) -> None:
        self.line, self.operations, self.values = line, line.operations, line.values
        self.offload = options.offload
        layers = set(options.layers)
        calls: dict[str, list[int]] = {}
        for number, operation in enumerate(self.operations):
            if call := next((call for call in operation.callers if call.rpartition("#")[0] in layers), None):
                calls.setdefault(call, []).append(number)
        inside = {number for call in calls.values() for number in call}
        self.allowed = [
            operation.repeatable and (number in inside or not options.only_layers)
            for number, operation in enumerate(self.operations)
        ]
        self.layers = [self._layer(call) for call in calls.values()]
        """For each call of a layer, the step that keeps only its inputs."""
        kept = (value.size for value in self.values if value.producer >= 0 and value.last_use >= 0)
        smallest = max(1, max(kept, default=0) * _SMALLEST_SHARE)
        self.large = [value.producer >= 0 and value.size >= smallest for value in self.values]

    def _layer(self, call: list[int]) -> Step:
        inside = set(call)
        return tuple(
            (number, Way.ONCE)
            for number in call
            if self.allowed[number]
            and all(inside.issuperset(self.line.readers[value]) for value in self.operations[number].outputs)
        )

    def takes_room(self, value: int) -> bool:
        return self.large[value] and self.line.spans[value][1] > 0

    def is_candidate(self, value: int) -> bool:
        return self.takes_room(value) and self.line.is_kept(value)

    def may_offload(self, value: int) -> bool:
        return self.offload and self.values[value].movable and self.values[value].size >= _SMALLEST_OFFLOAD

    def of(self, value: int, again: bool) -> list[Step]:
        producer, kept = self.values[value].producer, self.line.is_kept(value)
        steps: list[Step] = [((~value, Way.ONCE),)] if kept and self.may_offload(value) else []
        if self.line.is_dropped(value):
            # Keeping it cuts a chain whose results would all come back at once.
            steps.append(((producer, Way.KEEP),))
        ways = [*([Way.ONCE] if kept else []), *([Way.AGAIN] if again else [])]
        for way in ways if self.allowed[producer] else ():
            steps += (
                tuple((number, way) for number in sorted(group)) for group in self._groups(producer, way)
            )
        return list(dict.fromkeys(steps))

    def _groups(self, producer: int, way: Way) -> Iterator[set[int]]:
        yield {producer}
        for products in (0, 1, _MOST_OPERATIONS_A_STEP):
            group, newly_kept = self._ancestry(producer, products, way)
            yield group
            # Keeping an input instead may pay only once its other cheap readers give up their results too.
            yield group | {
                reader
                for source in newly_kept
                for reader in self.line.readers[source]
                if self.allowed[reader] and not self.operations[reader].flops
                if any(map(self.is_candidate, self.operations[reader].outputs))
            }
            if not newly_kept:
                return

    def _ancestry(self, first: int, products: int, way: Way) -> tuple[set[int], set[int]]:
        """An operation and those before it, back to values that are there anyway or to too many products.

        Also returns the values that must then be kept.
        """
        line = self.line
        group, newly_kept, pending = {first}, set(), [first]
        for number in pending:
            for value in self.operations[number].inputs:
                producer = self.values[value].producer
                there = line.end[value] >= 0 if way == Way.ONCE else line.is_kept(value)
                if producer < 0 or producer in group or there:
                    continue
                heavy = self.operations[producer].flops > 0
                if self.allowed[producer] and products >= heavy and len(group) < _MOST_OPERATIONS_A_STEP:
                    products -= heavy
                    group.add(producer)
                    pending.append(producer)
                else:
                    newly_kept.add(value)
        return group, newly_kept
