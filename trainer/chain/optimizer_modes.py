"""Optimizers with a train mode and an eval mode, such as the schedule-free ones.

Such an optimizer takes gradients at one set of weights, and its result is another. ``eval()`` and ``train()``
rewrite the parameters from one to the other, and do nothing if the optimizer is in that mode already.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain.distributed.dtensor import local
from trainer.chain.optimizers import has_modes
from trainer.chain.site import Site

STATE_KEY = "optimizer modes"
"""Where a checkpoint keeps the train-mode weights, beside the blocks' state."""


class OptimizerModes:
    """Switches modes. A round trip rounds, so the train-mode weights are copied and put back exactly."""

    def __init__(self, site: Site, optimizers: Sequence[Optimizer] = ()) -> None:
        self.site = site
        self.optimizers: list[Any] = [optimizer for optimizer in optimizers if has_modes(optimizer)]
        self._kept: dict[str, Tensor] | None = None
        """The train-mode weights, while the optimizers are in eval mode."""

    @torch.no_grad()
    def train(self, weights: Mapping[str, Tensor] | None = None) -> None:
        """Switches to train mode. ``weights`` are the exact train-mode weights, if they are known."""
        weights, self._kept = weights or self._kept, None
        self._switch("train")
        for name, value in (weights or {}).items():
            local(self.site.weights[name]).copy_(local(value))

    @torch.no_grad()
    def training_weights(self) -> dict[str, Tensor]:
        """A copy of the train-mode weights. Empty if no optimizer has modes."""
        if self._kept is not None:
            return self._kept
        # The user's hooks may have switched modes too.
        self._switch("train")
        params = {p for each in self.optimizers for group in each.param_groups for p in group["params"]}
        return {
            name: weight.detach().clone() for name, weight in self.site.weights.items() if weight in params
        }

    @torch.no_grad()
    def eval(self, training_weights: dict[str, Tensor] | None = None) -> None:
        """Switches to eval mode. ``training_weights`` saves a second copy, if the caller has one."""
        if self.optimizers and self._kept is None:
            self._kept = training_weights or self.training_weights()
            self._switch("eval")

    @contextmanager
    def evaluating(self, training_weights: dict[str, Tensor] | None = None) -> Iterator[None]:
        """Eval mode inside, and afterwards the mode from before."""
        if not self.optimizers or self._kept is not None:
            yield
            return
        self.eval(training_weights)
        try:
            yield
        finally:
            self.train()

    def _switch(self, mode: str) -> None:
        if not self.optimizers:
            return
        for optimizer in self.optimizers:
            getattr(optimizer, mode)()
        if mode == "eval":
            # Only the rank that keeps a weight's optimizer state can compute its eval-mode value.
            owners, ranks = self.site.layout.owners, self.site.ranks
            for rank in sorted(set(owners.values())):
                ranks.broadcast_from_(
                    rank, [self.site.weights[name] for name in owners if owners[name] == rank]
                )
