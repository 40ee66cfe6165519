"""The mean of the ranks' block states, with one rank's tensor in memory at a time.

Floating-point tensors that differ between ranks are averaged. Anything else is rank 0's.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.chain.checksums import checksums
from trainer.chain.distributed.group import Ranks
from trainer.chain.trees import Keys, flatten, map_leaves
from trainer.engine.checkpoint.memory import spool


class _TensorSpec(NamedTuple):
    """What the other ranks need to know of a tensor to receive it."""

    shape: torch.Size
    dtype: torch.dtype
    checksum: int

    def is_like(self, other: Any) -> bool:
        return isinstance(other, _TensorSpec) and (other.shape, other.dtype) == (self.shape, self.dtype)


def mean_of(states: Sequence[Any]) -> Any:
    """Returns the mean of ``states``, which are all in this process, in memory or spooled."""
    leaves = [flatten(state, is_leaf=_is_leaf) for state in states]

    def mean(keys: Keys, first: Any) -> Any:
        if not _has_mean(first):
            return copy.deepcopy(first)
        values = [found[keys] for found in leaves if keys in found]
        if any(value.shape != first.shape for value in values):
            return first.clone()
        return _mean(_releasing_pages(values), len(values))

    return map_leaves(states[0], mean, is_leaf=_is_leaf)


def mean_over_ranks(state: Any, ranks: Ranks) -> Any:
    """Returns the mean of each rank's ``state``, whose tensors are on the CPU. All ranks call this."""
    if not ranks.needs_collective():
        return mean_of([state])

    def describe(_: Keys, value: Any) -> Any:
        if _has_mean(value):
            return _TensorSpec(value.shape, value.dtype, int(checksums([value])))
        return value if ranks.rank == 0 else None

    outlines = ranks.all_gather_object(map_leaves(state, describe, is_leaf=_is_leaf))
    specs = [flatten(outline, is_leaf=_is_leaf) for outline in outlines]
    own = flatten(state, is_leaf=_is_leaf)

    def mean(keys: Keys, first: Any) -> Any:
        if not isinstance(first, _TensorSpec):
            return first
        sources = [rank for rank in range(ranks.size) if keys in specs[rank]]
        if all(spec.get(keys) == first for spec in specs):
            # Such as DiLoCo's shared weights, which would cost a slow link many outer steps' traffic.
            return own[keys].clone()
        if not all(first.is_like(specs[rank][keys]) for rank in sources):
            sources = [0]
        return _mean((_broadcast(source, own.get(keys), first, ranks) for source in sources), len(sources))

    return map_leaves(outlines[0], mean, is_leaf=_is_leaf)


def _is_leaf(value: Any) -> bool:
    return not isinstance(value, dict)


def _has_mean(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _broadcast(source: int, own: Any, spec: _TensorSpec, ranks: Ranks) -> Tensor:
    tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
    if ranks.rank == source:
        tensor.copy_(own)
    if tensor.numel():
        dist.broadcast(tensor.view(-1).view(torch.uint8), src=ranks.members[source], group=ranks.host_group)
    return tensor


def _releasing_pages(values: Iterable[Tensor]) -> Iterator[Tensor]:
    for value in values:
        yield value
        spool.release_pages()


def _mean(values: Iterator[Tensor], count: int) -> Tensor:
    """Adds in rank order, so that the result is the same wherever it is computed. Equal values stay exact."""
    first = next(values)
    total = torch.zeros_like(first).add_(first / count)
    all_equal = True
    for value in values:
        total += value / count
        all_equal = all_equal and first.equal(value)
    return total.copy_(first) if all_equal else total
