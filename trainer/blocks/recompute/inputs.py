"""Keeps a checkpointed layer's arguments as they were when it was called, for its recomputation."""

import weakref
from typing import ClassVar

import torch
from torch import Tensor

_ALIGNMENT = 64


class KeptTensor:
    """A tensor argument, held by reference or, if something may overwrite it before backward, as a copy."""

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.requires_grad = tensor.requires_grad
        self.copied = copied
        self.source = _Backup.of(tensor, copied)

    @property
    def overwritten(self) -> bool:
        """Whether the caller's tensor has been changed in place since the call."""
        return self.source.version_alias._version != self.source.version

    def restore(self) -> Tensor:
        """Returns the tensor to pass to the recomputation."""
        tensor = self.source.value.detach().requires_grad_(self.requires_grad)
        # The layer may write to it again, which a leaf does not allow.
        return tensor.clone() if self.overwritten else tensor


class _Backup:
    """A tensor's value at one moment, with the version counter that shows later in-place changes."""

    # Layers that receive the same tensor, such as a mask, share one copy of it.
    _shared: ClassVar["weakref.WeakValueDictionary[int, _Backup]"] = weakref.WeakValueDictionary()

    def __init__(self, tensor: Tensor, copied: bool) -> None:
        self.owner = weakref.ref(tensor)
        self.value = self.version_alias = tensor.clone() if tensor.is_inference() else tensor.detach()
        if copied and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel():
            self.value = copy_with_strides(self.version_alias)
            # The alias shares the tensor's version counter. Once emptied, it no longer holds the memory.
            self.version_alias.data = self.version_alias.new_empty(0)
        self.version = self.version_alias._version

    @classmethod
    def of(cls, tensor: Tensor, copied: bool) -> "_Backup":
        """Returns a backup of ``tensor``, reusing an existing copy if that is still current."""
        if not copied:
            return cls(tensor, copied)
        known = cls._shared.get(id(tensor))
        if known is None or known.owner() is not tensor or known.version_alias._version != known.version:
            known = cls._shared[id(tensor)] = cls(tensor, copied)
        return known


def copy_with_strides(tensor: Tensor) -> Tensor:
    """Returns a copy with the same strides and alignment.

    Another layout could select another kernel, which may round differently.
    """
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided
    if not ordinary or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return tensor.clone()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.storage_offset() % (_ALIGNMENT // tensor.element_size())
    memory = tensor.as_strided((offset + span,), (1,), tensor.storage_offset() - offset).clone()
    return memory.as_strided(tensor.shape, tensor.stride(), offset)
