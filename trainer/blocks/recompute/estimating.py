"""Estimates the memory and compute of a training pass, without training and even without real weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from itertools import accumulate
from typing import Any

import torch
from torch import nn

from trainer.blocks.recompute import Recompute
from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.planning import Planning
from trainer.blocks.recompute.planner.trace import Trace
from trainer.blocks.recompute.runtime import Recomputing
from trainer.chain import Site
from trainer.chain.costs import Estimate as Estimate
from trainer.chain.distributed.group import Ranks


def fake_tensors() -> AbstractContextManager[Any]:
    """Returns a reusable context in which new tensors take no memory. ``estimate`` takes a model built so."""
    torch_internals.start_autograd()
    return torch_internals.FakeTensorMode(allow_non_fake_inputs=True)


def estimate(
    module: nn.Module,
    forward: Callable[[], Any],
    settings: Recompute | None = None,
    keeps_gradients: bool = True,
) -> Estimate:
    """Returns the peak memory and the extra compute of one forward and backward pass.

    The module and the random state are left as they were.

    Args:
        module: The model, either real or built under ``FakeTensorMode``.
        forward: Runs ``module`` on a batch, under autocast if the run will, and returns the loss. Give even a
            fake module a real batch, so that masks and token counts have values.
        settings: The activation checkpointing to apply, or None for a plain pass.
        keeps_gradients: If False, each gradient is freed once it is complete, as under sharding.

    Raises:
        Refused: Where a run would be refused, as for a budget that cannot be met.
    """
    device = next((weight.device for weight in module.parameters()), torch.device("cpu"))
    planning = Planning(module, settings or Recompute(), device)

    def trace() -> Trace:
        traced = planning.on_fake_tensors(forward) or planning.on_real_tensors(forward)
        if not keeps_gradients:
            _free_gradients(traced)
        return traced

    plain = trace()
    planner = planning.planner(plain)
    if settings is None:
        peak, extra_flops, description = planner.plain_peak, 0.0, "keeps everything"
    elif settings.is_planned:
        limit = settings.limit(planner.plain_peak)
        plan = planner.plan(limit)
        if limit is not None and plan.peak > limit:
            raise planning.refusal(plan, plan.plain_peak)
        peak, extra_flops, description = plan.peak, plan.extra_flops, plan.describe()
    else:
        site = Site(module, device, Ranks(), dict(module.named_parameters()))
        with closing(Recomputing(settings, site)) as runtime:
            runtime.assume_nothing_is_overwritten()
            checkpointed = trace()
        peak = planning.planner(checkpointed).plain_peak
        extra_flops = max(checkpointed.flops / max(plain.flops, 1) - 1, 0.0)
        description = runtime.describe()
    if plain.guessed:
        description += " (assuming 1 for values that the model reads)"
    return Estimate(peak, planner.plain_peak, extra_flops, description, plain.flops)


def _free_gradients(trace: Trace) -> None:
    """Changes ``trace`` as if each parameter's gradient were freed just after it is complete."""
    freed = [0] * (len(trace.baseline) + 2)
    for slot, size in trace.gradients:
        freed[slot + 2] += size
    trace.baseline = [
        max(0, used - gone) for used, gone in zip(trace.baseline, accumulate(freed), strict=False)
    ]
