"""Tensors that wait in a temporary file until they are written into a checkpoint.

The file is mapped into memory, so that ``torch.save`` takes them as ordinary tensors. A page of it counts as
this process's memory from the moment it is read, until ``release_pages`` hands it back.
"""

import mmap
import weakref
from typing import IO

import torch
from torch import Tensor

# The addresses of each mapping. A mapping lasts as long as a tensor in it, and its file as long as that.
_MAPPINGS: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()


def map_file(file: IO[bytes]) -> mmap.mmap:
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0)
    start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
    _MAPPINGS[mapping] = range(start, start + len(mapping))
    return mapping


def is_spooled(tensor: Tensor) -> bool:
    return tensor.is_cpu and any(tensor.data_ptr() in addresses for addresses in list(_MAPPINGS.values()))


def release_pages() -> None:
    """The tensors keep their values, which are read from the file again if they are needed."""
    # A list of references, because the thread that writes a checkpoint calls this too.
    for reference in _MAPPINGS.keyrefs():
        if (mapping := reference()) is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
