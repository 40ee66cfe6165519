"""The length of a run that is counted in epochs, when a resume changes the steps in an epoch."""

import math
from typing import Any

import pytorch_lightning as pl

_PACE_KEYS = ("data.", "strategy.gradient_merge", "trainer.accumulate", "trainer.limit_train")


class Trainer(pl.Trainer):
    """Lightning multiplies the present steps an epoch by all epochs, the finished ones too."""

    before: dict[str, Any] | None = None
    """The checkpoint's ``step``, and its ``pace``."""
    changed: tuple[str, ...] = ()
    """The config keys that differ from the checkpoint's."""
    _pace: dict[str, int] | None = None

    def pace(self) -> dict[str, int] | None:
        """The run's length is ``offset`` + epochs · ``steps_per_epoch``, as reckoned at its start."""
        if self._pace is None and 0 < self.num_training_batches < math.inf:
            self._pace = self._reckon(math.ceil(self.num_training_batches / self.accumulate_grad_batches))
        return self._pace

    def _reckon(self, steps: int) -> dict[str, int]:
        earlier = self.before and self.before.get("pace")
        if not self.before or not earlier:
            return {"steps_per_epoch": steps, "offset": 0, "ranks": self.world_size}
        # Epochs may differ in length by themselves, which must not move the schedule.
        if earlier["ranks"] == self.world_size and not any(
            key.startswith(_PACE_KEYS) for key in self.changed
        ):
            return earlier
        done = (self.before["step"] - earlier["offset"]) * steps // earlier["steps_per_epoch"]
        return {"steps_per_epoch": steps, "offset": self.before["step"] - done, "ranks": self.world_size}

    @property
    def estimated_stepping_batches(self) -> int | float:
        estimate = super().estimated_stepping_batches
        if self.max_epochs in (None, -1) or (pace := self.pace()) is None:
            return estimate
        total = pace["offset"] + pace["steps_per_epoch"] * (self.max_epochs or 1)
        return total if self.max_steps == -1 else min(total, self.max_steps)
