"""Notices writes that bypass torch's dispatcher, as NumPy's and a custom kernel's do.

A value that was written so cannot be made again, and an operation that reads it cannot be redone.
"""

import weakref
import zlib

from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import as_bytes
from trainer.blocks.recompute.planner.stores import memory_of
from trainer.blocks.recompute.planner.trace import Value

# Larger storages that torch does not own are mapped weights or batches from workers.
_MOST_FOREIGN_BYTES = 1 << 24


class OutsideWrites:
    def __init__(self) -> None:
        self.watched: weakref.WeakKeyDictionary[UntypedStorage, tuple[Value, int]] = (
            weakref.WeakKeyDictionary()
        )
        self.made: weakref.WeakKeyDictionary[UntypedStorage, Value] = weakref.WeakKeyDictionary()

    def written(self, tensor: Tensor, value: Value, made: bool) -> None:
        """Learns of a value, which the pass either ``made`` or found."""
        if isinstance(tensor, torch_internals.FakeTensor):
            return
        storage = tensor.untyped_storage()
        if made:
            self.made[storage] = value
        if made or (not storage.resizable() and storage.nbytes() <= _MOST_FOREIGN_BYTES):
            self.watched[storage] = value, _checksum(storage)

    def check(self, storages: list[UntypedStorage] | None = None) -> None:
        """Looks at the contents of some storages, or of all."""
        for storage, value in self.made.items():
            # torch fixes the size of whatever memory it shares with NumPy.
            value.movable &= storage.resizable()
        for storage in list(self.watched) if storages is None else storages:
            if storage in self.made or (storages is None and storage in self.watched):
                value, checksum = self.watched[storage]
                value.movable &= checksum == _checksum(storage)


def _checksum(storage: UntypedStorage) -> int:
    host = as_bytes(storage).cpu()
    return zlib.crc32(memory_of(host))
