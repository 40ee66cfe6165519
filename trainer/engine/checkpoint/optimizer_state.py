"""Replacing optimizers under their schedulers, and restoring both when their settings have changed."""

import copy
import functools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from types import FunctionType
from typing import Any

from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import Refused, randomness
from trainer.chain.optimizers import rule_of
from trainer.engine.checkpoint.serialize import plain
from trainer.engine.data.fingerprint import digest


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


def members(optimizers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> list[list[list[str]]]:
    """The names in each group of each optimizer."""
    names = {weight: name for name, weight in weights.items()}
    return [
        [[names.get(param, "") for param in group["params"]] for group in optimizer.param_groups]
        for optimizer in optimizers
    ]


def as_built(
    optimizers: Sequence[Optimizer], schedulers: Sequence[LRSchedulerConfig], weights: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The settings before any step. A resumed run whose own differ was asked to change them."""
    return {
        "rules": [rule_of(optimizer) for optimizer in optimizers],
        "groups": [plain(hyperparameters(optimizer)) for optimizer in optimizers],
        "members": members(optimizers, weights),
        "schedulers": [
            digest(
                [
                    config.interval,
                    config.frequency,
                    plain(config.scheduler.state_dict()),
                    _behaviour(config.scheduler),
                ]
            )
            for config in schedulers
        ],
        "has_functions": any(_functions_in(config.scheduler) for config in schedulers),
        "rhythms": [[config.interval, config.frequency] for config in schedulers],
        "plateaus": [config.reduce_on_plateau for config in schedulers],
    }


def same_settings(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """``first`` is the checkpoint's, and ``second`` this run's."""
    keys = ("groups", "schedulers") if _comparable(first, second) else ("groups",)
    return all(digest(first[key]) == digest(second[key]) for key in keys)


def _comparable(saved: dict[str, Any], built: dict[str, Any]) -> bool:
    """Older checkpoints have another kind of digest for a scheduler with functions."""
    return "has_functions" in saved or not built["has_functions"]


def _parts(scheduler: Any) -> list[Any]:
    """The functions and schedulers that a scheduler holds."""
    lists = [item for item in vars(scheduler).values() if isinstance(item, list | tuple)]
    return [item for items in lists for item in items if callable(item) or hasattr(item, "optimizer")]


def _functions_in(value: Any) -> bool:
    if hasattr(value, "optimizer"):
        return any(map(_functions_in, _parts(value)))
    return isinstance(value, FunctionType | functools.partial)


def _behaviour(value: Any) -> list[Any]:
    """What a scheduler's state leaves out: its class, and the values that its functions give."""
    if hasattr(value, "optimizer"):
        return [type(value).__name__, *map(_behaviour, _parts(value))]
    if not _functions_in(value):
        return [type(value).__name__]
    factors = []
    with randomness.preserved(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        randomness.reseed(0)
        for step in _SAMPLED_STEPS:
            try:
                factors.append(float(value(step)))
            except Exception:
                # A function need not be defined past the run's end, nor for MultiplicativeLR at step 0.
                if step:
                    break
    return factors


def regroup(
    optimizers: Sequence[Optimizer],
    saved: dict[str, Any],
    built: dict[str, Any],
    weights: Mapping[str, Tensor],
) -> None:
    """Makes sure that saved state, which goes by position, reaches the tensors that it belongs to."""
    before = saved["built"]
    if before["rules"] != built["rules"]:
        raise Refused(
            f"optimizer cannot change on resume, from {', '.join(before['rules'])} to "
            f"{', '.join(built['rules'])}: the saved state belongs to the old one. Keep it, or start a new "
            "run."
        )
    for optimizer, now, then in zip(optimizers, members(optimizers, weights), saved["members"], strict=True):
        if now == then:
            continue
        added = then[len(now) :]
        named = all(name in weights for group in added for name in group)
        if before["members"] != built["members"] or now != then[: len(now)] or not named:
            pairs = zip_longest(
                *([(n, name) for n, group in enumerate(groups) for name in group] for groups in (now, then))
            )
            first = next(((new or old)[1] for new, old in pairs if new != old), "an empty group")
            raise Refused(
                "param_groups cannot change on resume: the optimizer's groups differ from the saved ones, "
                f"first at {first}. Keep the groups and what is frozen as they were, or start a new run."
            )
        # Groups that a hook added in an earlier epoch.
        for group in added:
            optimizer.add_param_group({"params": [weights[name] for name in group]})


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
    comparable = _comparable(before, built)
    changes, rates_change = [], comparable and before["schedulers"] != built["schedulers"]
    fresh = [hyperparameters(optimizer) for optimizer in optimizers]
    for number, (optimizer, state) in enumerate(zip(optimizers, checkpoint["optimizer_states"], strict=True)):
        rows = state.get("param_groups", ()), fresh[number], built["groups"][number], before["groups"][number]
        for group, values, asked, was in zip(*rows, strict=False):
            for key in [key for key in was if key not in asked]:
                group.pop(key, None)
                changes += [] if key in _SCHEDULERS_KEYS else [f"{key} {was[key]} -> None"]
            for key in [key for key in asked if digest(asked[key]) != digest(was.get(key))]:
                if asked[key] and not was.get(key) and _adds_state(key, optimizer):
                    raise Refused(
                        f"optimizer.{key} cannot be switched on during a resume: the saved state lacks what "
                        "it keeps. Leave it off, or start a new run."
                    )
                rates_change |= key in ("lr", "initial_lr")
                changes += [] if key in _SCHEDULERS_KEYS else [f"{key} {was.get(key)} -> {asked[key]}"]
                # A rate that a plateau has lowered stays lowered by the same factor.
                group[key] = values[key] * group[key] / was[key] if key == "lr" and was[key] else values[key]
        optimizer.load_state_dict(state)
    if rates_change and (schedulers or before["schedulers"]):
        changes.append("the schedule is computed anew")
        _replay(optimizers, schedulers, checkpoint, fresh)
    elif not comparable and _replay_if_different(optimizers, schedulers, checkpoint, fresh):
        changes.append("the schedule is computed anew")
    return list(dict.fromkeys(changes))


def _replay_if_different(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: dict[str, Any],
    fresh: list[list[dict[str, Any]]],
) -> bool:
    """Without a digest to compare, the schedule has changed if it does not arrive at the saved state."""
    saved, before = checkpoint["lr_schedulers"], checkpoint["chain"]["built"]
    groups_added = checkpoint["chain"]["members"] != before["members"]
    if groups_added or any(before["plateaus"]):
        # Such a schedule cannot be computed anew.
        return False
    loaded = [hyperparameters(optimizer) for optimizer in optimizers]
    _replay(optimizers, schedulers, checkpoint, fresh)
    if digest(plain(checkpoint["lr_schedulers"])) != digest(plain(saved)):
        return True
    # Hooks may have changed the learning rates since the schedulers' last step.
    for optimizer, groups in zip(optimizers, loaded, strict=True):
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)
    return False


def _adds_state(option: str, optimizer: Optimizer) -> bool:
    return option in ("amsgrad", "centered") or (option == "momentum" and rule_of(optimizer) == "RMSprop")


def _replay(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: dict[str, Any],
    fresh: list[list[dict[str, Any]]],
) -> None:
    """Takes the new schedulers through as many steps as the saved ones had made."""
    plateaus = [config.reduce_on_plateau for config in schedulers]
    if any(plateaus) and any(checkpoint["chain"]["built"]["plateaus"]):
        if not all(plateaus) or plateaus != checkpoint["chain"]["built"]["plateaus"]:
            raise Refused(
                "optimizer.lr and scheduler cannot change on resume: ReduceLROnPlateau and another "
                "scheduler have both moved the rate, so it cannot be computed anew. Keep them, or start a "
                "new run."
            )
        checkpoint["lr_schedulers"] = [
            config.scheduler.state_dict() | {key: state[key] for key in _PLATEAU_HISTORY if key in state}
            for config, state in zip(schedulers, checkpoint["lr_schedulers"], strict=True)
        ]
        return
    for optimizer, groups, built in zip(
        optimizers, fresh, checkpoint["chain"]["built"]["groups"], strict=True
    ):
        for group, asked in zip(optimizer.param_groups[: len(built)], groups, strict=False):
            group.update(asked)
    steps = [
        0 if config.reduce_on_plateau else _steps_made(config, checkpoint, position)
        for position, config in enumerate(schedulers)
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max(steps, default=0)):
            for config, made in zip(schedulers, steps, strict=True):
                if step < made:
                    config.scheduler.step()  # type: ignore[call-arg]
    checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in schedulers]


def _steps_made(config: LRSchedulerConfig, checkpoint: dict[str, Any], position: int) -> int:
    saved, built = checkpoint["lr_schedulers"], checkpoint["chain"]["built"]
    same_rhythm = built["rhythms"][position : position + 1] == [[config.interval, config.frequency]]
    if same_rhythm and "last_epoch" in saved[position] and not built["plateaus"][position]:
        return saved[position]["last_epoch"]
    made = checkpoint["chain"]["updates"][0] if config.interval == "step" else checkpoint["epoch"]
    return made // config.frequency


# Every step up to 2,000, and then steps that lie 2% apart, up to about a million.
_SAMPLED_STEPS = [*range(2000), *(round(2000 * 1.02**n) for n in range(315))]
_SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")
_PLATEAU_HISTORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
