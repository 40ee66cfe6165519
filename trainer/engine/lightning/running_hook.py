"""Tells which callback hook is running, from the action names that Lightning gives its profiler.

A checkpoint that one callback saves lacks whatever later callbacks do in the same hook, so it has to be
written again. Lightning records nowhere else which callback it is calling.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer

from trainer.engine.lightning.internals import callbacks_of, method_replaced
from trainer.engine.lightning.packages import in_either, is_overridden

_CLOSING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class RunningHook:
    """Follows the callbacks' hooks at the end of a batch, a validation and an epoch."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.action: str | None = None
        """While one of these hooks runs: its name, such as ``[Callback]Timer.on_train_batch_end``."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keeps ``action`` up to date for the duration, by wrapping the profiler's methods."""
        profiler = self.trainer.profiler  # type: ignore[attr-defined]
        profiler_start, profiler_stop = profiler.start, profiler.stop

        def start(action_name: str) -> None:
            if action_name.endswith(_CLOSING_HOOKS) and action_name.startswith("[Callback]"):
                self.action = action_name
            profiler_start(action_name)

        def stop(action_name: str) -> None:
            if action_name == self.action:
                self.action = None
            profiler_stop(action_name)

        with method_replaced(profiler, "start", start), method_replaced(profiler, "stop", stop):
            yield

    def hooks_follow(self) -> bool:
        """Whether one of these hooks is running, and another that may change the state comes after it."""
        if self.action is None:
            return False
        key, _, hook = self.action.removeprefix("[Callback]").rpartition(".")
        callbacks = callbacks_of(self.trainer, pl.Callback)
        # At an epoch's end, these run after the module's hook, and all other callbacks before it.
        monitors = in_either(EarlyStopping, Checkpoint) if hook == "on_train_epoch_end" else ()
        order: list[Any] = [
            *(callback for callback in callbacks if not isinstance(callback, monitors)),
            self.trainer.lightning_module,
            *(callback for callback in callbacks if isinstance(callback, monitors)),
        ]
        keys = [None if owner is self.trainer.lightning_module else owner.state_key for owner in order]
        later = order[keys.index(key) + 1 :] if key in keys else order
        return any(
            is_overridden(hook, owner)
            for owner in later
            if not isinstance(owner, in_either(Checkpoint, ProgressBar, Timer))
        )
