"""Checks on a model's tensors that several blocks share."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from trainer.chain import Refused
from trainer.chain.distributed.dtensor import is_distributed
from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor, nn


def refuse_lazy(who: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses named tensors that have no shape yet, on behalf of the block or setting ``who``."""
    for name, tensor in tensors:
        if torch.nn.parameter.is_lazy(tensor):
            raise Refused(
                f"{who} needs the shape of {name}, which belongs to a lazy module. "
                "Run one batch through the model before training, or give the module its sizes."
            )


def refuse_dtensors(who: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Refuses named tensors that are distributed already, on behalf of the block ``who``."""
    for name, tensor in tensors:
        if is_distributed(tensor):
            raise Refused(
                f"{who} needs unsharded weights, but the module holds DTensors, such as {name}. "
                f"Build the model anew without splitting it, or remove {who}."
            )


def is_inexact(tensor: Tensor) -> bool:
    """Whether ``tensor`` is floating-point or complex, so that it can be averaged."""
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: Tensor) -> Tensor:
    """Returns a complex tensor's memory as pairs of reals, and any other tensor as it is.

    A lazy conjugate is not applied, so use it only for operations that do not depend on the sign.
    """
    if not tensor.is_complex():
        return tensor
    return torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)


class Statistics:
    """A model's persistent floating-point buffers, such as batch norm's running statistics, by name.

    They are looked up at each use, because a module may replace or resize one at any time.
    """

    def __init__(self, who: str, root: nn.Module) -> None:
        refuse_lazy(who, root.named_buffers())
        self.locations: dict[str, tuple[nn.Module, str]] = {}
        """For each buffer, its module and its attribute name."""
        seen: set[int] = set()
        for prefix, module in root.named_modules():
            for name, buffer in module._buffers.items():
                saved = name not in module._non_persistent_buffers_set
                if buffer is None or not saved or id(buffer) in seen:
                    continue
                if is_inexact(buffer) and buffer.layout == torch.strided:
                    self.locations[f"{prefix}.{name}" if prefix else name] = module, name
                    seen.add(id(buffer))

    def get(self, name: str) -> Tensor | None:
        """Returns the buffer, or None if it no longer exists."""
        return getattr(*self.locations[name], None)

    def tensors(self) -> list[Tensor]:
        """Returns the buffers that still exist."""
        return [buffer for buffer in map(self.get, self.locations) if buffer is not None]
