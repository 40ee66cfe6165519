"""Tells which hook is running, from the action names that Lightning gives its profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping, ProgressBar, Timer
from pytorch_lightning.utilities.model_helpers import is_overridden

_CLOSING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")


class RunningHook:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.action: str | None = None
        """Such as ``[Callback]Timer.on_train_batch_end``, while one of the closing hooks runs."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        profiler = self.trainer.profiler
        start, stop = profiler.start, profiler.stop
        own = {name: vars(profiler)[name] for name in ("start", "stop") if name in vars(profiler)}

        def noting_start(action_name: str) -> None:
            if action_name.endswith(_CLOSING_HOOKS) and action_name.startswith("[Callback]"):
                self.action = action_name
            start(action_name)

        def noting_stop(action_name: str) -> None:
            if action_name == self.action:
                self.action = None
            stop(action_name)

        vars(profiler).update(start=noting_start, stop=noting_stop)
        try:
            yield
        finally:
            del profiler.start, profiler.stop
            vars(profiler).update(own)

    def hooks_follow(self) -> bool:
        """In a callback's hook at the end of a batch, validation or epoch: whether others have yet to run."""
        if self.action is None:
            return False
        key, _, hook = self.action.removeprefix("[Callback]").rpartition(".")
        callbacks = list(self.trainer.callbacks)
        # At an epoch's end, these run after the module's hook, and all other callbacks before it.
        monitors = (EarlyStopping, Checkpoint) if hook == "on_train_epoch_end" else ()
        order = [callback for callback in callbacks if not isinstance(callback, monitors)]
        order += [self.trainer.lightning_module, *(c for c in callbacks if isinstance(c, monitors))]
        keys = [owner.state_key if isinstance(owner, pl.Callback) else None for owner in order]
        later = order[keys.index(key) + 1 :] if key in keys else order
        return any(
            is_overridden(hook, owner, pl.Callback if isinstance(owner, pl.Callback) else None)
            for owner in later
            if not isinstance(owner, Checkpoint | ProgressBar | Timer)
        )
