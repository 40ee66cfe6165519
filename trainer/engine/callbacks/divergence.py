"""Notices a run whose loss or weights are no longer finite, so that it never overwrites a good checkpoint."""

import math
from collections.abc import Mapping

import torch
from pytorch_lightning.utilities.types import STEP_OUTPUT
from torch import Tensor, nn

from trainer.chain.distributed.dtensor import local


class PendingLoss:
    """A loss that is being copied to the host. A step later it has arrived, and reading it costs no wait."""

    def __init__(self, loss: Tensor | None) -> None:
        self._on_host = None if loss is None else loss.to("cpu", non_blocking=True)
        self._copied = None
        if loss is not None and not loss.is_cpu:
            self._copied = torch.Event(loss.device)
            self._copied.record()

    def read(self) -> float | None:
        """Returns the loss, or None if the update had none."""
        if self._copied is not None:
            self._copied.synchronize()
        return None if self._on_host is None else self._on_host.tolist()  # type: ignore[return-value]


class DivergenceWatch:
    """Collects this rank's losses and checks its weights. ``Supervisor`` decides with all ranks' results."""

    def __init__(self) -> None:
        self.streak = 0
        """The number of consecutive steps on which some rank's loss was not finite."""
        self._losses: list[Tensor] = []
        self._exempt: set[str] = set()

    def start(self, module: nn.Module) -> None:
        """Exempts the buffers that hold infinities by design, such as masks and running minima."""
        self._exempt = {name for name, buffer in module.named_buffers() if not _is_finite(buffer)}

    def note(self, output: STEP_OUTPUT) -> None:
        """Keeps the loss in a training step's output, if there is one."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor):
            self._losses.append(loss.detach().float().sum())

    def end_update(self) -> PendingLoss:
        """Starts copying the update's loss to the host."""
        losses, self._losses = self._losses, []
        # Under gradient accumulation Lightning has divided each batch's loss, so their sum is the mean.
        return PendingLoss(torch.stack(losses).sum() if losses else None)

    def count(self, bad: bool) -> None:
        """Extends the streak if the step's loss was not finite on some rank, and otherwise ends it."""
        self.streak = self.streak + 1 if bad else 0

    def weights_are_finite(self, module: nn.Module) -> bool:
        """Whether this rank's parameters and buffers are all finite, apart from the exempt ones."""
        tensors = (*module.named_parameters(), *module.named_buffers())
        checked = [tensor for name, tensor in tensors if name not in self._exempt and _has_values(tensor)]
        # A finite sum proves it with one read from the device. Any other sum may only have overflowed.
        return math.isfinite(_total(checked)) or all(map(_is_finite, checked))


def is_bad(loss: float | None) -> bool:
    """Whether there is a loss, and it is infinite or NaN."""
    return loss is not None and not math.isfinite(loss)


def _has_values(tensor: Tensor) -> bool:
    # The weights of other pipeline stages are meta tensors.
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided


def _is_finite(tensor: Tensor) -> bool:
    return not _has_values(tensor) or bool(local(tensor).isfinite().all())


def _total(tensors: list[Tensor]) -> float:
    sums: dict[torch.device, list[Tensor]] = {}
    for part in map(local, tensors):
        sums.setdefault(part.device, []).append(part.detach().sum(dtype=torch.float32))
    return sum(float(torch.stack(values).sum()) for values in sums.values())
