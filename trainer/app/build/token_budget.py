"""The number of steps that ``trainer.max_tokens`` comes to, which is the learning rate schedule's length."""

import math
from typing import Any

import pytorch_lightning as pl

from trainer.engine.callbacks.token_counter import TokenCounter


class TokenBudget:
    """Turns the budget into steps, also when a resume changes the batch size or the number of ranks.

    Args:
        counter: The run's counter, before its first step.
        before: What the resumed checkpoint records: its ``step``, and this ``state`` under ``token_pace``.
    """

    def __init__(self, counter: TokenCounter, before: dict[str, Any]) -> None:
        self.counter = counter
        self.state: dict[str, Any] | None = before.get("token_pace")
        """The ``tokens_per_step``, and the ``step`` and ``tokens`` from which that number holds."""
        self._start = {"step": before.get("step", 0), "tokens": counter.total}
        self._is_measured = False

    def steps(self, trainer: pl.Trainer) -> float:
        """Returns the step at which the budget is expected to be spent, or infinity if that is not known.

        All ranks make the first call.
        """
        if not self._is_measured:
            self._is_measured = True
            per_step = self.counter.tokens_per_step(trainer)
            # With unchanged batches, a resume must come to the same length as the run did at its start.
            if self.state is None or self.state["tokens_per_step"] != per_step:
                self.state = {"tokens_per_step": per_step, **self._start}
        assert self.state is not None and self.counter.budget is not None
        per_step = self.state["tokens_per_step"]
        if not per_step:
            return math.inf
        step, left = self.state["step"], max(0, self.counter.budget - self.state["tokens"])
        whole_epochs = isinstance(trainer.limit_train_batches, float) and trainer.limit_train_batches == 1
        if hasattr(self.counter.data, "tokens_per_epoch") and whole_epochs:
            # The last update of each epoch is a short one.
            per_epoch = self.counter.data.tokens_per_epoch()
            epochs, left = divmod(left, per_epoch)
            step += epochs * math.ceil(per_epoch / per_step)
        return step + math.ceil(left / per_step)
