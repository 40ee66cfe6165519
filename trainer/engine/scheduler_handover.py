"""Moving learning rate schedulers to the optimizer that a block has put in place of the user's."""

import weakref
from collections.abc import Sequence
from typing import Any

from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer


def retarget_schedulers(old: Optimizer, new: Optimizer, schedulers: Sequence[LRSchedulerConfig]) -> None:
    """Points the schedulers of ``old``, and those nested in them, at ``new``."""
    pending: list[Any] = [config.scheduler for config in schedulers]
    while pending:
        scheduler = pending.pop()
        if getattr(scheduler, "optimizer", None) is old:
            scheduler.optimizer = new
            for value in vars(scheduler).values():
                items = value if isinstance(value, list | tuple) else [value]
                pending += [item for item in items if hasattr(item, "optimizer")]
            new.step = _TrackedStep(new)  # type: ignore[method-assign]

    # Code that still holds the old optimizer, to read or set its learning rate, reaches the same groups.
    old.param_groups = new.param_groups
    new.register_load_state_dict_post_hook(_ShareGroups(old))


class _TrackedStep:
    """An optimizer's ``step`` that records its call. Without that, schedulers warn that they step first."""

    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self.optimizer()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)


class _ShareGroups:
    """Shares the groups with the old optimizer again, after ``load_state_dict`` has replaced them."""

    def __init__(self, old: Optimizer) -> None:
        self.old = old

    def __call__(self, new: Optimizer) -> None:
        self.old.param_groups = new.param_groups
