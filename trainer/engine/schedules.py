"""Learning rate schedules. Each multiplies every parameter group's own learning rate by one factor."""

import math
from typing import Annotated, Any

from pydantic import Field, validate_call
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Fraction = Annotated[float, Field(ge=0, le=1)]


class Constant(LRScheduler):
    """Keeps the learning rate. Subclasses override ``factor``."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return 1.0

    def get_lr(self) -> list[Any]:
        return [lr * self.factor(self.last_epoch) for lr in self.base_lrs]


class Linear(Constant):
    """Linear warm-up, and then linear decay.

    Args:
        optimizer: Its learning rates are the peak.
        total_steps: The length of the run.
        warmup: The fraction of the run that the warm-up takes.
        final: The last learning rate, as a fraction of the peak.
    """

    @validate_call
    def __init__(
        self, optimizer: Any, total_steps: int, warmup: Fraction = 0.05, final: Fraction = 0.0
    ) -> None:
        self.total_steps, self.warmup_steps, self.final = total_steps, round(warmup * total_steps), final
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        progress = min(1.0, (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps))
        return self.final + (1 - self.final) * self.fall(progress)

    def fall(self, progress: float) -> float:
        return 1 - progress


class Cosine(Linear):
    """Linear warm-up, and then cosine decay. The arguments are those of ``Linear``."""

    def fall(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
