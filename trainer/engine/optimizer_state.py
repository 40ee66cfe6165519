"""Replacing optimizers under their schedulers, and restoring both when their settings have changed."""

import copy
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from trainer.chain import Refused
from trainer.chain.optimizers import rule_of
from trainer.engine.data.fingerprint import digest
from trainer.engine.storable import plain


def hand_over(old: Optimizer, new: Optimizer, schedulers: Sequence[LRSchedulerConfig]) -> None:
    """Points everything that drove ``old`` at ``new``."""
    pending: list[Any] = [config.scheduler for config in schedulers]
    while pending:
        scheduler = pending.pop()
        if getattr(scheduler, "optimizer", None) is old:
            scheduler.optimizer = new
            for value in vars(scheduler).values():
                members = value if isinstance(value, list | tuple) else [value]
                pending += [member for member in members if hasattr(member, "optimizer")]
            # Schedulers warn unless they can see that the optimizer stepped first.
            vars(new)["step"] = _Announcing(new)

    # Code that still holds the old optimizer, to read or set its rate, reaches the same groups.
    old.param_groups = new.param_groups
    new.register_load_state_dict_post_hook(_SharingGroups(old))


class _Announcing:
    _wrapped_by_lr_sched = True

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer: Any = self.optimizer()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)


class _SharingGroups:
    def __init__(self, old: Optimizer) -> None:
        self.old = old

    def __call__(self, new: Optimizer) -> None:
        self.old.param_groups = new.param_groups


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def as_built(optimizers: Sequence[Optimizer], schedulers: Sequence[LRSchedulerConfig]) -> dict[str, Any]:
    """The settings before any step. A resumed run whose own differ was asked to change them."""
    return {
        "rules": [rule_of(optimizer) for optimizer in optimizers],
        "groups": [plain(hyperparameters(optimizer)) for optimizer in optimizers],
        "schedulers": [
            digest([type(config.scheduler).__name__, plain(config.scheduler.state_dict())])
            for config in schedulers
        ],
    }


def restore(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: dict[str, Any],
    built: dict[str, Any],
) -> list[str]:
    """Loads the optimizers' state under this run's settings, and returns what was changed.

    Lightning loads the schedulers afterwards, from ``checkpoint``, which is adjusted to match.
    """
    before = checkpoint["chain"]["built"]
    if before["rules"] != built["rules"]:
        raise Refused(
            f"optimizer cannot change on resume, from {', '.join(before['rules'])} to {', '.join(built['rules'])}: "
            "the saved state belongs to the old one. Keep it, or start a new run."
        )
    changes, rates_change = [], before["schedulers"] != built["schedulers"]
    fresh = [hyperparameters(optimizer) for optimizer in optimizers]
    for number, (optimizer, state) in enumerate(zip(optimizers, checkpoint["optimizer_states"], strict=True)):
        optimizer.load_state_dict(state)
        pairs = zip(optimizer.param_groups, fresh[number], before["groups"][number], strict=False)
        for group, asked, was in pairs:
            for key, value in asked.items():
                if digest(plain(value)) != digest(was.get(key)) and key not in ("fused", "foreach"):
                    rates_change |= key in ("lr", "initial_lr")
                    changes.append(f"{key} {was.get(key)} -> {value}")
                    # A rate that a plateau has lowered stays lowered by the same factor.
                    group[key] = value * group[key] / was[key] if key == "lr" and was[key] else value
    if rates_change:
        changes.append("the schedule is computed anew")
        _replay(optimizers, schedulers, checkpoint, fresh)
    return list(dict.fromkeys(changes))


def _replay(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: dict[str, Any],
    fresh: list[list[dict[str, Any]]],
) -> None:
    """Takes the new schedulers through as many steps as the saved ones had made."""
    saved = checkpoint["lr_schedulers"]
    if any(config.reduce_on_plateau for config in schedulers):
        for config, state in zip(schedulers, saved, strict=False):
            if config.reduce_on_plateau:
                history = {key: state[key] for key in _PLATEAU_HISTORY if key in state}
                state.clear()
                state.update(config.scheduler.state_dict() | history)
        return
    if not schedulers:
        return
    for optimizer, groups in zip(optimizers, fresh, strict=True):
        for group, asked in zip(optimizer.param_groups, groups, strict=False):
            group.update(asked)
    steps = [_steps_made(config, checkpoint, position) for position, config in enumerate(schedulers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max(steps)):
            for config, made in zip(schedulers, steps, strict=True):
                if step < made:
                    config.scheduler.step()  # type: ignore[call-arg]
    checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in schedulers]


def _steps_made(config: LRSchedulerConfig, checkpoint: dict[str, Any], position: int) -> int:
    saved = checkpoint["lr_schedulers"]
    if position < len(saved) and "last_epoch" in saved[position] and "patience" not in saved[position]:
        return saved[position]["last_epoch"]
    made = checkpoint["chain"]["updates"][0] if config.interval == "step" else checkpoint["epoch"]
    return made // config.frequency


_PLATEAU_HISTORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
