"""Finds how the losses of micro-batches add up to their batch's, if the step returns no ``weight``."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainer.blocks.pipeline import Pipeline, means
from trainer.blocks.pipeline.cuts import BATCH_NORMS
from trainer.blocks.pipeline.layers import Layers, StagePass
from trainer.blocks.pipeline.passes import run_step
from trainer.blocks.pipeline.values import is_close, loss_of
from trainer.chain import Refused

_RETURN_A_WEIGHT = 'return {"loss": loss, "weight": tokens} from training_step'


class Reduction(Enum):
    """What the loss of ``training_step`` is."""

    ROWS = "a mean over rows"
    TARGETS = "a mean over the targets that the step counts"
    SUM = "a sum over rows"

    def factors(self, rows: Sequence[int], targets: Callable[[], Sequence[float]]) -> list[float]:
        """Returns the factor of each micro-batch's loss, from its number of ``rows`` or of ``targets``."""
        if self is Reduction.SUM:
            return [1.0] * len(rows)
        sizes = targets() if self is Reduction.TARGETS else rows
        return [size / sum(sizes) if size else 0.0 for size in sizes]


def find_reduction(
    settings: Pipeline,
    layers: Layers,
    forward: Callable[[range], Any],
    ranges: Sequence[range],
    weight_of: Callable[[Any], float | None],
) -> Reduction | None:
    """Returns how two micro-batches' losses give the loss of their rows together. All ranks call this.

    Args:
        settings: The block.
        layers: The wrapped layers.
        forward: Runs the step, without side effects, on a range of the batch's rows.
        ranges: The rows of each micro-batch.
        weight_of: Gives the weight in a step's output, if it has one.

    Returns:
        None if the batch of some rank has only one micro-batch.

    Raises:
        Refused: If they do not, as when the loss compares the rows of a batch with each other.
    """
    world = layers.site.world
    if world.all_reduce_numbers([len(ranges)], "min")[0] < 2:
        return None
    pair, both = ranges[:2], range(ranges[0].start, ranges[1].stop)

    def whole_step(rows: range, seed: int) -> Any:
        return run_step(layers, None, seed, lambda: forward(rows))

    with _deterministic(layers):
        outputs = [*(whole_step(rows, 0) for rows in (*pair, both)), whole_step(both, 1)]
    weights = [weight_of(output) for output in outputs[:2]]
    has_weights = all(weight is not None for weight in weights)
    fitting, targets = [Reduction.ROWS, Reduction.SUM], []
    if layers.survey.mean is not None and not has_weights:
        *targets, of_both = (count_targets(layers, 0, forward, rows) for rows in (*pair, both))
        # A constant is no count.
        if math.isclose(sum(targets), of_both, rel_tol=1e-3):
            fitting.insert(0, Reduction.TARGETS)
    if all(output is not None for output in outputs):
        *parts, whole, again = (loss_of(output).double() for output in outputs)

        def fits(reduction: Reduction) -> bool:
            factors = reduction.factors([len(rows) for rows in pair], lambda: targets)
            if has_weights:
                factors = Reduction.TARGETS.factors([], lambda: [weight or 0.0 for weight in weights])
            joined = math.fsum(f * float(part) for f, part in zip(factors, parts, strict=True) if f)
            return is_close(whole.new_tensor(joined).view_as(whole), whole, layers.survey.in_16_bits)

        # A step that draws random numbers, such as noise, gives other losses on other rows anyway.
        if whole.isfinite().all() and whole == again:
            fitting = list(filter(fits, fitting))
    everywhere = world.all_gather_object(fitting)
    if common := [each for each in everywhere[0] if all(each in of_rank for of_rank in everywhere)]:
        return common[0]
    raise Refused(
        "pipeline: the losses of micro-batches do not add up to the loss of their rows together, so the "
        f"gradient would be wrong. If the loss is a mean over tokens, {_RETURN_A_WEIGHT}. If it compares "
        "rows with each other, or the batch's first dimension is not its samples, set "
        f"{settings.key('micro_batches')}=1."
    )


@contextmanager
def _deterministic(layers: Layers) -> Iterator[None]:
    """Switches off dropout and batch statistics, but leaves the model as a whole in training mode."""
    modes = {part: part.training for part in layers.site.module.modules()}
    for part in modes:
        if part in layers.modules.values() or isinstance(part, BATCH_NORMS) or _is_torchs_leaf(part):
            part.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _is_torchs_leaf(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules") and next(module.children(), None) is None


def count_targets(layers: Layers, seed: int, forward: Callable[[range], Any], rows: range) -> float:
    """Runs the step on ``rows`` without any layer, as far as its mean, and returns what that divides by."""
    end, counter = len(layers.modules), _TargetCounter(layers.survey.mean)
    scalars = itertools.repeat(torch.zeros((), device=layers.site.device))
    # Some losses assert that their input is not NaN.
    without_layers = StagePass(range(end, end), scalars, filler=0.0)
    with layers.observed_by(counter.counting()):
        if run_step(layers, without_layers, seed, lambda: forward(rows)) is not None:
            raise Refused(
                "pipeline weights micro-batches by the count that training_step divided its first loss by, "
                f"but this batch's loss is computed in another way. To give the count, {_RETURN_A_WEIGHT}."
            )
    return counter.count


class _Counted(Exception):
    """Leaves the step at its loss."""


class _TargetCounter(TorchFunctionMode):
    """Reads the divisor of the mean at ``place``, and ends the step there."""

    def __init__(self, place: means.Place | None) -> None:
        super().__init__()
        self.place, self.count = place, 0.0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if means.counted_by(func, args, kwargs or {}) is not None and means.caller() == self.place:
            self.count = means.count_of(func, args, kwargs or {})
            raise _Counted
        return func(*args, **(kwargs or {}))

    @contextmanager
    def counting(self) -> Iterator[None]:
        with suppress(_Counted), self:
            yield
