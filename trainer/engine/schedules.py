"""Rate schedules. Each multiplies every group's own rate by one factor."""

import math
from typing import Annotated, Any

from pydantic import Field, validate_call
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Fraction = Annotated[float, Field(ge=0, le=1)]


class Constant(LRScheduler):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__(optimizer)

    def factor(self, step: int) -> float:
        return 1.0

    def get_lr(self) -> list[Any]:
        return [rate * self.factor(self.last_epoch) for rate in self.base_lrs]


class Linear(Constant):
    """Rises over the ``warmup`` fraction of the run, then falls in a straight line to ``final``."""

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
    """As ``Linear``, but falls along half a cosine."""

    def fall(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
