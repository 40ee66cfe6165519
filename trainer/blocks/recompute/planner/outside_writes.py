"""Detects writes that bypass torch's dispatcher, as those of NumPy and of custom kernels do.

A value that was written in this way cannot be recomputed, and neither can an operation that reads it.
"""

import weakref
import zlib

from torch import Tensor, UntypedStorage

from trainer.blocks.recompute.planner import torch_internals
from trainer.blocks.recompute.planner.operations import as_bytes
from trainer.blocks.recompute.planner.stores import memory_of
from trainer.blocks.recompute.planner.trace import Value

# Larger storages that torch does not own are not watched: they are mapped weights, or batches from workers.
_MAX_FOREIGN_BYTES = 1 << 24


class OutsideWrites:
    """Compares checksums of real storages during a trace, and clears ``Value.movable`` where they change."""

    def __init__(self) -> None:
        self.watched: weakref.WeakKeyDictionary[UntypedStorage, tuple[Value, int]] = (
            weakref.WeakKeyDictionary()
        )
        self.made: weakref.WeakKeyDictionary[UntypedStorage, Value] = weakref.WeakKeyDictionary()

    def record(self, tensor: Tensor, value: Value, made: bool) -> None:
        """Starts watching ``tensor``. ``made`` says whether the pass created it, or it existed before."""
        if isinstance(tensor, torch_internals.FakeTensor):
            return
        storage = tensor.untyped_storage()
        if made:
            self.made[storage] = value
        if made or (not storage.resizable() and storage.nbytes() <= _MAX_FOREIGN_BYTES):
            self.watched[storage] = value, _checksum(storage)

    def check(self, storages: list[UntypedStorage] | None = None) -> None:
        """Checks those of ``storages`` that the pass created, or by default all watched storages."""
        for storage, value in self.made.items():
            # torch fixes the size of whatever memory it shares with NumPy.
            if not storage.resizable():
                value.movable = False
        to_check = list(self.watched) if storages is None else [s for s in storages if s in self.made]
        for storage in to_check:
            value, checksum = self.watched[storage]
            if checksum != _checksum(storage):
                value.movable = False


def _checksum(storage: UntypedStorage) -> int:
    host = as_bytes(storage).cpu()
    return zlib.crc32(memory_of(host))
