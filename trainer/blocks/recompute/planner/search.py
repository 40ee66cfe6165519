"""Chooses what to recompute and offload, so that the peak is within a limit at a low cost.

A greedy descent repeatedly makes the move that lowers the peak most for its cost. It uses the limit only to
stop, so every limit at or above the lowest peak that it passes is met, and none below. Effort is counted in
trials and never in time, so the same trace always gives the same choice.
"""

import heapq
import math
from bisect import bisect_left
from itertools import chain
from typing import NamedTuple

import numpy as np

from trainer.blocks.recompute.planner.moves import Move, Moves, Options
from trainer.blocks.recompute.planner.timeline import Action, Choice, Timeline
from trainer.blocks.recompute.planner.trace import Trace

# The true maximum does not fall while two slots tie for it, so a soft one (log-sum-exp) is lowered.
# These are its temperatures, as fractions of the peak.
_TEMPERATURES = (0.04, 0.01, 0.002)
# Moves are rated again whenever the peak has fallen to this fraction.
_ROUND = 0.7
# Bounds on ``Timeline.effort``. Each million takes a few seconds. Long unrolled recurrences and very deep
# models reach them.
_EFFORT = 1_000_000
_EXTRA_EFFORT = 300_000

# A move's cost for each byte that it saves, the value that it frees, and the move.
_Rated = tuple[float, int, Move]


class _Solution(NamedTuple):
    """The result of one descent. Solutions compare by peak, and then by cost."""

    peak: float
    """The peak, or the limit if that is higher, so that all solutions within the limit tie."""
    cost: int
    choices: list[Choice]


class Search:
    """Searches for choices on one ``Timeline``, which each public method resets, changes and returns.

    In its methods, ``repeatedly`` allows an operation to be recomputed more than once (``Action.AGAIN``).
    """

    def __init__(self, trace: Trace, options: Options) -> None:
        self.timeline = Timeline(trace)
        self.moves = Moves(self.timeline, options)
        self.plain_peak = self.timeline.peak()
        self.max_effort = 0

    def whole_layers(self) -> Timeline:
        """Recomputes every layer, and offloads what is still kept if offloading is allowed."""
        self._reset_to(list(chain(*self.moves.layers)))
        kept = filter(self.moves.is_candidate, range(len(self.timeline.values)))
        self.timeline.change([(~value, Action.ONCE) for value in kept if self.moves.may_offload(value)])
        return self.timeline

    def within(self, limit: float) -> Timeline:
        """Finds the cheapest choices that meet ``limit``, or else those with the lowest peak."""
        timeline, layers = self.timeline, self.moves.layers
        self._reset_to([])
        if self.plain_peak <= limit:
            return timeline
        found = [self._solve_from([], limit)]
        if layers:
            # The first few whole layers are the usual choice by hand, so the plan is never worse than that.
            def fits(count: int) -> bool:
                return self._reset_to(list(chain(*layers[:count]))) <= limit

            fewest = bisect_left(range(len(layers)), True, key=fits)
            found.append(self._solve_from(list(chain(*layers[:fewest])), limit))
        if min(found).peak > limit:
            found += [self._solve_from(start.choices, limit, repeatedly=True) for start in found]
        best = min(found)
        self._reset_to(best.choices)
        if best.peak <= limit:
            self._swap_out_products(limit)
        return timeline

    def _reset_to(self, choices: list[Choice]) -> int:
        """Makes ``choices`` the only ones, and returns the peak."""
        self.timeline.rollback(0)
        self.timeline.change(choices)
        return self.timeline.peak()

    def _solve_from(self, start: list[Choice], limit: float, repeatedly: bool = False) -> _Solution:
        """Descends from the choices ``start``, and then undoes those that turn out to be needless."""
        self._reset_to(start)
        self._allow_effort(_EXTRA_EFFORT if repeatedly else _EFFORT)
        self._descend(limit, repeatedly)
        self._allow_effort(_EXTRA_EFFORT)
        reached = max(limit, self.timeline.peak())
        self._prune(reached, self.timeline.choices())
        return _Solution(reached, self.timeline.cost, self.timeline.choices())

    def _allow_effort(self, effort: int) -> None:
        self.max_effort = self.timeline.effort + effort

    @property
    def _out_of_effort(self) -> bool:
        return self.timeline.effort > self.max_effort

    def _soft_peak(self, temperature: float) -> float:
        memory = self.timeline.memory()
        top = memory.max()
        return top + temperature * math.log(
            np.exp((memory[memory > top - 12 * temperature] - top) / temperature).sum()
        )

    def _best_move(self, value: int, temperature: float, before: float, repeatedly: bool) -> _Rated | None:
        """Returns the cheapest move per byte that frees ``value``, given the soft peak ``before``."""
        if not self.moves.takes_memory(value):
            return None
        timeline = self.timeline
        best = None
        journal_length, cost = len(timeline.journal), timeline.cost
        for move in self.moves.of(value, repeatedly):
            timeline.change(move)
            gain = before - self._soft_peak(temperature)
            if gain > 0.02 * min(timeline.values[value].size, temperature):
                rated = (max(timeline.cost - cost, 1) / gain, value, move)
                best = rated if best is None else min(best, rated)
            timeline.rollback(journal_length)
        return best

    def _descend(self, limit: float, repeatedly: bool) -> None:
        """Makes moves until the peak is within ``limit``, or else returns to the lowest peak seen."""
        timeline = self.timeline
        lowest = (timeline.peak(), len(timeline.journal))
        for relative_temperature in _TEMPERATURES:
            idle = 0
            while idle < 2 and lowest[0] > limit and not self._out_of_effort:
                before = lowest[0]
                lowest = min(lowest, self._round(limit, relative_temperature, repeatedly, stuck=idle > 0))
                idle = idle + 1 if lowest[0] == before else 0
        timeline.rollback(lowest[1])

    def _round(
        self, limit: float, relative_temperature: float, repeatedly: bool, stuck: bool
    ) -> tuple[int, int]:
        """Rates the moves for the values that are in memory at the peak, and makes the best ones.

        Returns:
            The lowest peak that it passed, and the length of the journal at that point.
        """
        timeline, moves = self.timeline, self.moves
        memory = timeline.memory()
        peak, peak_slot = int(memory.max()), int(memory.argmax())
        temperature = relative_temperature * peak
        goal = max(limit, _ROUND * peak)
        lowest = (peak, len(timeline.journal))
        soft = self._soft_peak(temperature)
        values = [
            value
            for value, (first, after) in enumerate(timeline.spans)
            if first <= peak_slot < after and (stuck or repeatedly or timeline.is_kept(value))
        ]
        ratings = (
            self._best_move(value, temperature, soft, repeatedly)
            for value in values
            if not self._out_of_effort
        )
        queue = sorted(filter(None, ratings))
        while queue and peak > goal and not self._out_of_effort:
            price, value, _ = heapq.heappop(queue)
            # Earlier moves may have changed this rating, so it is checked before the move is made.
            rated = self._best_move(value, temperature, soft, repeatedly)
            if rated is None:
                continue
            if queue and rated[0] > 1.02 * max(price, queue[0][0]):
                heapq.heappush(queue, rated)
                continue
            timeline.change(rated[2])
            peak, soft = timeline.peak(), self._soft_peak(temperature)
            lowest = min(lowest, (peak, len(timeline.journal)))
            inputs = {source for job, _ in rated[2] if job >= 0 for source in timeline.operations[job].inputs}
            for source in filter(moves.is_candidate, sorted(inputs)):
                if rated := self._best_move(source, temperature, soft, repeatedly):
                    heapq.heappush(queue, rated)
        return lowest

    def _costliest_first(self, choices: list[Choice]) -> list[Choice]:
        return sorted(choices, key=lambda choice: (-self.timeline.costs[choice[0]], -choice[0]))

    def _prune(self, limit: float, choices: list[Choice]) -> None:
        """Undoes or weakens each of ``choices`` if the peak then stays within ``limit``."""
        timeline = self.timeline
        for job, action in self._costliest_first(choices):
            if self._out_of_effort:
                break
            for lesser in (Action.KEEP, Action.ONCE)[:action]:
                journal_length, cost = len(timeline.journal), timeline.cost
                timeline.change([(job, lesser)])
                if timeline.cost <= cost and timeline.peak() <= limit:
                    break
                timeline.rollback(journal_length)

    def _has_flops(self, job: int) -> bool:
        return job >= 0 and self.timeline.operations[job].flops > 0

    def _swap_out_products(self, limit: float) -> None:
        """Tries to replace each recomputed matrix product by cheaper moves."""
        timeline, allowed = self.timeline, self.moves.allowed
        self._allow_effort(_EXTRA_EFFORT)
        for job, _ in self._costliest_first(timeline.choices()):
            if not self._out_of_effort and self._has_flops(job) and timeline.runs[job]:
                journal_length, cost = len(timeline.journal), timeline.cost
                timeline.change([(job, Action.KEEP)])
                allowed[job] = False
                self._descend(limit, repeatedly=True)
                allowed[job] = True
                if timeline.peak() <= limit:
                    self._prune(
                        limit, [choice for choice in timeline.choices() if self._has_flops(choice[0])]
                    )
                if timeline.peak() > limit or timeline.cost >= cost:
                    timeline.rollback(journal_length)
