"""Simulates the memory in every slot of a traced pass, for a choice of what to recompute and to offload.

It mirrors what the tape does. A value that is not kept comes back when backward, or a recomputation, first
needs it, and it stays until the last of them is done.
"""

import heapq
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from trainer.blocks.recompute.planner.trace import NEVER, Operation, Trace

# Costs are in FLOPs. Moving a byte counts for little, so all work without matrix products goes first.
_COST_PER_BYTE = 1
_COST_PER_RANDOM_BYTE = 4
_COST_PER_OFFLOADED_BYTE = 16
_COST_PER_CALL = 256
_MAX_RUNS = 8
_EFFORT_PER_TRIAL = 20

_EMPTY = (0, 0)


class Action(IntEnum):
    """What is done about a job."""

    KEEP = 0
    ONCE = 1
    """The operation is recomputed, or the value offloaded."""
    AGAIN = 2
    """Results that only another recomputation has asked for are freed again, and recomputed later."""


Choice = tuple[int, Action]
"""A job and its action. A job is an operation's index for recomputing, or ``~value`` for offloading."""


def _recompute_cost(operation: Operation) -> int:
    per_byte = _COST_PER_RANDOM_BYTE if operation.random else _COST_PER_BYTE
    return _COST_PER_CALL + operation.flops + operation.traffic * per_byte


class Timeline:
    """The memory over time and the cost of the present choices.

    The search tries many changes, so they are incremental: only the affected slots are updated. Every
    assignment goes into ``journal``, so that it can be rolled back.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.operations = trace.operations
        self.values = trace.values
        self.readers: list[list[int]] = [[] for _ in self.values]
        """For each value, the operations that read it."""
        for number, operation in enumerate(self.operations):
            for value in operation.inputs:
                self.readers[value].append(number)
        # One list serves both kinds of job: operations index it from the front, and ``~value`` from the back.
        self.costs = [_recompute_cost(operation) for operation in self.operations]
        self.costs += [_COST_PER_CALL + value.size * _COST_PER_OFFLOADED_BYTE for value in self.values[::-1]]
        self.actions = [Action.KEEP] * len(self.costs)
        self.runs: list[tuple[int, ...]] = [()] * len(self.costs)
        """The slots in which each job is done."""
        self.work: list[frozenset[int]] = [frozenset()] * len(trace.baseline)
        """The jobs of each slot."""
        self.end = [-1] * len(self.values)
        """The last slot that needs each value."""
        self.spans = [_EMPTY] * len(self.values)
        """The range of slots in which each value takes memory that it would not take anyway."""
        self.totals = [0]
        """The total cost. It is a list of one, so that the journal can undo changes to it."""
        self.deltas = np.zeros(len(trace.baseline) + 1)
        """For each slot, the change in the bytes of ``spans``."""
        self.baseline = np.array(trace.baseline, dtype=np.float64)
        """For each slot, the trace's baseline plus what the slot's jobs allocate while they run."""
        self.effort = 0
        """Grows with the time spent on changes, but is the same on every machine."""
        self.journal: list[tuple[Any, int, Any]] = []
        """The list, the index and the old item of every assignment."""
        for value in range(len(self.values)):
            self._update_value(value, set())
        self.journal.clear()

    @property
    def cost(self) -> int:
        return self.totals[0]

    def memory(self) -> np.ndarray:
        """Returns the bytes in use in each slot."""
        return self.deltas[:-1].cumsum() + self.baseline

    def peak(self) -> int:
        return int(self.memory().max())

    def choices(self) -> list[Choice]:
        """Returns the present choices that have an effect."""
        jobs = range(-len(self.values), len(self.operations))
        return [(job, self.actions[job]) for job in jobs if self.runs[job]]

    def is_dropped(self, value: int) -> bool:
        """Whether the value's producer is chosen for recomputation."""
        producer = self.values[value].producer
        return producer >= 0 and self.actions[producer] > 0

    def is_kept(self, value: int) -> bool:
        """Whether the value stays on the device for backward."""
        return self.end[value] >= 0 and not self.is_dropped(value) and not self.actions[~value]

    def rollback(self, journal_length: int) -> None:
        """Undoes all changes since ``journal`` had this length."""
        for table, index, old in reversed(self.journal[journal_length:]):
            table[index] = old
        self.effort += _EFFORT_PER_TRIAL + len(self.journal) - journal_length
        del self.journal[journal_length:]

    def _set(self, table: Any, index: int, new: Any) -> None:
        self.journal.append((table, index, table[index]))
        table[index] = new

    def change(self, choices: Iterable[Choice]) -> None:
        """Applies ``choices``, and updates all that depends on them."""
        pending: list[int] = []
        touched: set[int] = set()
        slots: set[int] = set()
        for job, action in choices:
            self._set(self.actions, job, action)
            if job < 0:
                touched.add(~job)
            else:
                touched.update(self.operations[job].outputs)
                heapq.heappush(pending, -job)
        # An operation's slots follow from those of later ones, so the latest goes first.
        last = None
        while pending:
            number = -heapq.heappop(pending)
            if number == last:
                continue
            last = number
            runs = self._slots_to_run(number)
            if runs == self.runs[number]:
                continue
            operation = self.operations[number]
            self._reschedule(number, runs, slots)
            touched.update(operation.inputs, operation.outputs)
            for value in operation.inputs:
                if self.is_dropped(value):
                    heapq.heappush(pending, -self.values[value].producer)
        for value in touched:
            self._update_value(value, slots)
        for slot in slots:
            if slot >= 0 and (self.work[slot] or self.baseline[slot] != self.trace.baseline[slot]):
                self._set(self.baseline, slot, self.trace.baseline[slot] + self._extra_memory(slot))

    def _slots_to_run(self, number: int) -> tuple[int, ...]:
        """Returns the slots in which an operation must be recomputed under the present choices."""
        if not self.actions[number]:
            return ()
        needs: list[int] = []
        first_use = NEVER
        for value in self.operations[number].outputs:
            first_use = min(first_use, self.values[value].first_use)
            for reader in self.readers[value]:
                needs += self.runs[reader]
        if first_use != NEVER:
            needs.append(first_use)
        if self.actions[number] == Action.ONCE:
            return (min(needs),) if needs else ()
        return tuple(sorted({slot for slot in needs if slot <= first_use})[:_MAX_RUNS])

    def _reschedule(self, job: int, runs: tuple[int, ...], slots: set[int]) -> None:
        """Sets the slots in which ``job`` runs, and adds the affected ones to ``slots``."""
        old = self.runs[job]
        self._set(self.runs, job, runs)
        slots.update(old, runs)
        for slot in {*old} ^ {*runs}:
            self._set(self.work, slot, self.work[slot] ^ {job})
        if len(runs) != len(old):
            self._set(self.totals, 0, self.totals[0] + self.costs[job] * (len(runs) - len(old)))

    def _update_value(self, number: int, slots: set[int]) -> None:
        """Updates when a value is loaded and is in memory, and adds the affected slots to ``slots``."""
        value = self.values[number]
        need, end = value.first_use, value.last_use
        for reader in self.readers[number]:
            if runs := self.runs[reader]:
                need, end = min(need, runs[0]), max(end, runs[-1])
        if end != self.end[number]:
            slots.update((end, self.end[number]))
            self._set(self.end, number, end)
        start = value.alive_until
        loads: tuple[int, ...] = ()
        if self.is_dropped(number):
            start = max(self.runs[value.producer], default=NEVER)
        elif self.actions[~number]:
            start = need
            if need != NEVER:
                loads = (need,)
        if loads != self.runs[~number]:
            self._reschedule(~number, loads, slots)
        span = (start + 1, end + 1) if start < end else _EMPTY
        old = self.spans[number]
        if span != old:
            slots.add(end)
            self._set(self.spans, number, span)
            for (first, after), size in ((old, -value.size), (span, value.size)):
                if after:
                    self._set(self.deltas, first, self.deltas[first] + size)
                    self._set(self.deltas, after, self.deltas[after] - size)

    def _extra_memory(self, slot: int) -> int:
        """Returns how far the slot's jobs raise the memory above what the slot starts with."""
        values, work = self.values, self.work[slot]
        order = sorted(job for job in work if job >= 0)
        loads = {~job for job in work if job < 0}
        last_reader = {value: number for number in order for value in self.operations[number].inputs}
        temporary: set[int] = set()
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
                temporary.update(operation.outputs)
            for value in operation.outputs:
                unused = self.end[value] < slot if last_run else value not in last_reader
                if unused:
                    level -= values[value].size
            for value in operation.inputs:
                if last_reader[value] == number and (value in temporary or self._ends_with_work(value, slot)):
                    level -= values[value].size
        return max(top, level + sum(values[value].size for value in loads))

    def _ends_with_work(self, number: int, slot: int) -> bool:
        """Whether the value is freed as soon as the recomputations of ``slot`` have read it."""
        value = self.values[number]
        return self.end[number] == slot > value.last_use and (
            value.alive_until < slot or not self.is_kept(number)
        )
