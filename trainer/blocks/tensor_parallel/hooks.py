"""Keeps whole the modules that a user's hooks look into.

Such a hook would otherwise see only this rank's heads or tokens, and the random values of the check.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn

from trainer.blocks.tensor_parallel.regions import Region
from trainer.chain.distributed.group import Ranks

# Their hooks are part of the computation that the check compares, or keep no values.
_KNOWN_PACKAGES = {"trainer", "torch", "torchao", "transformers", "peft", "pytorch_lightning", "lightning"}


class HookWatch:
    """Sets ``Region.is_hooked``.

    Args:
        regions: All regions.
        ranks: The tensor group. A hook on one of its ranks counts for all.
    """

    def __init__(self, regions: Iterable[Region], ranks: Ranks) -> None:
        self.ranks = ranks
        self.inside = {region: [*region.module.modules()][1:] for region in regions}

    def update(self) -> list[Region]:
        """Looks for hooks, which may come and go in a run, and returns their regions. All ranks call this."""
        own = [any(map(_has_users_hook, modules)) for modules in self.inside.values()]
        for region, found in zip(self.inside, self.ranks.all_reduce_numbers(own, "max"), strict=True):
            region.is_hooked = bool(found)
        return [region for region in self.inside if region.is_hooked]


def _has_users_hook(module: nn.Module) -> bool:
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return any(_package_of(hook) not in _KNOWN_PACKAGES for table in tables for hook in table.values())


def _package_of(hook: Any) -> str:
    function = getattr(hook, "func", hook)
    return (getattr(function, "__module__", None) or "").partition(".")[0]
