"""The length of a run that is counted in epochs, when a resume changes the steps in an epoch."""

import math
from typing import Any

import pytorch_lightning as pl


class Trainer(pl.Trainer):
    """Lightning multiplies the present steps an epoch by all epochs, the finished ones too."""

    before: dict[str, Any] | None = None
    """The checkpoint's ``step``, and its ``pace``."""

    def pace(self) -> dict[str, int] | None:
        """The run's length is ``offset`` + epochs · ``steps_per_epoch``."""
        batches = self.num_training_batches
        if not 0 < batches < math.inf:
            return None
        steps = math.ceil(batches / self.accumulate_grad_batches)
        earlier = self.before and self.before.get("pace")
        if not self.before or not earlier:
            return {"steps_per_epoch": steps, "offset": 0}
        done = (self.before["step"] - earlier["offset"]) * steps // earlier["steps_per_epoch"]
        return {"steps_per_epoch": steps, "offset": self.before["step"] - done}

    @property
    def estimated_stepping_batches(self) -> int | float:
        estimate = super().estimated_stepping_batches
        if self.max_epochs in (None, -1) or (pace := self.pace()) is None:
            return estimate
        total = pace["offset"] + pace["steps_per_epoch"] * (self.max_epochs or 1)
        return total if self.max_steps == -1 else min(total, self.max_steps)
