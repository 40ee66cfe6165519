"""Laying the storages of many tensors end to end in one block of memory, and finding them there again."""

import mmap
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

# Suits every element type and vector instruction.
_ALIGNMENT = 64


def is_plain(value: Any) -> bool:
    """Whether it is a tensor whose storage, type and strides say all there is to say of it."""
    if type(value) is not Tensor or value.layout != torch.strided or vars(value):
        return False
    return not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg() or value.is_meta)


class Packed(NamedTuple):
    """Where a tensor lies in a block of memory, and how to rebuild it from there."""

    start: int
    """Where its storage starts in the block."""
    nbytes: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    requires_grad: bool


class Packing:
    """Gives each storage an offset in the block. Tensors that share memory, like tied weights, share one."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.storages: dict[int, UntypedStorage] = {}
        """The storages, by their offset in the block."""
        self.nbytes = 0
        self._starts: dict[tuple[torch.device, int], int] = {}
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> Packed:
        """Returns where ``tensor`` lies, and adds its storage if that is new. It is plain and not empty."""
        storage = tensor.untyped_storage()
        key = tensor.device, storage.data_ptr()
        if key not in self._starts:
            start = -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT
            self._starts[key] = start
            self.storages[start] = storage
            self.nbytes = start + storage.nbytes()
        layout = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
        return Packed(self._starts[key], storage.nbytes(), tensor.dtype, *layout, tensor.requires_grad)


class Unpacking:
    """Makes tensors that use the block's memory, from ``base`` on, and keep the block alive."""

    def __init__(self, block: mmap.mmap | np.ndarray, base: int = 0) -> None:
        self._block = block
        self._base = base
        self._storages: dict[int, UntypedStorage] = {}

    def storage(self, start: int, nbytes: int) -> UntypedStorage:
        """Returns the storage at offset ``start``."""
        # Slices of one tensor would share its storage, which torch.save writes as a whole.
        if start not in self._storages:
            part = torch.frombuffer(self._block, dtype=torch.uint8, offset=self._base + start, count=nbytes)
            self._storages[start] = part.untyped_storage()
        return self._storages[start]

    def tensor(self, packed: Packed) -> Tensor:
        """Returns the tensor that ``packed`` describes."""
        tensor = torch.empty(0, dtype=packed.dtype, device="cpu")
        tensor.set_(self.storage(packed.start, packed.nbytes), packed.offset, packed.shape, packed.stride)
        return tensor.requires_grad_(packed.requires_grad)
