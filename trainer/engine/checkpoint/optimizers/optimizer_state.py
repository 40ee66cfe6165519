"""Restoring optimizers from a checkpoint under this run's settings, which may differ from the saved ones."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain import Refused
from trainer.chain.optimizers import rule_of
from trainer.chain.runtime import State
from trainer.engine.checkpoint.optimizers import scheduler_state
from trainer.engine.checkpoint.optimizers.parameter_names import (
    Groups,
    depends_on_order,
    members,
    reorder,
    same_members,
)
from trainer.engine.checkpoint.serialize import plain
from trainer.engine.data.fingerprint import digest

# Schedulers and torch put these in a parameter group, so a change to them is not reported to the user.
_UNREPORTED_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "param_names")


def hyperparameters(optimizer: Optimizer) -> list[State]:
    """Returns a copy of each parameter group without its parameters."""
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]


def initial_settings(
    optimizers: Sequence[Optimizer], schedulers: Sequence[LRSchedulerConfig], weights: Mapping[str, Tensor]
) -> State:
    """Returns the settings before any step, which a checkpoint keeps as ``chain.built``.

    Schedulers and hooks change the groups during a run, so only these show what a user has changed.
    """
    return {
        "rules": [rule_of(optimizer) for optimizer in optimizers],
        "groups": [plain(hyperparameters(optimizer)) for optimizer in optimizers],
        "members": members(optimizers, weights),
        **scheduler_state.describe(schedulers),
    }


def same_settings(saved: State, present: State) -> bool:
    """Whether the checkpoint's ``initial_settings`` and this run's give the same options and schedules."""
    keys = ("groups", "schedulers") if scheduler_state.digests_comparable(saved, present) else ("groups",)
    return all(digest(saved[key]) == digest(present[key]) for key in keys)


def match_parameters(
    optimizers: Sequence[Optimizer], checkpoint: State, settings: State, weights: Mapping[str, Tensor]
) -> None:
    """Makes sure that each parameter will get the state that was saved under its name.

    Args:
        optimizers: They get back the groups that a hook, such as a fine-tuning callback, had added.
        checkpoint: Its ``optimizer_states`` are put in the order of this run's parameters.
        settings: This run's ``initial_settings``.
        weights: The module's parameters, by name.

    Raises:
        Refused: If an update rule or the members of a group have changed, or an order that matters.
    """
    saved = checkpoint["chain"]
    if saved["built"]["rules"] != settings["rules"]:
        raise Refused(
            f"optimizer cannot change on resume, from {', '.join(saved['built']['rules'])} to "
            f"{', '.join(settings['rules'])}: the saved state belongs to the old one. Keep it, or start a "
            "new run."
        )
    built_alike = all(map(same_members, saved["built"]["members"], settings["members"]))
    states = checkpoint["optimizer_states"] = list(checkpoint["optimizer_states"])
    for number, (optimizer, present) in enumerate(zip(optimizers, members(optimizers, weights), strict=True)):
        before = saved["members"][number]
        added = before[len(present) :]
        can_add = built_alike and all(name in weights for group in added for name in group)
        if not same_members(present + added, before) or (added and not can_add):
            raise Refused(
                "param_groups cannot change on resume: the optimizer's groups differ from the saved ones, "
                f"first at {_first_difference(present, before)}. Keep the groups and what is frozen as they "
                "were, or start a new run."
            )
        for group in added:
            optimizer.add_param_group({"params": [weights[name] for name in group]})
        if present + added == before or number >= len(states):
            continue
        if depends_on_order(optimizer, states[number]):
            raise Refused(
                f"The order of the optimizer's parameters cannot change on resume: {rule_of(optimizer)} "
                "does not keep its state parameter by parameter. Keep the order, or start a new run."
            )
        states[number] = reorder(states[number], before, present + added)


def _first_difference(present: Groups, saved: Groups) -> str:
    for first, second in zip_longest(map(Counter, present), map(Counter, saved), fillvalue=Counter[str]()):
        if names := [*(first - second), *(second - first)]:
            return names[0] or "a tensor that is not one of the module's parameters"
    return "an empty group"


def restore(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: State,
    settings: State,
) -> list[str]:
    """Loads the optimizers' state, and applies the options that the user has changed since it was saved.

    Args:
        optimizers: As this run built them, after ``match_parameters``.
        schedulers: As this run built them.
        checkpoint: Lightning loads the schedulers from it afterwards, so it is adjusted to match.
        settings: This run's ``initial_settings``.

    Returns:
        A few words for the user on each change.

    Raises:
        Refused: If the saved state cannot serve the new options.
    """
    saved = checkpoint["chain"]["built"]
    comparable = scheduler_state.digests_comparable(saved, settings)
    schedule_changed = comparable and saved["schedulers"] != settings["schedulers"]
    initial = [hyperparameters(optimizer) for optimizer in optimizers]
    changes = []
    for number, (optimizer, state) in enumerate(zip(optimizers, checkpoint["optimizer_states"], strict=True)):
        for group, values, old, new in zip(
            state.get("param_groups", ()),
            initial[number],
            saved["groups"][number],
            settings["groups"][number],
            strict=False,
        ):
            for key in _apply_changes(optimizer, group, values, old, new):
                if key in ("lr", "initial_lr") and key in new:
                    schedule_changed = True
                if key not in _UNREPORTED_KEYS:
                    changes.append(f"{key} {old.get(key)} -> {new.get(key)}")
        optimizer.load_state_dict(state)
    if schedule_changed and (schedulers or saved["schedulers"]):
        scheduler_state.replay(optimizers, schedulers, checkpoint, initial)
        changes.append("the schedule is computed anew")
    elif not comparable and _replay_if_different(optimizers, schedulers, checkpoint, initial):
        changes.append("the schedule is computed anew")
    return list(dict.fromkeys(changes))


def _apply_changes(optimizer: Optimizer, group: State, values: State, old: State, new: State) -> list[str]:
    """Updates a saved ``group`` wherever the initial settings ``old`` and ``new`` differ. Returns those keys.

    ``new`` is in plain values, for comparing. ``values`` has the same options as the optimizer holds them.
    """
    removed = [key for key in old if key not in new]
    changed = [key for key in new if digest(new[key]) != digest(old.get(key))]
    for key in removed:
        group.pop(key, None)
    for key in changed:
        if new[key] and not old.get(key) and _adds_state(key, optimizer):
            raise Refused(
                f"optimizer.{key} cannot be switched on during a resume: the saved state lacks what "
                "it keeps. Leave it off, or start a new run."
            )
        if key == "lr" and old[key]:
            # A learning rate that ReduceLROnPlateau has lowered stays lowered by the same factor.
            group[key] = values[key] * group[key] / old[key]
        else:
            group[key] = values[key]
    return removed + changed


def _adds_state(option: str, optimizer: Optimizer) -> bool:
    return option in ("amsgrad", "centered") or (option == "momentum" and rule_of(optimizer) == "RMSprop")


def _replay_if_different(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: State,
    initial: list[list[State]],
) -> bool:
    """For a checkpoint without a usable digest: whether the replayed schedule differs from the saved one."""
    states, saved = checkpoint["lr_schedulers"], checkpoint["chain"]["built"]
    groups_added = checkpoint["chain"]["members"] != saved["members"]
    if groups_added or any(saved["plateaus"]):
        # Such a schedule cannot be replayed.
        return False
    loaded = [hyperparameters(optimizer) for optimizer in optimizers]
    scheduler_state.replay(optimizers, schedulers, checkpoint, initial)
    if digest(plain(checkpoint["lr_schedulers"])) != digest(plain(states)):
        return True
    # Hooks may have changed the learning rates since the schedulers' last step.
    for optimizer, groups in zip(optimizers, loaded, strict=True):
        for group, values in zip(optimizer.param_groups, groups, strict=True):
            group.update(values)
    return False
