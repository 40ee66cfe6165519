"""A copy of a checkpoint in host memory, which training cannot change while it is written."""

import copy
import mmap
import weakref
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.chain.distributed import dtensor
from trainer.chain.trees import flatten
from trainer.engine.checkpoint.memory.spool import is_spooled
from trainer.engine.checkpoint.memory.storages import Packing, Unpacking, is_plain

T = TypeVar("T")


class PinnedBuffer:
    """One block of page-locked memory that each copy from a GPU uses in turn.

    torch's allocator for pinned memory would round every tensor up to a power of two, and keep them all.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self._memory: mmap.mmap | None = None
        self._unpin: weakref.finalize | None = None

    def take(self, nbytes: int) -> mmap.mmap:
        """Returns at least ``nbytes`` of pinned memory. The previous copy in it must no longer be in use."""
        if self._memory is not None and nbytes <= self.nbytes:
            return self._memory
        if self._unpin is not None:
            self._unpin()
        self._memory = None
        self.nbytes = 0
        # A shared mapping, because forking a loader's workers would make a private one's pages move.
        memory = mmap.mmap(-1, nbytes, mmap.MAP_SHARED)
        buffer = torch.frombuffer(memory, dtype=torch.uint8)
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), nbytes, 0))
        self._unpin = weakref.finalize(self, _unpin, buffer)
        self._unpin.atexit = False
        self._memory = memory
        self.nbytes = nbytes
        return memory


def _unpin(buffer: Tensor) -> None:
    torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def _tensors(state: Any) -> list[Tensor]:
    """The distinct tensors in ``state``."""
    return list({id(value): value for value in flatten(state).values() if isinstance(value, Tensor)}.values())


def _is_packed(tensor: Tensor) -> bool:
    """Whether its copy goes into the one block of memory that most tensors share."""
    return is_plain(tensor) and tensor.numel() > 0 and not is_spooled(tensor)


def _gpus(tensors: list[Tensor]) -> set[torch.device]:
    return {tensor.device for tensor in tensors if tensor.is_cuda}


def size_of(state: Any) -> int:
    """Returns the bytes of host memory that a ``snapshot`` of ``state`` takes."""
    parts = [dtensor.local(tensor) for tensor in _tensors(state)]
    others = (part.numel() * part.element_size() for part in parts if not is_plain(part))
    return Packing(filter(_is_packed, parts)).nbytes + sum(others)


def snapshot(state: T, pinned: PinnedBuffer | None = None) -> T:
    """Returns a deep copy of ``state`` on the host. Tensors that share memory, as tied weights do, still do.

    Copies from a GPU go into ``pinned``, if it is given, which is faster.
    """
    tensors = _tensors(state)
    copies: dict[int, Any] = {}
    for tensor in tensors:
        if dtensor.is_distributed(tensor):
            copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
        elif is_plain(tensor) and is_spooled(tensor):
            # Nothing writes to a spooled tensor, so it needs no copy.
            copies[id(tensor)] = tensor
    if packable := list(filter(_is_packed, tensors)):
        copies |= _packed_copies(packable, pinned)
    return copy.deepcopy(state, copies)


def _packed_copies(tensors: list[Tensor], pinned: PinnedBuffer | None) -> dict[int, Tensor]:
    packing, gpus = Packing(tensors), _gpus(tensors)
    if pinned is not None and gpus:
        block = Unpacking(pinned.take(packing.nbytes))
    else:
        # NumPy asks for huge pages. Faulting in small ones takes longer than the copy.
        block = Unpacking(np.empty(packing.nbytes, np.uint8))
    for start, source in packing.storages.items():
        block.storage(start, source.nbytes()).copy_(source, non_blocking=source.is_cuda)
    for gpu in gpus:
        torch.cuda.synchronize(gpu)
    return {id(tensor): block.tensor(packing.add(tensor)) for tensor in tensors}
