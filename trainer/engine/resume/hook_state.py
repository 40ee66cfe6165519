"""Saves and restores what hooks commonly change, for where a stop makes them run once too often."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, Timer

from trainer.chain.runtime import State
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.checkpoint.optimizers.optimizer_state import hyperparameters
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.internals import callbacks_of, method_disabled
from trainer.engine.lightning.packages import in_either, is_overridden


def take(trainer: pl.Trainer, hook: str) -> State:
    """Returns a copy of what ``hook`` may change.

    That is the optimizers' hyperparameters, such as learning rates, and the state of the schedulers, of the
    data module, and of the callbacks that define ``hook``.
    """
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    return copy.deepcopy(
        {
            "groups": [hyperparameters(optimizer) for optimizer in trainer.optimizers],
            "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            "callbacks": {
                callback.state_key: callback.state_dict() for callback in _callbacks(trainer, hook)
            },
            "data": None if datamodule is None else datamodule.state_dict(),
        }
    )


def changed_since(before: State, trainer: pl.Trainer, hook: str) -> State:
    """Returns the entries of ``before``, a result of ``take``, that are different now."""
    now = take(trainer, hook)
    return {key: value for key, value in before.items() if digest(value) != digest(now[key])}


def put_back(state: State, trainer: pl.Trainer) -> None:
    """Restores the entries that ``state``, a result of ``take`` or ``changed_since``, has."""
    for optimizer, groups in zip(trainer.optimizers, state.get("groups", ()), strict=False):
        for group, values in zip(optimizer.param_groups, groups, strict=False):
            group.update(values)
    for config, saved in zip(trainer.lr_scheduler_configs, state.get("schedulers", ()), strict=False):
        # A hook may have put another kind of scheduler in its place.
        if saved.keys() == config.scheduler.state_dict().keys():
            config.scheduler.load_state_dict(saved)
    for callback in callbacks_of(trainer, pl.Callback):
        if saved := state.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(saved)
    if state.get("data"):
        trainer.datamodule.load_state_dict(state["data"])  # type: ignore[attr-defined]


def put_into(state: State, checkpoint: State) -> None:
    """Moves the hyperparameters and schedulers of ``state`` into a checkpoint that is about to be loaded."""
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


def unlogged(trainer: pl.Trainer) -> AbstractContextManager[None]:
    """Silences the loggers for the duration, so that rows from before the stop are not written again."""
    return method_disabled(trainer.loggers, "log_metrics")


def _callbacks(trainer: pl.Trainer, hook: str) -> list[pl.Callback]:
    return [
        callback
        for callback in callbacks_of(trainer, pl.Callback)
        # These keep track of files and of the clock, which do not go back.
        if not isinstance(callback, in_either(Checkpoint, Timer, BoundaryCallback))
        and is_overridden(hook, callback)
    ]
