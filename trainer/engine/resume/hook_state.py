"""What hooks commonly change, so that it can be taken back where a stop makes them run once too often."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, Timer
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer.chain.runtime import State
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.checkpoint.optimizer_state import hyperparameters
from trainer.engine.data.fingerprint import digest


def take(trainer: pl.Trainer, hook: str) -> State:
    """The rates, the schedules, the data module's state, and that of the callbacks that have ``hook``."""
    return copy.deepcopy(
        {
            "groups": [hyperparameters(optimizer) for optimizer in trainer.optimizers],
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {
                callback.state_key: callback.state_dict() for callback in _callbacks(trainer, hook)
            },
            "data": _data_state(trainer),
        }
    )


def changed_since(before: State, trainer: pl.Trainer, hook: str) -> State:
    """The parts of ``before`` that are different now."""
    now = take(trainer, hook)
    return {key: value for key, value in before.items() if digest(value) != digest(now[key])}


def put_back(state: State, trainer: pl.Trainer) -> None:
    for optimizer, groups in zip(trainer.optimizers, state.get("groups", ()), strict=False):
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)
    for config, saved in zip(trainer.lr_scheduler_configs, state.get("schedulers", ()), strict=False):
        # A hook may have put another kind of scheduler in its place.
        if saved.keys() == config.scheduler.state_dict().keys():
            config.scheduler.load_state_dict(saved)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if saved := state.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(saved)
    if state.get("data"):
        trainer.datamodule.load_state_dict(state["data"])  # type: ignore[attr-defined]


def put_into(state: State, checkpoint: State) -> None:
    """Moves the rates and schedules of ``state`` into a checkpoint that is about to be loaded."""
    for saved, groups in zip(checkpoint["optimizer_states"], state.pop("groups", ()), strict=False):
        for group, values in zip(saved.get("param_groups", ()), groups, strict=False):
            group.update(values)
    checkpoint["lr_schedulers"] = state.pop("schedulers", checkpoint["lr_schedulers"])


@contextmanager
def without_later_groups(trainer: pl.Trainer, counts: list[int]) -> Iterator[None]:
    """Hides the parameter groups beyond ``counts``, so that a hook that added them can add them again."""
    hidden = [
        (optimizer, count, optimizer.param_groups[count:])
        for optimizer, count in zip(trainer.optimizers, counts, strict=False)
        if count < len(optimizer.param_groups)
    ]
    for optimizer, count, _ in hidden:
        del optimizer.param_groups[count:]
    yield
    for optimizer, count, groups in hidden:
        optimizer.param_groups[count:] = groups


@contextmanager
def unlogged(trainer: pl.Trainer) -> Iterator[None]:
    """Keeps rows that were written before the stop from being written again."""
    own = [vars(logger).get("log_metrics") for logger in trainer.loggers]
    for logger in trainer.loggers:
        vars(logger)["log_metrics"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        for logger, method in zip(trainer.loggers, own, strict=True):
            vars(logger).pop("log_metrics")
            if method is not None:
                vars(logger)["log_metrics"] = method


def _callbacks(trainer: pl.Trainer, hook: str) -> list[pl.Callback]:
    return [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        # These keep track of files and of the clock, which do not go back.
        if not isinstance(callback, Checkpoint | Timer | BoundaryCallback)
        and is_overridden(hook, callback, pl.Callback)
    ]


def _data_state(trainer: Any) -> Any:
    return None if trainer.datamodule is None else trainer.datamodule.state_dict()
