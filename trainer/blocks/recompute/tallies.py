"""Finds call counters, which should count a layer's second run too."""

import dis
import inspect
from functools import cache

from torch import nn


def tallies_of(root: nn.Module) -> frozenset[str]:
    """Attributes that the model's code only ever raises by a constant, and so cannot be steered by."""
    uses = [_uses(cls) for cls in {base for module in root.modules() for base in type(module).__mro__}]
    return frozenset().union(*(raised for raised, _ in uses)).difference(*(read for _, read in uses))


@cache
def _uses(cls: type) -> tuple[set[str], set[str]]:
    """The attributes that a class's own methods raise by a constant, and those that they may read."""
    raised: set[str] = set()
    read: set[str] = set()
    if cls.__module__.partition(".")[0] in ("builtins", "torch", "pytorch_lightning", "lightning_fabric"):
        return raised, read
    members = [getattr(member, "fget", getattr(member, "__func__", member)) for member in vars(cls).values()]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    pending = [function.__code__ for function in functions if inspect.isfunction(function)]
    while pending:
        code = pending.pop()
        pending += filter(inspect.iscode, code.co_consts)
        read.update(constant for constant in code.co_consts if isinstance(constant, str))
        ops = list(dis.get_instructions(code))
        for op, operand, operator in zip(ops, ops[1:], [*ops[2:], ops[-1]], strict=False):
            if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                adds = operand.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and operator.argrepr == "+="
                (raised if adds else read).add(op.argval)
    return raised, read
