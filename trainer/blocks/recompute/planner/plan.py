"""Makes a plan from a trace: what to recompute or offload, and the memory that the pass then takes."""

import re
from collections import defaultdict
from dataclasses import dataclass

from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.recompute.planner.moves import Options
from trainer.blocks.recompute.planner.operations import split_op_id
from trainer.blocks.recompute.planner.search import Search
from trainer.blocks.recompute.planner.timeline import Action, Timeline
from trainer.blocks.recompute.planner.trace import Trace, gc_paused

# A margin for what a trace cannot see: Python numbers made into tensors, and what a trainer does to the loss.
_MARGIN_BYTES = 512
_MAX_GROUPS = 12
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_EXPENSIVE = re.compile("mm$|convolution|attention|rnn")


@dataclass(frozen=True)
class Plan:
    """What to recompute and offload in a pass. Ranks exchange it, and checkpoints save it by field name."""

    redo: dict[str, list[int]]
    """By operation id, the positions of the results that are recomputed in backward."""
    repeats: dict[str, int]
    """By operation id, how often it is recomputed, where that is more than once."""
    offload: dict[str, list[int]]
    """By operation id, the positions of the results that are offloaded."""
    peak: int
    """The predicted peak in bytes."""
    plain_peak: int
    extra_flops: float
    """The recomputed FLOPs, as a fraction of those of the plain pass."""
    kept: int
    """The bytes that stay on the device from forward to backward, without weights and buffers."""
    offloaded: int
    """The bytes that are offloaded."""
    real: bool
    """Whether the trace was taken on real tensors."""

    def describe(self) -> str:
        """Returns what the plan does to which modules, for the user."""
        parts = [f"recomputes {_summary(self.redo)}"] if self.redo else []
        if self.offload:
            parts.append(f"offloads {show_bytes(self.offloaded)}: the results of {_summary(self.offload)}")
        return "; ".join(parts) or "keeps everything"


class Planner:
    """Makes plans for one traced pass.

    Args:
        trace: The pass.
        options: What may be recomputed, and whether offloading is allowed.
        prefetches: Whether the store loads one offloaded storage ahead, which takes memory on the device.
    """

    def __init__(self, trace: Trace, options: Options, prefetches: bool = False) -> None:
        self.trace = trace
        self.search = Search(trace, options)
        movable = [value.size for value in trace.values if value.producer >= 0 and value.last_use >= 0]
        self.prefetch_bytes = max(movable, default=0) if prefetches else 0
        self.plain_peak = self.search.plain_peak + _MARGIN_BYTES

    def plan(self, limit: float | None) -> Plan:
        """Returns a plan whose peak is within ``limit`` bytes if there is one, and else the lowest found.

        Without a limit, the plan recomputes whole layers.
        """
        if limit is None:
            return self.plan_of(self.search.whole_layers())
        reserve = _MARGIN_BYTES + (self.prefetch_bytes if limit < self.plain_peak else 0)
        with gc_paused():
            return self.plan_of(self.search.within(limit - reserve))

    def can_follow(self, plan: Plan, limit: float | None) -> bool:
        """Whether this pass can follow a plan that was made earlier, and stay within the limit."""
        timeline = Timeline(self.trace)
        choices = []
        for number, operation in enumerate(self.trace.operations):
            if operation.op_id in plan.redo:
                if not operation.repeatable:
                    return False
                choices.append((number, Action.AGAIN if operation.op_id in plan.repeats else Action.ONCE))
            positions = plan.offload.get(operation.op_id, ())
            choices += [
                (~v, Action.ONCE) for v in operation.outputs if timeline.values[v].position in positions
            ]
        timeline.change(choices)
        return self.plan_of(timeline).peak <= (plan.peak if limit is None else limit)

    def plan_of(self, timeline: Timeline) -> Plan:
        """Returns the plan for the choices that ``timeline`` holds."""
        operations, values = self.trace.operations, self.trace.values
        recomputed = [(operations[job], len(timeline.runs[job])) for job, _ in timeline.choices() if job >= 0]
        offloaded = [values[~job] for job, _ in reversed(timeline.choices()) if job < 0]
        offload = defaultdict(list)
        for value in offloaded:
            offload[operations[value.producer].op_id].append(value.position)
        return Plan(
            redo={op.op_id: [values[value].position for value in op.outputs] for op, _ in recomputed},
            repeats={op.op_id: runs for op, runs in recomputed if runs > 1},
            offload=dict(offload),
            peak=timeline.peak() + _MARGIN_BYTES + (self.prefetch_bytes if offloaded else 0),
            plain_peak=self.plain_peak,
            extra_flops=sum(op.flops * runs for op, runs in recomputed) / max(self.trace.flops, 1),
            kept=sum(
                v.size for number, v in enumerate(values) if timeline.is_kept(number) and not v.is_state
            ),
            offloaded=sum(value.size for value in offloaded),
            real=self.trace.real,
        )


def _summary(op_ids: dict[str, list[int]]) -> str:
    """Returns a text such as ``gelu in blocks.*.mlp.1 (11)``, where 11 modules match the pattern."""
    modules: dict[str, set[str]] = defaultdict(set)
    operations: dict[str, list[str]] = defaultdict(list)
    for module, operation in map(split_op_id, op_ids):
        pattern = _INDEX.sub("*", module, count=1)
        modules[pattern].add(module)
        operations[pattern].append(operation.strip("_").removeprefix("native_"))
    groups = []
    for pattern, names in modules.items():
        kinds = sorted(set(operations[pattern]), key=lambda name: (not _EXPENSIVE.search(name), name))
        what = "+".join(kinds if len(kinds) <= 4 else [*kinds[:3], f"{len(kinds) - 3} others"])
        if len(names) > 1:
            groups.append(f"{what} in {pattern} ({len(names)})")
        else:
            groups.append(f"{what} in {min(names) or 'the task'}")
    text = ", ".join(groups[:_MAX_GROUPS])
    if len(groups) > _MAX_GROUPS:
        text += f" and in {len(groups) - _MAX_GROUPS} more"
    return text
