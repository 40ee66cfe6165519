"""The one pure function that turns blocks and a context into a plan, or into a list of problems."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from trainer.chain.block import Block, Pace, Phase, Split

_PHASES = list(Phase)


@dataclass(frozen=True)
class OptimizerFacts:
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
    blocks: tuple[Block, ...]
    """In chain order, whatever order they were given in."""
    problems: tuple[str, ...]
    """Empty if the blocks can run."""

    @property
    def names(self) -> list[str]:
        return [block.name for block in self.blocks]

    @property
    def pace(self) -> Pace:
        return next((block.pace for block in self.holders(Phase.EXCHANGE)), Pace.TOGETHER)

    def holders(self, phase: Phase) -> list[Block]:
        claimants = (block for block in self.blocks if phase in block.phases())
        return sorted(claimants, key=lambda block: (block.order, block.name))


def resolve(blocks: Iterable[Block], context: Context | None = None) -> Plan:
    ordered = tuple(sorted(blocks, key=_place))
    problems = [problem for first, second in combinations(ordered, 2) for problem in _clashes(first, second)]
    for block in ordered:
        problems.extend(_unmet_needs(block, ordered, context or Context()))
    return Plan(ordered, tuple(dict.fromkeys(problems)))


def _place(block: Block) -> tuple[int, int, str]:
    return min(map(_PHASES.index, block.phases()), default=0), block.order, block.name


def _clashes(first: Block, second: Block) -> Iterator[str]:
    if first.name == second.name:
        yield f"{first.name} is listed twice. Keep one."
        return
    reason = first.conflict(second) or second.conflict(first)
    reason = reason or _outpaces(first, second) or _outpaces(second, first)
    for phase in first.phases():
        if phase.has_one_holder and phase in second.phases():
            reason = f"both claim the {phase.value} phase, which has one holder"
    if reason:
        yield f"{first.name} and {second.name} cannot run together: {reason}. Remove one of them."


def _outpaces(block: Block, other: Block) -> str | None:
    if block.pace is not Pace.TOGETHER and other.splits() != Split.NOTHING:
        return f"under {block.name} each rank has a model of its own, and {other.name} divides a single one"
    if block.pace is Pace.FREE and Phase.AFTER_UPDATE in other.phases() and len(other.phases()) > 1:
        return f"{other.name} would act after updates on the servers, and in its other phases on the workers"
    return None


def _either(words: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _unmet_needs(block: Block, blocks: Sequence[Block], context: Context) -> Iterator[str]:
    needs, name = block.requirements(), block.name
    if not block.phases():
        yield f"{name} claims no phase, so it would never act. Set `claims` on {type(block).__name__}."
    if needs.automatic and not context.automatic:
        yield (
            f"{name}, with these settings, needs automatic optimization and its single optimizer, but the "
            f"module optimizes manually. Remove {name}, or set automatic_optimization = True."
        )
    if context.world_size is not None and context.world_size < needs.min_ranks:
        yield f"{name} needs at least {needs.min_ranks} processes. Raise trainer.devices, or remove {name}."

    rules = _either(needs.rules)
    replacers = [] if Phase.UPDATE in block.phases() else [b for b in blocks if Phase.UPDATE in b.phases()]
    for other in replacers:
        if needs.rules and (other.rule or other.name) not in needs.rules:
            yield (
                f"{name} and {other.name} cannot run together: {name} has a rule shown to converge over "
                f"{rules} only. Remove one of them."
            )
    for other in () if replacers or Phase.UPDATE in block.phases() else blocks[blocks.index(block) + 1 :]:
        theirs = other.requirements().rules
        if needs.rules and theirs and set(needs.rules).isdisjoint(theirs):
            yield (
                f"{name} and {other.name} cannot run together: {name} works over {rules}, and {other.name} "
                f"over {_either(theirs)}. Remove one of them."
            )
    for optimizer in context.optimizers:
        if needs.rules and not replacers and optimizer.rule not in needs.rules:
            yield (
                f"{name} works over {rules}, but the optimizer is {optimizer.rule}. "
                f"Choose one of those (optimizer={needs.rules[0]}), or remove {name}."
            )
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
