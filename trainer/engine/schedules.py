"""Learning rate schedules. Each multiplies every parameter group's own learning rate by one factor."""

import math
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, validate_call
from torch.optim.lr_scheduler import LRScheduler

Fraction = Annotated[float, Field(ge=0, le=1)]


class Constant(LRScheduler):
    """Keeps the learning rate, after a linear warm-up of ``warmup_steps``. Subclasses override ``factor``."""

    warmup_steps = 0

    @validate_call
    def __init__(self, optimizer: Any, warmup_steps: NonNegativeInt | None = None) -> None:
        # Attributes are the saved state, and a new one would look like a changed schedule to an older run.
        if warmup_steps is not None:
            self.warmup_steps = warmup_steps
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return min(1.0, (step + 1) / max(1, self.warmup_steps))

    def get_lr(self) -> list[Any]:
        return [lr * self.factor(self.last_epoch) for lr in self.base_lrs]


class Linear(Constant):
    """Linear warm-up, and then linear decay.

    Args:
        optimizer: Its learning rates are the peak.
        total_steps: The length of the run.
        warmup: The fraction of the run that the warm-up takes.
        final: The last learning rate, as a fraction of the peak.
        warmup_steps: The length of the warm-up, in place of ``warmup``.
    """

    @validate_call
    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup: Fraction = 0.05,
        final: Fraction = 0.0,
        warmup_steps: NonNegativeInt | None = None,
    ) -> None:
        self.total_steps = total_steps
        self.warmup_steps = round(warmup * total_steps) if warmup_steps is None else warmup_steps
        self.final = final
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        start = self.decay_start()
        progress = min(1.0, max(0, step - start) / max(1, self.total_steps - start))
        return self.final + (1 - self.final) * self.fall(progress)

    def decay_start(self) -> int:
        return self.warmup_steps

    def fall(self, progress: float) -> float:
        return 1 - progress


class Cosine(Linear):
    """Linear warm-up, and then cosine decay. The arguments are those of ``Linear``."""

    def fall(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


class WarmupStableDecay(Linear):
    """Linear warm-up, a constant learning rate, and linear decay at the end (arXiv 2404.06395).

    With ``warmup_steps``, the steps before the decay do not depend on the run's length, so a checkpoint from
    there can be continued to any length.

    Args:
        decay: The fraction of the run that the decay takes. It starts after the warm-up at the earliest.

    The other arguments are those of ``Linear``.
    """

    @validate_call
    def __init__(
        self,
        optimizer: Any,
        total_steps: int,
        warmup: Fraction = 0.05,
        final: Fraction = 0.0,
        warmup_steps: NonNegativeInt | None = None,
        decay: Fraction = 0.2,
    ) -> None:
        self.decay_steps = round(decay * total_steps)
        super().__init__(optimizer, total_steps, warmup, final, warmup_steps)

    def decay_start(self) -> int:
        return max(self.warmup_steps, self.total_steps - self.decay_steps)
