"""Builds the optimizer's parameter groups from name patterns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel, ConfigDict, Field

from trainer.chain.block import Patterns, Real
from trainer.chain.errors import Problems
from trainer.chain.optimizers import OWN_DECAY, Group
from trainer.chain.patterns import select_tensors

if TYPE_CHECKING:
    from torch import nn


class ParamGroup(BaseModel):
    """One entry of ``param_groups``: the parameters that match, and their options."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    match: Patterns = Field(min_length=1)
    """Patterns of modules and parameters."""
    lr_scale: Real = Field(default=1.0, ge=0)
    """A factor on the learning rate."""
    weight_decay: Real | None = Field(default=None, ge=0)
    """Takes the place of the optimizer's."""
    l1: Real = Field(default=0.0, ge=0)
    """Adds this times the sign of each weight to its gradient, after clipping."""
    frozen: bool = False
    """Leave these parameters untrained."""


def build_groups(module: nn.Module, rules: Sequence[ParamGroup]) -> list[Group]:
    """Returns a group of the unmatched parameters, then one for each rule. Freezes what the rules freeze.

    A group carries its ``lr_scale``, which ``apply_lr_scales`` turns into a learning rate.
    """
    free = dict(module.named_parameters())
    groups: list[Group] = []
    problems = Problems()
    for number, rule in enumerate(rules):
        key = f"param_groups.{number}.match"
        with problems.collect():
            names = select_tensors(module, rule.match, key)
            params = [free.pop(name) for name in list(free) if name in names]
            if not params:
                problems.append(f"{key}: earlier groups take all that it matches. Move it up, or remove it.")
            elif rule.frozen:
                for param in params:
                    param.requires_grad_(False)
            else:
                groups.append({"params": params, **_options(rule)})
    groups = [{"params": list(free.values())}, *groups] if free else groups
    if not problems and not any(param.requires_grad for group in groups for param in group["params"]):
        problems.append(
            "param_groups freezes every parameter, so nothing would train. Freeze less."
            if any(rule.frozen for rule in rules)
            else "model: the task has no trainable parameter. Keep the model in an attribute of the task."
        )
    problems.refuse()
    return groups


def _options(rule: ParamGroup) -> Group:
    options: Group = {"lr_scale": rule.lr_scale, "l1": rule.l1}
    if rule.weight_decay is not None:
        options |= {"weight_decay": rule.weight_decay, OWN_DECAY: True}
    return options


def apply_lr_scales(groups: Sequence[Group]) -> list[float]:
    """Multiplies each group's learning rate by its ``lr_scale``, and returns the scales."""
    scales = [group.pop("lr_scale", 1.0) for group in groups]
    for group, scale in zip(groups, scales, strict=True):
        if scale != 1:
            group["lr"] = group["lr"] * scale
    return scales
