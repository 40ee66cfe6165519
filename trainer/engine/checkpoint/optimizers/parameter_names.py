"""Matching an optimizer's saved state to its parameters by name.

torch numbers the parameters in an optimizer's state dict, and loads by position. A checkpoint keeps that
layout, so that plain torch can load it, and lists the parameters' names under ``chain.members``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from trainer.chain.runtime import State
from trainer.chain.trees import flatten

Groups = list[list[str]]
"""The names in each parameter group of one optimizer. A tensor that the module does not hold has ``""``."""


def members(optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> list[Groups]:
    """Returns the names in each parameter group of each optimizer."""
    names = {weight: name for name, weight in weights.items()}
    return [
        [[names.get(param, "") for param in group["params"]] for group in optimizer.param_groups]
        for optimizer in optimizers
    ]


def same_members(first: Groups, second: Groups) -> bool:
    """Whether each group has the same names in both, in any order."""
    return list(map(sorted, first)) == list(map(sorted, second))


def names_by_index(state: State, groups: Groups) -> dict[Any, str]:
    """Returns the name of each parameter, by the number that it has in the optimizer's ``state``."""
    indices = [index for group in state.get("param_groups", ()) for index in group["params"]]
    names = [name for group in _all_named(groups) for name in group]
    return dict(zip(indices, names, strict=False))


def _all_named(groups: Groups) -> Groups:
    """Names each unnamed tensor after its group and its order among the unnamed ones there."""
    named = [list(group) for group in groups]
    for number, group in enumerate(named):
        unnamed = [position for position, name in enumerate(group) if not name]
        for count, position in enumerate(unnamed):
            group[position] = f"unnamed-{number}-{count}"
    return named


def depends_on_order(optimizer: Optimizer, state: State) -> bool:
    """Whether ``state`` may hold something in parameter order that ``reorder`` would not move.

    That is so if it is not laid out as torch's, or has a tensor as large as several parameters end to end.
    """
    if isinstance(optimizer, LBFGS) or state.keys() != {"state", "param_groups"}:
        return True
    sizes = [[param.numel() for param in group["params"]] for group in optimizer.param_groups]
    totals = {*map(sum, sizes), sum(map(sum, sizes))} - {size for group in sizes for size in group}
    shapes = [value.shape for value in flatten(state).values() if hasattr(value, "shape")]
    return any(len(shape) == 1 and shape[0] in totals for shape in shapes)


def reorder(state: State, saved: Groups, wanted: Groups) -> State:
    """Returns an optimizer's state dict as it would be with its parameters in another order.

    Args:
        state: The state dict, which is not changed. Its tensors are not copied.
        saved: The order that ``state`` has.
        wanted: The new order. Each group has the same names as in ``saved``.
    """
    old_indices = names_by_index(state, saved)
    # Some optimizers also keep state under keys that are no parameter's.
    moved = {key: value for key, value in state["state"].items() if key not in old_indices}
    groups: list[State] = []
    start = 0
    for group, before, after in zip(
        state["param_groups"], _all_named(saved), _all_named(wanted), strict=True
    ):
        # As in torch, a tied weight that is listed twice has one number.
        new_indices = {name: index for index, name in enumerate(after, start)}
        start += len(after)
        for name, index in zip(before, group["params"], strict=True):
            if index in state["state"]:
                moved[new_indices[name]] = state["state"][index]
        groups.append({**group, "params": [new_indices[name] for name in after]})
        if "param_names" in group:
            labels = dict(zip(before, group["param_names"], strict=True))
            groups[-1]["param_names"] = [labels[name] for name in after]
    return {**state, "state": moved, "param_groups": groups}
