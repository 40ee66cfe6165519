"""Notices a run that has gone non-finite, so that it never overwrites a good checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain.shards import local


class Diverged(RuntimeError):
    pass


class DivergenceWatch:
    def __init__(self) -> None:
        self.streak = 0
        """Consecutive steps on which some rank's loss was not finite."""
        self.sees_losses = False
        self._losses: list[Tensor] = []
        self._exempt: set[str] = set()

    def start(self, module: nn.Module) -> None:
        # Masks and running minima hold infinities by design.
        self._exempt = {name for name, buffer in module.named_buffers() if not _finite(buffer)}

    def note(self, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor):
            self.sees_losses = True
            self._losses.append(loss.detach().float().sum())

    def take_loss(self) -> float | None:
        """The loss of the update: Lightning has divided each batch's by their number."""
        losses, self._losses = self._losses, []
        return float(torch.stack(losses).sum()) if losses else None

    def weights_are_finite(self, module: nn.Module) -> bool:
        tensors = (*module.named_parameters(), *module.named_buffers())
        return all(_finite(tensor) for name, tensor in tensors if name not in self._exempt)


def is_bad(loss: float | None) -> bool:
    return loss is not None and not math.isfinite(loss)


def _finite(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return True
    return bool(local(tensor).isfinite().all())
