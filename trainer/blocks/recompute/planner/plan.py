"""A plan: which results the tape does not keep, and what the pass then takes."""

import re
from collections import defaultdict
from dataclasses import dataclass

from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.recompute.planner.operations import split_place
from trainer.blocks.recompute.planner.search import Search
from trainer.blocks.recompute.planner.steps import Options
from trainer.blocks.recompute.planner.timeline import Timeline, Way
from trainer.blocks.recompute.planner.trace import Trace, collector_paused

# For what a trace cannot see: Python numbers made into tensors, and what a trainer does to the loss.
_UNSEEN_BYTES = 512
_MOST_GROUPS = 12
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_HEAVY = re.compile("mm$|convolution|attention|rnn")


@dataclass(frozen=True)
class Plan:
    """Plain data, so that it can be sent to other ranks and saved."""

    redo: dict[str, list[int]]
    """For each operation's place, the positions of the results that it makes again in backward."""
    repeats: dict[str, int]
    """How often an operation is redone, where that is more than once."""
    offload: dict[str, list[int]]
    peak: int
    plain_peak: int
    extra_flops: float
    kept: int
    """The bytes that stay on the device from forward to backward, without weights and buffers."""
    offloaded: int
    real: bool

    def describe(self) -> str:
        parts = [f"redoes {_summary(self.redo)}"] if self.redo else []
        if self.offload:
            parts.append(f"offloads {show_bytes(self.offloaded)}: the results of {_summary(self.offload)}")
        return "; ".join(parts) or "keeps everything"


class Planner:
    def __init__(self, trace: Trace, options: Options, prefetches: bool = False) -> None:
        self.trace, self.search = trace, Search(trace, options)
        movable = [value.size for value in trace.values if value.producer >= 0 and value.last_use >= 0]
        self.in_transit = max(movable, default=0) if prefetches else 0
        self.plain_peak = self.search.plain_peak + _UNSEEN_BYTES

    def plan(self, limit: float | None) -> Plan:
        """Within ``limit`` if that is possible, and else as low as is. Without one, redoes whole layers."""
        if limit is None:
            return self.plan_of(self.search.whole_layers())
        reserve = _UNSEEN_BYTES + (self.in_transit if limit < self.plain_peak else 0)
        with collector_paused():
            return self.plan_of(self.search.within(limit - reserve))

    def bears(self, plan: Plan, limit: float | None) -> bool:
        """Whether this pass can follow a plan that was made earlier, and stay within the limit."""
        line, choices = Timeline(self.trace), []
        for number, operation in enumerate(self.trace.operations):
            if operation.place in plan.redo:
                if not operation.repeatable:
                    return False
                choices.append((number, Way.AGAIN if operation.place in plan.repeats else Way.ONCE))
            positions = plan.offload.get(operation.place, ())
            choices += [(~v, Way.ONCE) for v in operation.outputs if line.values[v].position in positions]
        line.change(choices)
        return self.plan_of(line).peak <= (plan.peak if limit is None else limit)

    def plan_of(self, line: Timeline) -> Plan:
        operations, values = self.trace.operations, self.trace.values
        redone = [(operations[job], len(line.runs[job])) for job, _ in line.choices() if job >= 0]
        moved = [values[~job] for job, _ in reversed(line.choices()) if job < 0]
        offload = defaultdict(list)
        for value in moved:
            offload[operations[value.producer].place].append(value.position)
        return Plan(
            redo={op.place: [values[value].position for value in op.outputs] for op, _ in redone},
            repeats={op.place: runs for op, runs in redone if runs > 1},
            offload=dict(offload),
            peak=line.peak() + _UNSEEN_BYTES + (self.in_transit if moved else 0),
            plain_peak=self.plain_peak,
            extra_flops=sum(op.flops * runs for op, runs in redone) / max(self.trace.flops, 1),
            kept=sum(v.size for number, v in enumerate(values) if line.is_kept(number) and not v.is_state),
            offloaded=sum(value.size for value in moved),
            real=self.trace.real,
        )


def _summary(places: dict[str, list[int]]) -> str:
    """Such as ``gelu in blocks.*.mlp.1 (11)``, with the number of modules of that name."""
    modules: dict[str, set[str]] = defaultdict(set)
    operations: dict[str, list[str]] = defaultdict(list)
    for module, operation in map(split_place, places):
        pattern = _INDEX.sub("*", module, count=1)
        modules[pattern].add(module)
        operations[pattern].append(operation.strip("_").removeprefix("native_"))
    groups = []
    for pattern, names in modules.items():
        kinds = sorted(set(operations[pattern]), key=lambda name: (not _HEAVY.search(name), name))
        what = "+".join(kinds if len(kinds) <= 4 else [*kinds[:3], f"{len(kinds) - 3} others"])
        groups.append(
            f"{what} in {f'{pattern} ({len(names)})' if len(names) > 1 else min(names) or 'the task'}"
        )
    more = len(groups) - _MOST_GROUPS
    return ", ".join(groups[:_MOST_GROUPS]) + (f" and in {more} more" if more > 0 else "")
