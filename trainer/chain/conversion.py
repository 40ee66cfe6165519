"""Applying blocks' lasting changes to a model's structure, and turning the result into a model to ship."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from trainer.chain import randomness
from trainer.chain.block import Block
from trainer.chain.errors import Problems
from trainer.chain.resolve import resolve
from trainer.chain.seeds import derive

# On the module itself, so that a copy of the module, or a later Trainer, does not convert it again.
_CONVERTED_BY = "_chain_converted_by"
_FIXED_SETTINGS = "_chain_fixed_settings"


def converted_by(module: nn.Module) -> tuple[str, ...]:
    """The names of the blocks that have converted ``module``, in order."""
    return getattr(module, _CONVERTED_BY, ())


def fixed_settings(module: nn.Module) -> dict[str, dict[str, Any]]:
    """For each block that has converted ``module``, the values of its ``fixed_on_resume`` settings then."""
    return getattr(module, _FIXED_SETTINGS, {})


def convert(module: nn.Module, blocks: Iterable[Block], seed: int = 0) -> None:
    """Calls ``Block.convert`` of each block that has not converted ``module`` yet.

    Args:
        module: The LightningModule, which is changed in place.
        blocks: The chain's blocks, in any order.
        seed: The run's seed. New parameters get the same initial values from it on every rank.

    Raises:
        Refused: If the blocks cannot run together. The module is then unchanged.
    """
    plan = resolve(blocks)
    pending = [block for block in plan.blocks if block.converts() and block.name not in converted_by(module)]
    if pending:
        Problems(plan.problems).refuse()
    for block in pending:
        with randomness.preserved():
            randomness.reseed(derive(seed, "convert", block.name))
            block.convert(module)
        setattr(module, _CONVERTED_BY, (*converted_by(module), block.name))
        fixed = block.model_dump(mode="json", include=set(block.fixed_on_resume), fallback=str)
        setattr(module, _FIXED_SETTINGS, {**fixed_settings(module), block.name: fixed})


def export(module: nn.Module, blocks: Iterable[Block]) -> None:
    """Calls each block's ``Block.export`` on ``module``, in the reverse order of conversion."""
    ordered = resolve(blocks).blocks
    for block in ordered:
        block.before_export(module)
    for block in reversed(ordered):
        block.export(module)
