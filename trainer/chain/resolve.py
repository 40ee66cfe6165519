"""The one pure function that turns blocks and a context into a plan, or into a list of problems."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from trainer.chain.block import Block, Pace, Phase, Split, Trait
from trainer.chain.distributed.mesh import DATA_AXES, DATA_PARALLEL, named_axes

_PHASES = list(Phase)


@dataclass(frozen=True)
class OptimizerFacts:
    """What blocks may require of an optimizer."""

    rule: str
    """sgd, adam or adamw for torch's own classes; for any other, its name."""
    options: frozenset[str] = frozenset()
    """The options that are switched on in any group."""
    reevaluates: bool = False
    has_modes: bool = False
    """Whether it has a train mode and an eval mode, as schedule-free optimizers do."""


@dataclass(frozen=True)
class Context:
    """What is known of the run. Whatever is left out raises no problem."""

    optimizers: tuple[OptimizerFacts, ...] = ()
    automatic: bool = True
    world_size: int | None = None


@dataclass(frozen=True)
class Plan:
    """The result of ``resolve``."""

    blocks: tuple[Block, ...]
    """In chain order, whatever order they were given in."""
    problems: tuple[str, ...]
    """Empty if the blocks can run."""

    @property
    def names(self) -> list[str]:
        return [block.name for block in self.blocks]

    @property
    def pace(self) -> Pace:
        return self.data_exchanges[-1].pace if self.data_exchanges else Pace.TOGETHER

    @property
    def axes(self) -> dict[str, int]:
        """The mesh axes that the blocks declare, with their sizes."""
        return {axis: size for block in self.blocks for axis, size in block.mesh_axes().items()}

    @property
    def model_parallel_size(self) -> int:
        """How many ranks hold one replica of the model between them, and see the same batches."""
        return math.prod(size for axis, size in self.axes.items() if axis not in DATA_AXES)

    @property
    def data_exchanges(self) -> list[Block]:
        """The blocks that synchronize gradients between data-parallel ranks, innermost first."""
        return [block for block in self.holders(Phase.EXCHANGE) if _exchange_axes(block) & set(DATA_AXES)]

    def exchange_axes(self, block: Block) -> tuple[str, ...]:
        """The mesh axes along which ``block``, a holder of the exchange phase, synchronizes in this chain."""
        if any(_runs_across_groups(block, other) for other in self.blocks):
            return ("dp_replicate",)
        return named_axes(block.exchange_axis())

    def holders(self, phase: Phase) -> list[Block]:
        """The blocks that claim ``phase``, in the order in which they act."""
        claimants = [block for block in self.blocks if phase in block.phases()]
        if phase is Phase.EXCHANGE:
            return sorted(claimants, key=lambda block: [axis in _exchange_axes(block) for axis in DATA_AXES])
        return sorted(claimants, key=lambda block: (block.order, block.name))


def resolve(blocks: Iterable[Block], context: Context | None = None) -> Plan:
    """Orders ``blocks`` and finds every reason why they cannot run together in ``context``."""
    context = context or Context()
    given = Plan(tuple(blocks), ())
    plan = Plan(tuple(sorted((block.on_mesh(given.axes) for block in given.blocks), key=_chain_order)), ())
    problems = [
        problem for first, second in combinations(plan.blocks, 2) for problem in _conflicts(first, second)
    ]
    problems += mesh_problems(plan, context.world_size)
    for block in plan.blocks:
        problems += _unmet_needs(block, plan, context)
        problems += _rule_problems(block, plan.blocks, context)
    return Plan(plan.blocks, tuple(dict.fromkeys(problems)))


def _chain_order(block: Block) -> tuple[int, int, str]:
    return min(map(_PHASES.index, block.phases()), default=0), block.order, block.name


def _exchange_axes(block: Block) -> set[str]:
    return set(named_axes(block.exchange_axis()))


def _runs_across_groups(block: Block, other: Block) -> bool:
    """Whether ``other`` shards within groups, and leaves only the exchange between them to ``block``."""
    if Trait.SYNCHRONIZES_SHARDS not in block.traits() or other.splits() == Split.NOTHING:
        return False
    synchronizes_groups = Phase.EXCHANGE in other.phases() and _exchange_axes(other) == {"dp_shard"}
    # A group that shards one optimizer's state must make its updates together.
    return "dp_shard" in other.mesh_axes() and (synchronizes_groups or block.pace is Pace.APART)


def _conflicts(first: Block, second: Block) -> Iterator[str]:
    if first.name == second.name:
        yield f"{first.name} is listed twice. Keep one."
        return
    declared = first.conflict(second) or second.conflict(first)
    reason = declared or _pace_conflict(first, second) or _pace_conflict(second, first)
    for axis, size in first.mesh_axes().items():
        if second.mesh_axes().get(axis, size) != size:
            reason = f"they give the mesh axis {axis} the sizes {size} and {second.mesh_axes()[axis]}"
    pair = Plan((first, second), ())
    other_axes = set(pair.exchange_axes(first)).isdisjoint(pair.exchange_axes(second))
    for phase in first.phases():
        if phase.has_one_holder and phase in second.phases() and not (phase is Phase.EXCHANGE and other_axes):
            reason = f"both claim the {phase.value} phase, which has one holder"
            if declared:
                reason += f", and {declared}"
    if reason:
        yield f"{first.name} and {second.name} cannot run together: {reason}. Remove one of them."


def _pace_conflict(block: Block, other: Block) -> str | None:
    if block.pace is Pace.FREE and other.mesh_axes():
        return f"the workers of {block.name} never wait for each other, as the ranks of a mesh axis must"
    # A block that declares axes splits along those alone, and so leaves whole replicas.
    keeps_replicas = bool(other.mesh_axes()) and Trait.SYNCHRONIZES_SHARDS in block.traits()
    if block.pace is not Pace.TOGETHER and other.splits() != Split.NOTHING and not keeps_replicas:
        return f"under {block.name} each rank has a model of its own, and {other.name} shards a single one"
    if block.pace is Pace.FREE and Phase.AFTER_UPDATE in other.phases() and len(other.phases()) > 1:
        return f"{other.name} would act after updates on the servers, and in its other phases on the workers"
    return None


def mesh_problems(plan: Plan, world_size: int | None) -> Iterator[str]:
    """Why the blocks' axes make no mesh of ``world_size`` ranks."""
    for block in plan.blocks:
        for axis, size in block.mesh_axes().items():
            if axis in (DATA_PARALLEL, "dp_replicate") or size < 1:
                yield (
                    f"{block.name} declares the mesh axis {axis} of size {size}. Declare dp_shard or an axis "
                    "of the model, of size 1 or more: dp_replicate takes the ranks that are left."
                )
                return
        if Phase.EXCHANGE in block.phases():
            if not _exchange_axes(block) <= {*DATA_AXES, *plan.axes}:
                yield f"{block.name} synchronizes along {block.exchange_axis()}. Declare that in mesh_axes()."
            if block.pace is not Pace.TOGETHER and "dp_replicate" not in _exchange_axes(block):
                yield f"{block.name} lets replicas train apart, so its axis must be dp or dp_replicate."
    needed = math.prod(plan.axes.values())
    if world_size is not None and world_size % needed:
        names = " and ".join(block.name for block in plan.blocks if block.mesh_axes())
        shape = " x ".join(f"{axis}={size}" for axis, size in plan.axes.items())
        yield (
            f"The mesh of {names} ({shape}) needs a multiple of {needed} processes, but the run has "
            f"{world_size}. Change trainer.devices, or the size of an axis."
        )


def _any_of(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _unmet_needs(block: Block, plan: Plan, context: Context) -> Iterator[str]:
    needs, name = block.requirements(), block.name
    if not block.phases():
        yield f"{name} claims no phase, so it would never act. Set `claims` on {type(block).__name__}."
    if needs.automatic and not context.automatic:
        yield (
            f"{name}, with these settings, needs automatic optimization and its single optimizer, but the "
            f"module optimizes manually. Remove {name}, or set automatic_optimization = True."
        )
    fewest = needs.min_ranks * plan.model_parallel_size
    if context.world_size is not None and needs.min_ranks > 1 and context.world_size < fewest:
        yield f"{name} needs at least {fewest} processes. Raise trainer.devices, or remove {name}."
    for optimizer in context.optimizers:
        for option in sorted(optimizer.options.intersection(needs.without_options)):
            yield f"{name} cannot honour optimizer.{option}. Switch {option} off, or remove {name}."
        if optimizer.has_modes and block.pace is Pace.FREE:
            yield (
                f"{name} updates copies of the weights elsewhere, so {optimizer.rule} cannot switch the "
                f"model to its eval mode. Choose another optimizer, or remove {name}."
            )
        if needs.one_evaluation and optimizer.reevaluates:
            yield (
                f"{name} needs one evaluation of the loss a step, but {optimizer.rule} makes several. "
                f"Choose another optimizer, or remove {name}."
            )


def _rule_problems(block: Block, blocks: Sequence[Block], context: Context) -> Iterator[str]:
    """Checks the update rules that ``block`` works with against the one that the run will use."""
    rules, name = block.requirements().rules, block.name
    if not rules:
        return
    if Phase.UPDATE not in block.phases():
        replacers = [other for other in blocks if Phase.UPDATE in other.phases()]
        for other in replacers:
            if (other.rule or other.name) not in rules:
                yield (
                    f"{name} and {other.name} cannot run together: {name} has a rule shown to converge over "
                    f"{_any_of(rules)} only. Remove one of them."
                )
        if replacers:
            return
        for other in blocks[blocks.index(block) + 1 :]:
            theirs = other.requirements().rules
            if theirs and set(rules).isdisjoint(theirs):
                yield (
                    f"{name} and {other.name} cannot run together: {name} works over {_any_of(rules)}, and "
                    f"{other.name} over {_any_of(theirs)}. Remove one of them."
                )
    for optimizer in context.optimizers:
        if optimizer.rule not in rules:
            yield (
                f"{name} works over {_any_of(rules)}, but the optimizer is {optimizer.rule}. "
                f"Choose one of those (optimizer={rules[0]}), or remove {name}."
            )
