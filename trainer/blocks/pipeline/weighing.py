"""Finds how the losses of micro-batches add up to their batch's, if the step returns no ``weight``."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from trainer.blocks.pipeline import Pipeline, means
from trainer.blocks.pipeline.cuts import BATCH_NORMS
from trainer.blocks.pipeline.layers import Layers, StagePass
from trainer.blocks.pipeline.micro_batches import row_ranges
from trainer.blocks.pipeline.passes import run_step
from trainer.blocks.pipeline.values import is_close
from trainer.chain import Refused
from trainer.chain.accumulation import loss_of

_RETURN_A_WEIGHT = 'return {"loss": loss, "weight": tokens} from training_step'
# Two micro-batches that are each larger than a part hold at least this many.
_SMALL_PARTS = 3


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
    fewest_rows: int,
    weight_of: Callable[[Any], float | None],
) -> Reduction | None:
    """Returns how two micro-batches' losses give the loss of their rows together. All ranks call this.

    Args:
        settings: The block.
        layers: The wrapped layers.
        forward: Runs the step, without side effects, on a range of the batch's rows.
        ranges: The rows of each micro-batch.
        fewest_rows: The fewest that the step works on.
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
    *parts, whole, again = (math.nan if output is None else float(loss_of(output)) for output in outputs)
    weights = [weight for output in outputs[:2] if (weight := weight_of(output)) is not None]
    has_weights = len(weights) == len(pair)
    sizes = [weights] if has_weights else _sizes_by_mean(layers, forward, ranges)

    def joined(reduction: Reduction) -> float:
        factors = reduction.factors([len(rows) for rows in pair], lambda: sizes[0][:2])
        return _joined(factors, parts)

    def fits(reduction: Reduction) -> bool:
        return _are_close(layers, joined(reduction), whole)

    # A step that draws random numbers, such as noise, gives other losses on other rows anyway.
    is_comparable = math.isfinite(whole) and whole == again
    if has_weights:
        # The engine applies the weights, so the reduction is not used.
        fitting = [Reduction.ROWS, Reduction.SUM] if not is_comparable or fits(Reduction.TARGETS) else []
    elif is_comparable:
        fitting = list(filter(fits, _possible(layers.survey.means, sizes)))
    elif sizes:
        fitting = _possible(layers.survey.means, sizes)
    else:
        fitting = sorted((Reduction.ROWS, Reduction.SUM), key=lambda each: abs(joined(each) - whole))
    # A layer's own number, such as a router's loss, is taken as it is for each micro-batch.
    has_scalars = any(slot.is_scalar for each in layers.survey.outputs.values() for slot in each.slots)
    if world.all_reduce_numbers([len(pair[1])], "min")[0] > fewest_rows and not has_scalars:
        adding_up = _adding_up_by_row(layers, forward, fewest_rows, weight_of)
        fitting = [each for each in fitting if each in adding_up or not is_comparable]
    everywhere = world.all_gather_object(fitting)
    common = [each for each in everywhere[0] if all(each in of_rank for of_rank in everywhere)]
    whole_batches = f"set {settings.key('micro_batches')}=1"
    if not common:
        raise Refused(
            "pipeline: the losses of micro-batches do not add up to the loss of their rows together, so the "
            f"gradient would be wrong. If the loss is a mean over tokens, {_RETURN_A_WEIGHT}. If it compares "
            "rows with each other, is a function of a mean, such as its root, has terms that are means over "
            f"different counts, or the batch's first dimension is not its samples, {whole_batches}."
        )
    if not is_comparable and not has_weights:
        layers.site.say(
            f"pipeline takes the loss for {common[0].value}. It cannot confirm that, because training_step "
            "draws random numbers or gave no finite loss. If the loss is something else, as one that "
            f"compares rows is, {whole_batches}."
        )
    return common[0]


def _adding_up_by_row(
    layers: Layers, forward: Callable[[range], Any], length: int, weight_of: Callable[[Any], float | None]
) -> list[Reduction]:
    """Returns the reductions that hold for the batch's first few parts of ``length`` rows.

    Large micro-batches have nearly equal means, and then any function of those seems to add up too.
    """
    parts = row_ranges(_SMALL_PARTS * length, _SMALL_PARTS)
    with _deterministic(layers):
        outputs = [
            run_step(layers, None, 0, partial(forward, rows)) for rows in (*parts, range(parts[-1].stop))
        ]
    *losses, whole = (math.nan if output is None else float(loss_of(output)) for output in outputs)
    weights = [weight for output in outputs[:-1] if (weight := weight_of(output)) is not None]
    has_weights = len(weights) == len(parts)
    counts = (
        weights if has_weights else next(iter(_sizes_by_mean(layers, forward, parts)), [length] * len(parts))
    )

    def holds(reduction: Reduction) -> bool:
        factors = (Reduction.TARGETS if has_weights else reduction).factors(
            [length] * len(parts), lambda: counts
        )
        joined = _joined(factors, losses)
        return not math.isfinite(joined + whole) or _are_close(layers, joined, whole)

    return list(filter(holds, Reduction))


def _joined(factors: Sequence[float], losses: Sequence[float]) -> float:
    return sum(factor * loss for factor, loss in zip(factors, losses, strict=False) if factor)


def _are_close(layers: Layers, joined: float, whole: float) -> bool:
    both_ways = torch.tensor([joined, whole], dtype=torch.float64)
    return is_close(both_ways[0], both_ways[1], layers.survey.in_16_bits)


def _sizes_by_mean(
    layers: Layers, forward: Callable[[range], Any], ranges: Sequence[range]
) -> list[Sequence[float]]:
    """Returns, for each mean in the loss, what each micro-batch divides by. Counts come before rows."""
    sizes: list[Sequence[float]] = []
    for place in filter(None, layers.survey.means):
        counts = [count_targets(layers, 0, forward, rows, place) for rows in ranges]
        of_both = count_targets(layers, 0, forward, range(ranges[0].start, ranges[1].stop), place)
        # A constant is no count.
        if not counts[0] == counts[1] == of_both != 0:
            sizes.append(counts)
    if None in layers.survey.means:
        sizes.append([len(rows) for rows in ranges])
    return sizes


def _possible(found: Sequence[means.Mean], sizes: Sequence[Sequence[float]]) -> list[Reduction]:
    """Returns the reductions that a loss with these means may be, the most likely first."""
    # One factor for each micro-batch must suit every term of its loss.
    has_sum_too = 0 < len(sizes) < len(found)
    if has_sum_too or not all(_are_proportional(sizes[0], other) for other in sizes[1:]):
        return []
    has_count = len(sizes) > found.count(None)
    return (
        [Reduction.TARGETS, Reduction.ROWS, Reduction.SUM] if has_count else [Reduction.ROWS, Reduction.SUM]
    )


def _are_proportional(first: Sequence[float], second: Sequence[float]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a * sum(second), b * sum(first), rel_tol=1e-3, abs_tol=1e-3) for a, b in pairs)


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


def count_targets(
    layers: Layers, seed: int, forward: Callable[[range], Any], rows: range, place: means.Place | None = None
) -> float:
    """Runs the step on ``rows`` without any layer, as far as a mean, and returns what that divides by.

    That is the mean at ``place``, or by default the first one in the loss that has a count.
    """
    end, counter = len(layers.modules), _TargetCounter(place or next(filter(None, layers.survey.means), None))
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
        if means.caller() == self.place and (count := means.count_of(func, args, kwargs or {})) is not None:
            self.count = count
            raise _Counted
        return func(*args, **(kwargs or {}))

    @contextmanager
    def counting(self) -> Iterator[None]:
        with suppress(_Counted), self:
            yield
