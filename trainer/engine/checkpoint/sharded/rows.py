"""Reads a range of rows of one tensor in a checkpoint folder, however that tensor was sharded."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, DefaultLoadPlanner, LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from trainer.engine.checkpoint.sharded.folder_format import Reader
from trainer.engine.checkpoint.sharded.lazy_tensor import LazyTensor


class RowReader:
    """Serves many small reads from one folder, whose index it reads only once."""

    def __init__(self, folder: Any) -> None:
        self.reader = Reader(folder)
        self.index = self.reader.read_metadata()
        self.reader.set_up_storage_reader(self.index, True)

    def read_range(self, source: LazyTensor, start: int, stop: int) -> Tensor:
        """Returns the elements from ``start`` to ``stop`` of the flattened tensor."""
        if start == stop:
            return torch.zeros(0, dtype=source.dtype)
        row = source.shape[1:].numel()
        first, last = start // row, -(-stop // row)
        offsets, sizes = [0] * len(source.shape), list(source.shape)
        if sizes:
            offsets[0], sizes[0] = first, last - first
        rows = torch.zeros(sizes, dtype=source.dtype)
        wanted = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        items = create_read_items_for_chunk_list(
            source.key, self.index.state_dict_metadata[source.key], [wanted]
        )
        self.reader.read_data(LoadPlan(items), _OneTensorPlanner(rows)).wait()
        values = rows.view(-1)
        return (
            values
            if len(values) == stop - start
            else values[start - first * row : stop - first * row].clone()
        )


class _OneTensorPlanner(DefaultLoadPlanner):
    """Directs every read to one tensor."""

    def __init__(self, target: Tensor) -> None:
        super().__init__()
        self.target = target

    def lookup_tensor(self, index: Any) -> Tensor:
        return self.target
