"""One rank's DGC state. Tensors of one shape keep it in the rows of a table, to be updated together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from trainer.chain.distributed import dtensor

Memory = dict[str, Any]
"""The state of this rank's part of a tensor: flat ``residual``, and ``velocity`` or ``second_moment`` and
``step``."""

# An update makes temporary tensors of a table's size.
_MOST_VALUES = 1 << 25


@dataclass
class Batch:
    """Adjacent rows of a table that take the same update."""

    names: list[str]
    params: list[Tensor]
    """They may be DTensors. The state is that of this rank's shards."""
    memories: list[Memory]
    matrices: dict[str, Tensor]
    """For each kind of state, such as ``residual``, a matrix with one row for each parameter."""
    tensors: dict[str, Sequence[Tensor]]
    """The same rows, each in its parameter's shape."""


class Table:
    """The state of several parameters of one shape, with one row for each.

    Creating it copies the tensors in ``memories``, and replaces them there with views of its rows.
    """

    def __init__(self, params: Mapping[str, Tensor], memories: Mapping[str, Memory]) -> None:
        self.names = list(params)
        self.params = list(params.values())
        self.memories = [memories[name] for name in self.names]
        self.matrices: dict[str, Tensor] = {}
        self.tensors: dict[str, Sequence[Tensor]] = {}
        for kind in [kind for kind in self.memories[0] if kind != "step"]:
            matrix = self.matrices[kind] = torch.stack([memory[kind] for memory in self.memories])
            self.tensors[kind] = matrix.view(len(matrix), *dtensor.local(self.params[0]).shape).unbind()
            for memory, row in zip(self.memories, matrix.unbind(), strict=True):
                memory[kind] = row

    def batches(self, key: Callable[[str], Hashable | None]) -> Iterator[Batch]:
        """Yields each run of rows whose names have the same key. Rows whose key is None are left out."""
        for shared, run in groupby(range(len(self.names)), lambda row: key(self.names[row])):
            if shared is not None:
                numbers = list(run)
                rows = slice(numbers[0], numbers[-1] + 1)
                yield Batch(
                    self.names[rows],
                    self.params[rows],
                    self.memories[rows],
                    {kind: matrix[rows] for kind, matrix in self.matrices.items()},
                    {kind: tensors[rows] for kind, tensors in self.tensors.items()},
                )


def new_tables(params: Mapping[str, Tensor], memories: Mapping[str, Memory]) -> Iterator[Table]:
    """Yields tables for ``params``, which keep their order within each table."""
    alike: dict[Hashable, list[str]] = defaultdict(list)
    for name, param in params.items():
        memory = memories[name]
        # Ranks that share a weight must make the same tables, whatever the sizes of their shards.
        placements = getattr(param, "placements", None)
        alike[param.shape, placements, param.dtype, memory["residual"].dtype, frozenset(memory)].append(name)
    for names in alike.values():
        first = params[names[0]]
        rows = max(1, _MOST_VALUES // first.numel())
        for start in range(0, len(names), rows):
            yield Table({name: params[name] for name in names[start : start + rows]}, memories)


def for_saving(memory: Memory, param: Tensor) -> Memory:
    """Returns ``memory`` with each row in a storage of its own, without copying it.

    ``torch.save`` writes the entire storage of a view, which here would be the table. The state of a DTensor
    is returned as DTensors like it, so that a run with another layout can read its parts.
    """

    def saved(row: Tensor) -> Tensor:
        row = _in_own_storage(row)
        if dtensor.is_distributed(param):
            return dtensor.from_local(row.view(dtensor.local(param).shape), param)
        return row

    return {kind: saved(value) if kind != "step" else value for kind, value in memory.items()}


def _in_own_storage(row: Tensor) -> Tensor:
    storage, start = row.untyped_storage(), row.storage_offset() * row.element_size()
    if storage.nbytes() == row.nbytes or row.is_meta:
        return row
    return row.new_empty(0).set_(storage[start : start + row.nbytes])
