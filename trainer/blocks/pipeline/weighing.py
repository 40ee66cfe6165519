"""Finds how the losses of micro-batches add up to their batch's, if the step returns no ``weight``."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

from torch.overrides import TorchFunctionMode

from trainer.blocks.pipeline.survey import MEAN_LOSSES, divisor_of, is_mean_over_targets


class Reduction(Enum):
    """What the loss of ``training_step`` is."""

    ROWS = "a mean over rows"
    TARGETS = "a mean over the targets of its cross-entropy"
    SUM = "a sum over rows"

    def factors(self, rows: Sequence[int], targets: Callable[[], Sequence[float]]) -> list[float]:
        """Returns the factor of each micro-batch's loss, from its number of ``rows`` or of ``targets``."""
        if self is Reduction.SUM:
            return [1.0] * len(rows)
        sizes = targets() if self is Reduction.TARGETS else rows
        return [size / sum(sizes) if size else 0.0 for size in sizes]


def loss_of(output: Any) -> Any:
    """Returns the loss in what ``training_step`` returned."""
    return output["loss"] if isinstance(output, Mapping) else output


def has_weight(output: Any) -> bool:
    """Whether ``training_step`` has said what its loss is a mean over."""
    return isinstance(output, Mapping) and output.get("weight") is not None


class _Counted(Exception):
    """Leaves the step at its loss."""


class TargetCounter(TorchFunctionMode):
    """Reads the divisor of a step's cross-entropy, which needs no logits, and ends the step there."""

    count = 0.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in MEAN_LOSSES and is_mean_over_targets(func, args, kwargs or {}):
            self.count = divisor_of(args, kwargs or {})
            raise _Counted
        return func(*args, **(kwargs or {}))

    @contextmanager
    def counting(self) -> Iterator[None]:
        with suppress(_Counted), self:
            yield
