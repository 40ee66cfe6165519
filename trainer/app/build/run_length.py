"""The total steps of a run that is limited by epochs or tokens, also when a resume changes the batches."""

import math
from typing import Any

import pytorch_lightning as pl

from trainer.app.build.token_budget import TokenBudget
from trainer.blocks import CHOICES
from trainer.chain import Phase

_BATCH_COUNT_KEYS = ("data.", "trainer.limit_train")


class Trainer(pl.Trainer):
    """A Trainer whose ``estimated_stepping_batches`` counts finished epochs at the length that they had.

    Lightning multiplies the present steps per epoch by all epochs. After a resume with another batch size,
    the learning rate schedule would then end too early or too late.
    """

    before: dict[str, Any] | None = None
    """What the resumed checkpoint records: its ``step``, and its ``epoch_length()`` under ``pace``."""
    changed: tuple[str, ...] = ()
    """The config keys that differ from the checkpoint's."""
    token_budget: TokenBudget | None = None
    """Turns ``trainer.max_tokens`` into steps, if that is set."""
    _epoch_length: dict[str, int] | None = None

    def epoch_length(self) -> dict[str, int] | None:
        """Returns the terms of total steps = ``offset`` + epochs · ``steps_per_epoch``, or None if unknown.

        They are computed once, at the start, and come with the ``ranks`` and the ``batches_per_update`` that
        they hold for.
        """
        if self._epoch_length is None and 0 < self.num_training_batches < math.inf:
            steps, offset = self._steps_per_epoch_and_offset()
            self._epoch_length = {
                "steps_per_epoch": steps,
                "offset": offset,
                "ranks": self.world_size,
                "batches_per_update": self.accumulate_grad_batches,
            }
        return self._epoch_length

    def _steps_per_epoch_and_offset(self) -> tuple[int, int]:
        steps = math.ceil(self.num_training_batches / self.accumulate_grad_batches)
        if not self.before or not self.before.get("pace"):
            return steps, 0
        saved, step = self.before["pace"], self.before["step"]
        # Epochs may differ in length by themselves, which must not move the schedule.
        if not self._batching_differs_from(saved):
            return saved["steps_per_epoch"], saved["offset"]
        done_at_new_length = (step - saved["offset"]) * steps // saved["steps_per_epoch"]
        return steps, step - done_at_new_length

    def _batching_differs_from(self, saved: dict[str, int]) -> bool:
        if saved["ranks"] != self.world_size or self._has_changed(*_BATCH_COUNT_KEYS):
            return True
        if "batches_per_update" in saved:
            return saved["batches_per_update"] != self.accumulate_grad_batches
        # Release 0.1 did not record that number, so the config has to show whether it changed.
        accumulating = [f"strategy.{name}" for name, cls in CHOICES.items() if Phase.ACCUMULATE in cls.claims]
        return self._has_changed("trainer.accumulate_grad_batches", *accumulating)

    def _has_changed(self, *prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in self.changed)

    @property
    def estimated_stepping_batches(self) -> int | float:
        total = self._total_by_steps_and_epochs()
        if self.token_budget is None:
            return total
        by_tokens = self.token_budget.steps(self)
        # A spent budget has lowered max_steps, which must not move the schedule.
        return by_tokens if total < 0 or self.token_budget.counter.budget_reached else min(total, by_tokens)

    def _total_by_steps_and_epochs(self) -> int | float:
        estimate = super().estimated_stepping_batches
        if self.max_epochs in (None, -1):
            return estimate
        length = self.epoch_length()
        if length is None:
            return estimate
        total = length["offset"] + length["steps_per_epoch"] * (self.max_epochs or 1)
        return total if self.max_steps == -1 else min(total, self.max_steps)
