"""Reading torch optimizers and their gradients."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from trainer.chain.distributed.dtensor import is_distributed, local
from trainer.chain.lazy import torch
from trainer.chain.resolve import OptimizerFacts

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

Group = dict[str, Any]

OWN_DECAY = "own_weight_decay"
"""Marks a group whose decay was chosen for it, even if it equals the optimizer's default."""


def rule_of(optimizer: Optimizer) -> str:
    """sgd, adam or adamw if the optimizer steps as that torch class does; otherwise its class name."""
    for rule, cls in (("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)):
        if isinstance(optimizer, cls) and inspect.unwrap(type(optimizer).step) is inspect.unwrap(cls.step):
            return rule
    return type(optimizer).__name__


def facts_of(optimizer: Optimizer) -> OptimizerFacts:
    """What ``resolve`` needs to know about ``optimizer``."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    options = frozenset(
        key
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, bool | int | float) and value
    )
    reevaluates = closure is not None and closure.default is closure.empty
    return OptimizerFacts(rule_of(optimizer), options, reevaluates, has_modes(optimizer))


def has_modes(optimizer: Optimizer) -> bool:
    """Whether the optimizer has a train mode and an eval mode, as schedule-free optimizers do."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """Moves state that was made before the model moved to its device. torch keeps step counts on the host."""
    for group in optimizer.param_groups:
        on_device = group.get("fused") or group.get("capturable")
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for key, value in state.items():
                if torch.is_tensor(value) and (key != "step" or on_device):
                    state[key] = value.to(param.device)


def dense_values(params: Iterable[Tensor]) -> list[Tensor]:
    """Each gradient as a plain tensor to change in place: the local shard, or a sparse one's values."""
    values = []
    for param in params:
        if param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()
            values.append(param.grad.values())
        elif param.grad is not None:
            values.append(local(param.grad))
    return values


def l1_of(optimizer: Optimizer, group: Group) -> float:
    """The group's ``l1``, unless that is one of the optimizer's own options."""
    return 0.0 if "l1" in optimizer.defaults else group.get("l1") or 0.0


def add_l1(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """g += λ·sign(w) for those of ``params`` whose group has an ``l1``."""
    groups = [group for group in optimizer.param_groups if l1_of(optimizer, group)]
    if not groups:
        return
    chosen = set(params)
    for group in groups:
        for param in group["params"]:
            if param.grad is None or param not in chosen:
                continue
            if is_distributed(param):
                local(param.grad).add_(local(param).sgn(), alpha=group["l1"])
            else:
                param.grad = param.grad.to_dense().add_(param.sgn(), alpha=group["l1"])
