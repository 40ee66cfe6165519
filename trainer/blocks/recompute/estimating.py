"""What a training pass will take, without training, and even without a real model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from trainer.blocks.recompute import Recompute
from trainer.blocks.recompute.planner.planning import Planning
from trainer.blocks.recompute.planner.trace import Trace
from trainer.blocks.recompute.runtime import Recomputing
from trainer.chain import Site
from trainer.chain.distributed.group import Ranks


@dataclass(frozen=True)
class Estimate:
    peak_bytes: int
    """The most that a forward and backward pass holds at once, new gradients included, weights not."""
    plain_peak_bytes: int
    """The same without recompute."""
    extra_flops: float
    """As a fraction of the plain pass's matrix products, convolutions and attention."""
    description: str
    """What is done to which modules."""
    flops: int = 0
    """Of the plain pass."""


def estimate(
    module: nn.Module,
    forward: Callable[[], Any],
    settings: Recompute | None = None,
    keeps_gradients: bool = True,
) -> Estimate:
    """The memory and the extra compute of one training pass under ``settings``.

    ``forward()`` runs ``module`` on a batch, under autocast if the run will, and returns the loss.
    The module may be real or built under ``FakeTensorMode``, and is left as it was, as is the random state.
    Give a real batch even to a fake module, so that masks and token counts have values.

    Without ``keeps_gradients``, each gradient is freed once it is complete, as under sharding.
    Raises ``Refused`` where a run would, as for a budget that cannot be met.
    """
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    planning = Planning(module, settings or Recompute(), device)

    def trace() -> Trace:
        traced = planning.on_fake_tensors(forward) or planning.on_real_tensors(forward)
        if not keeps_gradients:
            freed = [0] * (len(traced.floor) + 2)
            for slot, size in traced.gradients:
                freed[slot + 2] += size
            traced.floor = [
                max(0, level - gone) for level, gone in zip(traced.floor, accumulate(freed), strict=False)
            ]
        return traced

    plain = trace()
    planner = planning.planner(plain)
    result = Estimate(planner.plain_peak, planner.plain_peak, 0.0, "keeps everything")
    if settings is not None and settings.is_planned:
        limit = settings.limit(planner.plain_peak)
        plan = planner.plan(limit)
        if limit is not None and plan.peak > limit:
            raise planning.refusal(plan, plan.plain_peak)
        result = Estimate(plan.peak, plan.plain_peak, plan.extra_flops, plan.describe())
    elif settings is not None:
        runtime = Recomputing(settings, Site(module, device, Ranks(), dict(module.named_parameters())))
        try:
            runtime.assume_nothing_is_overwritten()
            layered = trace()
        finally:
            runtime.close()
        peak, extra = planning.planner(layered).plain_peak, layered.flops / max(plain.flops, 1) - 1
        result = Estimate(peak, planner.plain_peak, max(extra, 0.0), runtime.describe())
    if plain.guessed:
        result = replace(
            result, description=f"{result.description} (assuming 1 for values that the model reads)"
        )
    return replace(result, flops=plain.flops)
