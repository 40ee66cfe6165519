"""Counts the tokens that a run has trained on, over all replicas and all resumes."""

from functools import cached_property
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.types import STEP_OUTPUT
from torch.optim.lr_scheduler import OneCycleLR

from trainer.chain import Pace, Refused, resolve
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.callbacks.supervisor import strategy_of
from trainer.engine.data.tokens import sequence_lengths, tokens_per_batch


class TokenCounter(BoundaryCallback):
    """Counts input tokens without padding, and ends the run at the first update that reaches ``budget``.

    Ranks that split the model see the same batches, so the sum is over the data-parallel ranks only. They
    add up their counts when a step is logged or saved, and after every update if there is a budget.

    Args:
        data: The data module.
        budget: ``trainer.max_tokens``.
        saved: The count that the resumed checkpoint holds.
    """

    def __init__(self, data: Any, budget: int | None, saved: int | None) -> None:
        self.data, self.budget = data, budget
        self.total = saved or 0
        """The run's tokens when the ranks last added them up."""
        self.budget_reached = False
        """Whether the budget has ended the run."""
        self._has_saved_total = saved is not None
        # This rank's tokens and the run's batches since then, and the tokens of the batch under way.
        self._own = self._batches = self._current = 0
        self._sum_of_lengths = self._sum_of_squares = 0
        self._step = 0

    @cached_property
    def tokens_per_batch(self) -> float | None:
        return tokens_per_batch(self.data)

    def tokens_per_step(self, trainer: pl.Trainer) -> float | None:
        """Returns the expected tokens in one update, or None if the data does not tell."""
        strategy = strategy_of(trainer)
        # Each asynchronous update has the batches of one worker.
        replicas = 1 if resolve(strategy.blocks).pace is Pace.FREE else strategy.ranks.size
        # A data module that shards its own data would give each rank another estimate.
        per_batch = strategy.world.broadcast_object(self.tokens_per_batch)
        self.tokens_per_batch = per_batch
        return per_batch and per_batch * replicas * trainer.accumulate_grad_batches

    def note_batch(self, batch: Any, is_filler: bool) -> None:
        """Counts a training batch while it is on the host. A filler only keeps its rank in step."""
        lengths = sequence_lengths(batch)
        if lengths is None and self.budget is not None:
            raise Refused(
                "trainer.max_tokens: the batches hold no tokens. They should be mappings with input_ids, or "
                "pairs of token ids and targets. For other data, set trainer.max_steps instead."
            )
        if lengths is not None and not is_filler:
            self._current = int(lengths.sum())
            self._sum_of_lengths += self._current
            self._sum_of_squares += int(lengths.square().sum())

    def on_fit_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if strategy_of(trainer).chain.pace is Pace.FREE and not self.tokens_per_step(trainer) and self.budget:
            raise Refused(
                "trainer.max_tokens: asynchronous workers cannot count each other's batches. Give the data "
                "module a method tokens_per_batch() that returns the mean, or set trainer.max_steps instead."
            )

    def on_load_checkpoint(self, trainer: pl.Trainer, module: pl.LightningModule, checkpoint: dict) -> None:
        self._stop_if_spent(trainer, checkpoint["global_step"])

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self._step = trainer.global_step
        if self._step and not self._has_saved_total:
            # Release 0.1 did not count tokens.
            self.total = round(self._step * (self.tokens_per_step(trainer) or 0))

    def on_train_batch_end(
        self, trainer: pl.Trainer, module: pl.LightningModule, outputs: STEP_OUTPUT, batch: Any, index: int
    ) -> None:
        self._own += self._current
        self._current = 0
        self._batches += 1
        if trainer.global_step != self._step and self.budget is not None:
            self._step = trainer.global_step
            self.add_up(trainer)
            self._stop_if_spent(trainer, self._step)

    def _stop_if_spent(self, trainer: pl.Trainer, step: int) -> None:
        # The schedule's length is an estimate, and OneCycleLR raises an error when it is stepped beyond it.
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        has_ended = any(
            isinstance(each, OneCycleLR) and each.last_epoch >= each.total_steps for each in schedulers
        )
        if self.budget is not None and (self.tokens(trainer) >= self.budget or has_ended):
            # The run then ends as it does at a limit in steps: logged, validated and saved.
            self.budget_reached = True
            trainer.fit_loop.epoch_loop.max_steps = step

    def add_up(self, trainer: pl.Trainer) -> None:
        """Makes ``total`` exact, unless asynchronous workers cannot communicate now. All ranks call it."""
        ranks = strategy_of(trainer).ranks
        if self._batches and not ranks.collectives_disabled:
            self.total += int(ranks.all_reduce_numbers([self._own])[0])
            self._own = self._batches = 0

    def tokens(self, trainer: pl.Trainer) -> int:
        """Returns the run's tokens. Those since the last ``add_up`` are an estimate."""
        if not self._batches:
            return self.total
        strategy = strategy_of(trainer)
        if strategy.chain.pace is Pace.FREE:
            # All workers must come to the same number, so that they stop at the same step.
            return self.total + round(self._batches * (self.tokens_per_batch or 0))
        return self.total + self._own * strategy.ranks.size

    def mean_length(self) -> float:
        """Returns the mean over this rank's tokens of their sequence's length, for the cost of attention."""
        return self._sum_of_squares / max(1, self._sum_of_lengths)
