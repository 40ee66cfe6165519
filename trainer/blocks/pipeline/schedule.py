"""Runs the passes of a batch in the order of one of torch's schedules.

torch's ``PipelineStage`` fixes its tensors' shapes at the first step, wants one shape for all micro-batches,
and keeps a receive buffer for each of them. So what its schedules pass from stage to stage here is a small
header on the host, with the shapes, and the activations and gradients follow over ``links``.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from trainer.blocks.pipeline import Pipeline
from trainer.chain.distributed.group import Ranks

Pass = Callable[[int, int, Tensor], Tensor]
"""Takes a run of layers, a micro-batch and the header that has arrived. Returns the header to send."""


class Schedule:
    """Calls a forward and a backward function for each micro-batch and each of this rank's runs of layers.

    Args:
        settings: The block.
        ranks: The stages.
        group: Their process group for the headers.
        length: That of a header.
    """

    def __init__(self, settings: Pipeline, ranks: Ranks, group: Any, length: int) -> None:
        self.settings, self.ranks, self.group, self.length = settings, ranks, group, length
        self._parts = [_Part(part, length) for part in range(ranks.rank, settings.parts, ranks.size)]
        self._schedules: dict[int, Any] = {}

    def run(self, count: int, forward: Pass, backward: Pass) -> None:
        """Runs ``count`` micro-batches. All stages call this."""
        slots = count
        if self.settings.schedule == "interleaved":
            # It takes micro-batches in rounds of equal size. The slots that are added stay empty.
            slots += -count % max(1, count // self.ranks.size)
            while slots % max(1, slots // self.ranks.size):
                slots += 1
        if slots not in self._schedules:
            self._schedules[slots] = self._build(slots)
            # In its first step, a schedule makes extra calls to infer the shapes.
            self._step(slots, 0, forward, backward)
        self._step(slots, count, forward, backward)

    def _build(self, slots: int) -> Any:
        settings, host = self.settings, torch.device("cpu")
        stages: list[Any] = [
            pipelining.PipelineStage(part, part.number, settings.parts, host, group=self.group)
            for part in self._parts
        ]
        options: dict[str, Any] = {"loss_fn": lambda header, _: header.sum(), "scale_grads": False}
        if settings.schedule == "interleaved":
            return pipelining.ScheduleInterleaved1F1B(stages, slots, **options)
        # 1F1B refuses fewer micro-batches than stages, for which GPipe keeps no more activations.
        if settings.schedule == "gpipe" or slots < settings.stages:
            return pipelining.ScheduleGPipe(stages[0], slots, **options)
        return pipelining.Schedule1F1B(stages[0], slots, **options)

    def _step(self, slots: int, count: int, forward: Pass, backward: Pass) -> None:
        failures: list[Exception] = []

        def noting_failure(function: Pass, *args: Any) -> Tensor:
            try:
                return function(*args)
            except Exception as error:
                failures.append(error)
                raise

        for part in self._parts:
            part.begin(count, partial(noting_failure, forward), partial(noting_failure, backward))
        inputs = [torch.zeros(slots, self.length, dtype=torch.float64)] if self.ranks.rank == 0 else []
        target = torch.zeros(slots) if self.ranks.rank == self.ranks.size - 1 else None
        try:
            self._schedules[slots].step(*inputs, target=target)
        except RuntimeError:
            # torch replaces the model's own error with one that describes the header.
            if not failures:
                raise
        if failures:
            raise failures[0]


class _Part(nn.Module):
    """A run of layers, as torch's schedule sees it."""

    def __init__(self, number: int, length: int) -> None:
        super().__init__()
        self.number = number
        self.start = torch.zeros(1, length, dtype=torch.float64, requires_grad=True)
        """The first stage's input, which makes its output part of a graph."""

    def begin(self, count: int, forward: Pass, backward: Pass) -> None:
        self.waiting, self.passes = iter(range(count)), (forward, backward)

    def forward(self, header: Tensor) -> Tensor:
        header = header if self.number else self.start
        micro_batch = next(self.waiting, None)
        if micro_batch is None:
            return header * 0
        forward, backward = (partial(each, self.number, micro_batch) for each in self.passes)
        return _Backward.apply(header, forward(header.detach()), backward)


class _Backward(torch.autograd.Function):
    """Gives the header to send, and makes the real backward pass when the schedule asks for its gradient."""

    @staticmethod
    def forward(ctx: Any, arrived: Tensor, to_send: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.run = backward
        return to_send.clone()

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor) -> tuple[Tensor, None, None]:
        return ctx.run(arrived[0]), None, None
