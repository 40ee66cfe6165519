"""The mean of the ranks' block states, with one rank's tensor in memory at a time.

Floating-point tensors that differ between ranks are averaged. Anything else is rank 0's.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.chain.distributed.group import Ranks
from trainer.engine.checkpoint import spool


def mean_of(values: Sequence[Any]) -> Any:
    """The mean of states that are all here, in memory or spooled."""
    first = values[0]
    if isinstance(first, dict):
        return {key: mean_of([value[key] for value in values if key in value]) for key in first}
    if not _has_mean(first):
        return copy.deepcopy(first)
    if any(value.shape != first.shape for value in values):
        return first.clone()
    return _mean(_releasing(values), len(values))


def mean_over_ranks(state: Any, ranks: Ranks) -> Any:
    """The mean of each rank's ``state``, whose tensors are on the CPU, on every rank."""
    if not ranks.needs_collective():
        return mean_of([state])
    return _exchange(state, dict(enumerate(ranks.all_gather_object(_outline(state, ranks.rank)))), ranks)


class _Described(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


def _has_mean(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _outline(value: Any, rank: int) -> Any:
    if isinstance(value, dict):
        return {key: _outline(item, rank) for key, item in value.items()}
    if _has_mean(value):
        return _Described(value.shape, value.dtype)
    return value if rank == 0 else None


def _exchange(own: Any, outlines: Mapping[int, Any], ranks: Ranks) -> Any:
    """``outlines`` holds the ranks that have this part of the state."""
    first = outlines[0]
    if isinstance(first, dict):
        return {
            key: _exchange(
                (own or {}).get(key), {r: parts[key] for r, parts in outlines.items() if key in parts}, ranks
            )
            for key in first
        }
    if not isinstance(first, _Described):
        return first
    sources = list(outlines) if all(outline == first for outline in outlines.values()) else [0]
    return _mean((_from_rank(source, own, first, ranks) for source in sources), len(sources))


def _from_rank(source: int, own: Any, described: _Described, ranks: Ranks) -> Tensor:
    tensor = torch.empty(described.shape, dtype=described.dtype, device="cpu")
    if ranks.rank == source:
        tensor.copy_(own)
    if tensor.numel():
        dist.broadcast(tensor.view(-1).view(torch.uint8), src=source, group=ranks.host_group)
    return tensor


def _releasing(values: Iterable[Tensor]) -> Iterator[Tensor]:
    for value in values:
        yield value
        spool.release_pages()


def _mean(values: Iterator[Tensor], count: int) -> Tensor:
    """Adds in rank order, so that the result is the same wherever it is computed. Equal values stay exact."""
    first = next(values)
    total, all_equal = torch.zeros_like(first).add_(first / count), True
    for value in values:
        total += value / count
        all_equal = all_equal and first.equal(value)
    return total.copy_(first) if all_equal else total
