"""Notices a run that has gone non-finite, so that it never overwrites a good checkpoint."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain.distributed.dtensor import local


class PendingLoss:
    """A loss on its way to the host. Read a step later, it is there, and the host does not wait."""

    def __init__(self, loss: Tensor | None) -> None:
        self._host = None if loss is None else loss.to("cpu", non_blocking=True)
        self._copied = None
        if loss is not None and not loss.is_cpu:
            self._copied = torch.Event(loss.device)
            self._copied.record()

    def read(self) -> float | None:
        """The loss, or None if the update had none."""
        if self._copied is not None:
            self._copied.synchronize()
        return None if self._host is None else self._host.tolist()  # type: ignore[return-value]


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

    def end_update(self) -> "PendingLoss":
        """Starts copying the update's loss to the host. Lightning has divided each batch's already."""
        losses, self._losses = self._losses, []
        return PendingLoss(torch.stack(losses).sum() if losses else None)

    def count(self, bad: bool) -> None:
        self.streak = self.streak + 1 if bad else 0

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
