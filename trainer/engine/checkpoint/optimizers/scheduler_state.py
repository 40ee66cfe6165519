"""Noticing that a learning rate schedule has changed since a checkpoint, and replaying the new one."""

import functools
import warnings
from collections.abc import Sequence
from types import FunctionType
from typing import Any

from pytorch_lightning.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer

from trainer.chain import Refused, randomness
from trainer.chain.runtime import State
from trainer.engine.checkpoint.serialize import plain
from trainer.engine.data.fingerprint import digest

# Every step up to 2,000, and then steps that lie 2% apart, up to about a million.
_SAMPLED_STEPS = [*range(2000), *(round(2000 * 1.02**n) for n in range(315))]
_PLATEAU_HISTORY = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


def describe(schedulers: Sequence[LRSchedulerConfig]) -> State:
    """Returns what a checkpoint records of schedulers before their first step, to notice later changes."""
    return {
        "schedulers": list(map(_digest, schedulers)),
        "has_functions": any(_has_functions(config.scheduler) for config in schedulers),
        # When each one steps. Checkpoints fix the key.
        "rhythms": [[config.interval, config.frequency] for config in schedulers],
        "plateaus": [config.reduce_on_plateau for config in schedulers],
    }


def digests_comparable(saved: State, present: State) -> bool:
    """False if a scheduler has functions and the checkpoint is an older one, which hashed their code."""
    return "has_functions" in saved or not present["has_functions"]


def _digest(config: LRSchedulerConfig) -> str:
    state = plain(config.scheduler.state_dict())
    return digest([config.interval, config.frequency, state, _behaviour(config.scheduler)])


def _children(scheduler: Any) -> list[Any]:
    """The functions and schedulers that a scheduler holds."""
    lists = [item for item in vars(scheduler).values() if isinstance(item, list | tuple)]
    return [item for items in lists for item in items if callable(item) or hasattr(item, "optimizer")]


def _has_functions(value: Any) -> bool:
    if hasattr(value, "optimizer"):
        return any(map(_has_functions, _children(value)))
    return isinstance(value, FunctionType | functools.partial)


def _behaviour(value: Any) -> list[Any]:
    """What a scheduler's state dict leaves out: its class, and the values that its functions return."""
    if hasattr(value, "optimizer"):
        return [type(value).__name__, *map(_behaviour, _children(value))]
    if not _has_functions(value):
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


def replay(
    optimizers: Sequence[Optimizer],
    schedulers: Sequence[LRSchedulerConfig],
    checkpoint: State,
    initial: list[list[State]],
) -> None:
    """Steps this run's schedulers as often as the saved ones had stepped.

    Args:
        optimizers: With their saved state loaded.
        schedulers: As this run built them.
        checkpoint: Its ``lr_schedulers`` are replaced by the result, which Lightning then loads.
        initial: The hyperparameters of each optimizer's groups, as this run built them.

    Raises:
        Refused: If ``ReduceLROnPlateau`` and another scheduler both change the learning rate.
    """
    saved = checkpoint["chain"]["built"]
    plateaus = [config.reduce_on_plateau for config in schedulers]
    if any(plateaus) and any(saved["plateaus"]):
        if not all(plateaus) or plateaus != saved["plateaus"]:
            raise Refused(
                "optimizer.lr and scheduler cannot change on resume: ReduceLROnPlateau and another "
                "scheduler have both changed the learning rate, so it cannot be computed anew. Keep them, or "
                "start a new run."
            )
        checkpoint["lr_schedulers"] = [
            config.scheduler.state_dict() | {key: state[key] for key in _PLATEAU_HISTORY if key in state}
            for config, state in zip(schedulers, checkpoint["lr_schedulers"], strict=True)
        ]
        return
    for optimizer, groups, saved_groups in zip(optimizers, initial, saved["groups"], strict=True):
        # Groups that a hook added later keep their saved values.
        for group, values in zip(optimizer.param_groups[: len(saved_groups)], groups, strict=False):
            group.update(values)
    counts = [_steps_made(config, checkpoint, position) for position, config in enumerate(schedulers)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for step in range(max(counts, default=0)):
            for config, count in zip(schedulers, counts, strict=True):
                if step < count:
                    config.scheduler.step()  # type: ignore[call-arg]
    checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in schedulers]


def _steps_made(config: LRSchedulerConfig, checkpoint: State, position: int) -> int:
    """How often the scheduler at ``position`` would have stepped before the checkpoint."""
    if config.reduce_on_plateau:
        return 0
    states, saved = checkpoint["lr_schedulers"], checkpoint["chain"]["built"]
    same_interval = saved["rhythms"][position : position + 1] == [[config.interval, config.frequency]]
    if same_interval and "last_epoch" in states[position] and not saved["plateaus"][position]:
        return states[position]["last_epoch"]
    elapsed = checkpoint["chain"]["updates"][0] if config.interval == "step" else checkpoint["epoch"]
    return elapsed // config.frequency
