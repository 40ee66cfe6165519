"""Tensors that wait in a temporary file until they are written into a checkpoint.

The file is mapped into memory, so that ``torch.save`` takes them as ordinary tensors. A page of it counts as
this process's memory from the moment it is read, until ``release_pages`` frees it.
"""

import mmap
import weakref
from typing import IO

import torch
from torch import Tensor

# The addresses of each mapping. A mapping lasts as long as a tensor in it, and its file as long as that.
_MAPPINGS: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()


def map_file(file: IO[bytes]) -> mmap.mmap:
    """Maps ``file`` into memory, and counts the tensors that are made in it as spooled."""
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0)
    start = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
    _MAPPINGS[mapping] = range(start, start + len(mapping))
    return mapping


def is_spooled(tensor: Tensor) -> bool:
    """Whether ``tensor`` lies in a file that ``map_file`` has mapped."""
    if not _MAPPINGS:
        return False
    return tensor.is_cpu and any(tensor.data_ptr() in addresses for addresses in list(_MAPPINGS.values()))


def release_pages() -> None:
    """Frees the memory of all spooled tensors. Their values are read from the file again when needed."""
    # A list of references, because the thread that writes a checkpoint calls this too.
    for reference in _MAPPINGS.keyrefs():
        mapping = reference()
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)
