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
        self._losses: list[Tensor] = []
        self._exempt: set[str] = set()

    def start(self, module: nn.Module) -> None:
        # Masks and running minima hold infinities by design.
        self._exempt = {name for name, buffer in module.named_buffers() if not _finite(buffer)}

    def note(self, output: Any) -> None:
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach().float().sum())

    def take_loss(self) -> float | None:
        """The loss of the update: Lightning has divided each batch's by their number."""
        losses, self._losses = self._losses, []
        return float(torch.stack(losses).sum()) if losses else None

    def weights_are_finite(self, module: nn.Module) -> bool:
        tensors = (*module.named_parameters(), *module.named_buffers())
        checked = [tensor for name, tensor in tensors if name not in self._exempt and _has_values(tensor)]
        # A finite sum proves it in one pass and one read. A sum may also overflow, which proves nothing.
        return math.isfinite(_total(checked)) or all(map(_finite, checked))


def is_bad(loss: float | None) -> bool:
    return loss is not None and not math.isfinite(loss)


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.layout == torch.strided


def _finite(tensor: Tensor) -> bool:
    return not _has_values(tensor) or bool(local(tensor).isfinite().all())


def _total(tensors: list[Tensor]) -> float:
    sums: dict[torch.device, list[Tensor]] = {}
    for part in map(local, tensors):
        sums.setdefault(part.device, []).append(part.detach().sum(dtype=torch.float32))
    return sum(float(torch.stack(values).sum()) for values in sums.values())
