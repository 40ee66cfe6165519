"""Chooses what to redo and to offload, so that the peak is within a limit at a low cost.

A descent takes, again and again, the step that lowers the peak most for its cost. It never looks at the
limit, except to stop. So every limit at or above the lowest peak that it passes is met, and none below.
Effort is counted in trials and never in time, so the same trace always gives the same choice.
"""

import heapq
import math
from bisect import bisect_left
from itertools import chain
from typing import NamedTuple

import numpy as np

from trainer.blocks.recompute.planner.steps import Options, Step, Steps
from trainer.blocks.recompute.planner.timeline import Choice, Timeline, Way
from trainer.blocks.recompute.planner.trace import Trace

# The true maximum does not move while two slots tie for it, so a soft one is lowered. These are its
# widths, as parts of the peak.
_SOFTNESS = (0.04, 0.01, 0.002)
# Steps are rated afresh whenever the peak has fallen to this part.
_ROUND = 0.7
# Each million takes a few seconds. Long unrolled recurrences and very deep models reach these bounds.
_EFFORT = 1_000_000
_EXTRA_EFFORT = 300_000

_Rated = tuple[float, int, Step]


class _Found(NamedTuple):
    peak: float
    """Or the limit, if that is higher."""
    cost: int
    choices: list[Choice]


class Search:
    def __init__(self, trace: Trace, options: Options) -> None:
        self.line = Timeline(trace)
        self.steps = Steps(self.line, options)
        self.plain_peak = self.line.peak()
        self.most_effort = 0

    def whole_layers(self) -> Timeline:
        """Redoes every layer, and offloads what is still kept if that is on offer."""
        self._start(list(chain(*self.steps.layers)))
        kept = filter(self.steps.is_candidate, range(len(self.line.values)))
        self.line.change([(~value, Way.ONCE) for value in kept if self.steps.may_offload(value)])
        return self.line

    def within(self, limit: float) -> Timeline:
        """The cheapest choice found that meets the limit, or else the one with the lowest peak."""
        line, layers = self.line, self.steps.layers
        self._start([])
        if self.plain_peak <= limit:
            return line
        found = [self._reach([], limit)]
        if layers:
            # The first few whole layers are the usual choice by hand, so the plan is never worse than that.
            def fits(count: int) -> bool:
                return self._start(list(chain(*layers[:count]))) <= limit

            found.append(
                self._reach(list(chain(*layers[: bisect_left(range(len(layers)), True, key=fits)])), limit)
            )
        if min(found).peak > limit:
            found += [self._reach(start.choices, limit, again=True) for start in found]
        best = min(found)
        self._start(best.choices)
        if best.peak <= limit:
            self._exchange(limit)
        return line

    def _start(self, choices: list[Choice]) -> int:
        self.line.rollback(0)
        self.line.change(choices)
        return self.line.peak()

    def _reach(self, start: list[Choice], limit: float, again: bool = False) -> _Found:
        self._start(start)
        self._allow(_EXTRA_EFFORT if again else _EFFORT)
        self._descend(limit, again)
        self._allow(_EXTRA_EFFORT)
        reached = max(limit, self.line.peak())
        self._prune(reached, self.line.choices())
        return _Found(reached, self.line.cost, self.line.choices())

    def _allow(self, effort: int) -> None:
        self.most_effort = self.line.effort + effort

    @property
    def _tired(self) -> bool:
        return self.line.effort > self.most_effort

    def _soft_peak(self, width: float) -> float:
        memory = self.line.memory()
        top = memory.max()
        return top + width * math.log(np.exp((memory[memory > top - 12 * width] - top) / width).sum())

    def _rate(self, value: int, width: float, before: float, again: bool) -> _Rated | None:
        """The value's best step, with its cost for each byte gained."""
        line, best = self.line, None
        mark, cost = len(line.journal), line.cost
        for step in self.steps.of(value, again) if self.steps.takes_room(value) else ():
            line.change(step)
            gain = before - self._soft_peak(width)
            if gain > 0.02 * min(line.values[value].size, width):
                rated = (max(line.cost - cost, 1) / gain, value, step)
                best = rated if best is None else min(best, rated)
            line.rollback(mark)
        return best

    def _descend(self, limit: float, again: bool) -> None:
        """Stops within the limit, or else returns to the lowest peak that it passed."""
        line = self.line
        lowest = (line.peak(), len(line.journal))
        for softness in _SOFTNESS:
            idle = 0
            while idle < 2 and lowest[0] > limit and not self._tired:
                before = lowest[0]
                lowest = min(lowest, self._round(limit, softness, again, stuck=idle > 0))
                idle = idle + 1 if lowest[0] == before else 0
        line.rollback(lowest[1])

    def _round(self, limit: float, softness: float, again: bool, stuck: bool) -> tuple[int, int]:
        """Returns the lowest peak that it passed, and the journal's length there."""
        line, steps = self.line, self.steps
        memory = line.memory()
        peak, worst = int(memory.max()), int(memory.argmax())
        width, goal, lowest = softness * peak, max(limit, _ROUND * peak), (peak, len(line.journal))
        soft = self._soft_peak(width)
        values = [
            value
            for value, (first, after) in enumerate(line.spans)
            if first <= worst < after and (stuck or again or line.is_kept(value))
        ]
        ratings = (self._rate(value, width, soft, again) for value in values if not self._tired)
        queue = sorted(filter(None, ratings))
        while queue and peak > goal and not self._tired:
            price, value, _ = heapq.heappop(queue)
            if (rated := self._rate(value, width, soft, again)) is None:
                continue
            if queue and rated[0] > 1.02 * max(price, queue[0][0]):
                heapq.heappush(queue, rated)
                continue
            line.change(rated[2])
            peak, soft = line.peak(), self._soft_peak(width)
            lowest = min(lowest, (peak, len(line.journal)))
            inputs = {source for job, _ in rated[2] if job >= 0 for source in line.operations[job].inputs}
            for source in filter(steps.is_candidate, sorted(inputs)):
                if rated := self._rate(source, width, soft, again):
                    heapq.heappush(queue, rated)
        return lowest

    def _dearest_first(self, choices: list[Choice]) -> list[Choice]:
        return sorted(choices, key=lambda choice: (-self.line.costs[choice[0]], -choice[0]))

    def _prune(self, limit: float, choices: list[Choice]) -> None:
        """Takes back whatever the limit can do without."""
        line = self.line
        for job, way in self._dearest_first(choices):
            for lesser in () if self._tired else (Way.KEEP, Way.ONCE)[:way]:
                mark, cost = len(line.journal), line.cost
                line.change([(job, lesser)])
                if line.cost <= cost and line.peak() <= limit:
                    break
                line.rollback(mark)

    def _exchange(self, limit: float) -> None:
        """Gives up one matrix product at a time, to see whether cheaper steps can take its place."""
        line, allowed = self.line, self.steps.allowed
        self._allow(_EXTRA_EFFORT)
        for job, _ in self._dearest_first(line.choices()):
            if not self._tired and job >= 0 and line.operations[job].flops and line.runs[job]:
                mark, cost = len(line.journal), line.cost
                line.change([(job, Way.KEEP)])
                allowed[job] = False
                self._descend(limit, again=True)
                allowed[job] = True
                if line.peak() <= limit:
                    self._prune(
                        limit, [c for c in line.choices() if c[0] >= 0 and line.operations[c[0]].flops]
                    )
                if line.peak() > limit or line.cost >= cost:
                    line.rollback(mark)
