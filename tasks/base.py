"""The base of the built-in tasks, which counts a batch's targets without waiting for the GPU."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from .batches import IGNORED


class Task(pl.LightningModule):
    """A task whose loss is a mean over the targets that are not ``IGNORED``.

    The number of those targets is the batch's weight, so the host needs it. Reading it from a GPU would
    make the host wait, so a training batch is counted before it moves to the device.
    """

    _precounted: "_Precounted | None" = None

    def targets_of(self, batch: Any) -> Tensor | None:
        """Returns the targets of ``batch``, or None if it has none."""
        raise NotImplementedError

    def lengths_of(self, batch: Any) -> list[int] | None:
        """Returns the length of each example in ``batch``, if the task needs them on the host."""
        return None

    # With `wraps`, Lightning does not count this as an override. Otherwise it would warn in every run
    # that has a datamodule. A datamodule's own version of the hook is still used instead of this one.
    @wraps(pl.LightningModule.transfer_batch_to_device)
    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        self._precounted = None
        moved = super().transfer_batch_to_device(batch, device, dataloader_idx)
        sources = _target_sources(moved)
        # Inference tensors, which evaluation makes, have no version counter that would reveal a change.
        if not sources or any(tensor.is_inference() for tensor in sources.values()):
            return moved
        # A later hook may still have to give the batch the form that the task expects.
        with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            if (targets := self.targets_of(batch)) is not None:
                self._precounted = _Precounted(
                    sources, int((targets != IGNORED).sum()), self.lengths_of(batch)
                )
        return moved

    def count_targets(self, batch: Any, targets: Tensor) -> int:
        """Counts the targets that are not ``IGNORED``.

        Args:
            batch: The batch that the step received.
            targets: Its targets. They are read from the device only if the batch was not counted before it
                moved, or a hook has changed it since.

        Returns:
            The count.
        """
        if self._precounted is not None and self._precounted.matches(_target_sources(batch)):
            return self._precounted.count
        return int((targets != IGNORED).sum())

    def count_lengths(self, batch: Any) -> list[int] | None:
        """Returns ``lengths_of(batch)``, as found before the batch moved if that still holds."""
        if self._precounted is not None and self._precounted.matches(_target_sources(batch)):
            return self._precounted.lengths
        return self.lengths_of(batch)


def mean_over_targets(total: Tensor, targets: Tensor, count: int) -> Tensor:
    """Returns ``total`` divided by the number of targets, or 0 for a batch that has none.

    A write through ``Tensor.data`` on a GPU leaves no trace that the host can see, and could make ``count``
    out of date. The device therefore counts too, and its number is used if the two differ.
    """
    on_device = (targets != IGNORED).sum()
    return torch.where(on_device == count, total / max(1, count), total / on_device.clamp(min=1))


class _Precounted:
    """A count of targets, the examples' lengths, and the tensors that they were found from."""

    def __init__(self, tensors: dict[Any, Tensor], count: int, lengths: list[int] | None) -> None:
        self.tensors, self.count, self.lengths = tensors, count, lengths
        self.versions = {key: _version(tensor) for key, tensor in tensors.items()}

    def matches(self, tensors: dict[Any, Tensor]) -> bool:
        return tensors.keys() == self.tensors.keys() and all(
            tensor is self.tensors[key] and _version(tensor) == self.versions[key]
            for key, tensor in tensors.items()
        )


def _target_sources(batch: Any) -> dict[Any, Tensor]:
    """The parts of a batch that its targets can come from, by key or position."""
    parts: dict[Any, Any] = {}
    if isinstance(batch, Mapping):
        parts = {key: batch.get(key) for key in ("labels", "input_ids", "attention_mask")}
    elif isinstance(batch, Sequence) and len(batch) > 1:
        parts = {1: batch[1]}
    return {key: part for key, part in parts.items() if isinstance(part, Tensor)}


def _version(tensor: Tensor) -> Any:
    """A value that changes when the tensor is written to. On the CPU, the contents are free to read."""
    return tensor.tolist() if tensor.is_cpu else tensor._version
