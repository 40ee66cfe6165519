"""The memory in use in every slot of a traced pass, under a choice of what to redo and to offload.

It follows what the tape does. A value that is not kept comes back when backward, or an operation that is
being redone, first needs it, and it stays until the last of them is done.
"""

import heapq
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from trainer.blocks.recompute.planner.trace import NEVER, Trace

# Costs are in FLOPs. Moving a byte counts for little, so all work without matrix products goes first.
_COST_PER_BYTE = 1
_COST_PER_RANDOM_BYTE = 4
_COST_PER_OFFLOADED_BYTE = 16
_COST_PER_CALL = 256
_MOST_RUNS = 8
_EFFORT_PER_TRIAL = 20

_EMPTY = (0, 0)


class Way(IntEnum):
    KEEP = 0
    ONCE = 1
    """The operation is redone, or the value offloaded."""
    AGAIN = 2
    """Results that only another redone operation has asked for are let go, and made again later."""


Choice = tuple[int, Way]
"""An operation's number, or ``~value`` for offloading, and what happens to it."""


class Timeline:
    """Changes are cheap, since only their neighbourhood is worked out again, and can be rolled back."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.operations, self.values = trace, trace.operations, trace.values
        self.readers: list[list[int]] = [[] for _ in self.values]
        for number, operation in enumerate(self.operations):
            for value in operation.inputs:
                self.readers[value].append(number)
        # One table serves both kinds of job: operations from the front, and ``~value`` from the back.
        self.costs = [
            *(
                _COST_PER_CALL
                + op.flops
                + op.traffic * (_COST_PER_RANDOM_BYTE if op.random else _COST_PER_BYTE)
                for op in self.operations
            ),
            *(_COST_PER_CALL + value.size * _COST_PER_OFFLOADED_BYTE for value in reversed(self.values)),
        ]
        self.ways = [Way.KEEP] * len(self.costs)
        self.runs: list[tuple[int, ...]] = [()] * len(self.costs)
        """The slots in which each job is done."""
        self.work: list[frozenset[int]] = [frozenset()] * len(trace.floor)
        """The jobs of each slot."""
        self.end = [-1] * len(self.values)
        """The last slot that needs each value."""
        self.spans = [_EMPTY] * len(self.values)
        """The range of slots in which each value takes memory that it would not take anyway."""
        self.totals = [0]
        self.steps = np.zeros(len(trace.floor) + 1)
        self.floor = np.array(trace.floor, dtype=np.float64)
        self.effort = 0
        """Grows with the time spent on changes, but is the same on every machine."""
        self.journal: list[tuple[Any, int, Any]] = []
        for value in range(len(self.values)):
            self._settle(value, set())
        self.journal.clear()

    @property
    def cost(self) -> int:
        return self.totals[0]

    def memory(self) -> np.ndarray:
        return self.steps[:-1].cumsum() + self.floor

    def peak(self) -> int:
        return int(self.memory().max())

    def choices(self) -> list[Choice]:
        """Those that have an effect."""
        jobs = range(-len(self.values), len(self.operations))
        return [(job, self.ways[job]) for job in jobs if self.runs[job]]

    def is_dropped(self, value: int) -> bool:
        producer = self.values[value].producer
        return producer >= 0 and self.ways[producer] > 0

    def is_kept(self, value: int) -> bool:
        """Whether it stays on the device for backward."""
        return self.end[value] >= 0 and not self.is_dropped(value) and not self.ways[~value]

    def rollback(self, mark: int) -> None:
        """Returns to when ``journal`` had this length."""
        for table, index, old in reversed(self.journal[mark:]):
            table[index] = old
        self.effort += _EFFORT_PER_TRIAL + len(self.journal) - mark
        del self.journal[mark:]

    def _set(self, table: Any, index: int, new: Any) -> None:
        self.journal.append((table, index, table[index]))
        table[index] = new

    def change(self, choices: Iterable[Choice]) -> None:
        pending: list[int] = []
        touched: set[int] = set()
        slots: set[int] = set()
        for job, way in choices:
            self._set(self.ways, job, way)
            if job < 0:
                touched.add(~job)
            else:
                touched.update(self.operations[job].outputs)
                heapq.heappush(pending, -job)
        # An operation's slots follow from those of later ones, so the latest goes first.
        last = None
        while pending:
            number = -heapq.heappop(pending)
            if number != last and (runs := self._runs(number)) != self.runs[number]:
                operation = self.operations[number]
                self._move(number, runs, slots)
                touched.update(operation.inputs, operation.outputs)
                for value in operation.inputs:
                    if self.is_dropped(value):
                        heapq.heappush(pending, -self.values[value].producer)
            last = number
        for value in touched:
            self._settle(value, slots)
        for slot in slots:
            if slot >= 0 and (self.work[slot] or self.floor[slot] != self.trace.floor[slot]):
                self._set(self.floor, slot, self.trace.floor[slot] + self._surge(slot))

    def _runs(self, number: int) -> tuple[int, ...]:
        if not self.ways[number]:
            return ()
        needs: list[int] = []
        settled = NEVER
        for value in self.operations[number].outputs:
            settled = min(settled, self.values[value].first_use)
            for reader in self.readers[value]:
                needs += self.runs[reader]
        if settled != NEVER:
            needs.append(settled)
        if self.ways[number] == Way.ONCE:
            return (min(needs),) if needs else ()
        return tuple(sorted({slot for slot in needs if slot <= settled})[:_MOST_RUNS])

    def _move(self, job: int, runs: tuple[int, ...], slots: set[int]) -> None:
        old = self.runs[job]
        self._set(self.runs, job, runs)
        slots.update(old, runs)
        for slot in {*old} ^ {*runs}:
            self._set(self.work, slot, self.work[slot] ^ {job})
        if len(runs) != len(old):
            self._set(self.totals, 0, self.totals[0] + self.costs[job] * (len(runs) - len(old)))

    def _settle(self, number: int, slots: set[int]) -> None:
        value = self.values[number]
        need, end = value.first_use, value.last_use
        for reader in self.readers[number]:
            if runs := self.runs[reader]:
                need, end = min(need, runs[0]), max(end, runs[-1])
        if end != self.end[number]:
            slots.update((end, self.end[number]))
            self._set(self.end, number, end)
        start = value.free_until
        loads: tuple[int, ...] = ()
        if self.is_dropped(number):
            start = max(self.runs[value.producer], default=NEVER)
        elif self.ways[~number]:
            start, loads = need, (() if need == NEVER else (need,))
        if loads != self.runs[~number]:
            self._move(~number, loads, slots)
        span = (start + 1, end + 1) if start < end else _EMPTY
        if span != (old := self.spans[number]):
            slots.add(end)
            self._set(self.spans, number, span)
            for (first, after), size in ((old, -value.size), (span, value.size)):
                if after:
                    self._set(self.steps, first, self.steps[first] + size)
                    self._set(self.steps, after, self.steps[after] - size)

    def _surge(self, slot: int) -> int:
        """How far the slot's work rises above the memory that it starts with."""
        values, work = self.values, self.work[slot]
        order = sorted(job for job in work if job >= 0)
        loads = {~job for job in work if job < 0}
        last_reader = {value: number for number in order for value in self.operations[number].inputs}
        fleeting: set[int] = set()
        level = top = 0
        self.effort += len(work)
        for number in order:
            operation = self.operations[number]
            for value in loads.intersection(operation.inputs):
                level += values[value].size
                loads.remove(value)
            for value in operation.outputs:
                level += values[value].size
            top = max(top, level + operation.scratch)
            last_run = self.runs[number][-1] == slot
            if not last_run:
                fleeting.update(operation.outputs)
            for value in operation.outputs:
                if self.end[value] < slot if last_run else value not in last_reader:
                    level -= values[value].size
            for value in operation.inputs:
                if last_reader[value] == number and (value in fleeting or self._ends_with_work(value, slot)):
                    level -= values[value].size
        return max(top, level + sum(values[value].size for value in loads))

    def _ends_with_work(self, number: int, slot: int) -> bool:
        value = self.values[number]
        return self.end[number] == slot > value.last_use and (
            value.free_until < slot or not self.is_kept(number)
        )
