"""Cutting a batch into micro-batches along its first dimension."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from trainer.blocks.pipeline.values import tensors_in
from trainer.chain import Refused


def count_rows(batch: Any, key: str) -> int:
    """Returns the length that the batch's tensors have in common.

    Raises:
        Refused: If they have none. The message names the setting ``key``.
    """
    lengths = {path: len(tensor) for path, tensor in tensors_in(batch).items() if tensor.dim()}
    if not lengths:
        raise Refused(
            f"pipeline cuts a batch by rows, but found no tensor with rows in this {type(batch).__name__}. "
            f"Give the batch as tensors in a tuple, list, mapping or dataclass, or set {key}=1."
        )
    longest = max(lengths, key=lengths.__getitem__)
    for path, length in lengths.items():
        # A tensor with one row is broadcast, and so belongs to every micro-batch.
        if length not in (1, lengths[longest]):
            raise Refused(
                f"pipeline cuts a batch along its first dimension, but {_spelled(longest)} has "
                f"{lengths[longest]} rows and {_spelled(path)} has {length}. Give every tensor one row for "
                f"each sample, or set {key}=1."
            )
    return lengths[longest]


def _spelled(path: tuple[Any, ...]) -> str:
    return "batch" + "".join(f"[{key!r}]" for key in path)


def row_ranges(rows: int, count: int) -> list[range]:
    """Divides ``rows`` into ``count`` ranges whose lengths differ by at most one."""
    sizes = [rows // count + (number < rows % count) for number in range(count)]
    return [range(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]


def take(batch: Any, part: range, rows: int) -> Any:
    """Returns a copy of the rows ``part`` of a batch of ``rows``.

    A step may change its batch in place, and a rank may run a micro-batch more than once.
    """
    if isinstance(batch, Tensor):
        return (batch[part.start : part.stop] if batch.dim() and len(batch) == rows else batch).clone()
    if isinstance(batch, Mapping):
        result = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, value in batch.items():
            result[key] = take(value, part, rows)
        return result
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: take(getattr(batch, name), part, rows) for name in fields})
    if not isinstance(batch, list | tuple):
        # A NumPy array, for example.
        has_rows = tuple(getattr(batch, "shape", ()))[:1] == (rows,)
        return batch[part.start : part.stop] if has_rows else batch
    if not tensors_in(batch):
        # One text or file name for each row.
        return batch[part.start : part.stop] if len(batch) == rows else batch
    return getattr(batch, "_make", type(batch))(take(value, part, rows) for value in batch)
