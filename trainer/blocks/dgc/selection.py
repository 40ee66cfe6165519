"""The exact top k by magnitude, without sorting the whole tensor or reading anything back to the host."""

import math

import torch
from torch import Tensor

_LONGEST_RUN = 128
_SHORTEST_RUN = 8
# Below this many candidates, narrowing them further costs more calls than it saves sorting.
_FEWEST_NARROWED = 1 << 15
_CACHED_VALUES = 1 << 18


def top_k_indices(values: Tensor, k: int) -> Tensor:
    """Positions of the k largest magnitudes in a flat tensor, in no particular order.

    Cut into equal runs, the k runs with the largest maxima must hold all of the top k, so only they
    are searched. Runs of about √(n/k) values balance the two searches.
    """
    size = values.numel()
    run = min(_LONGEST_RUN, 4 << int(math.log2(size / k) / 2))
    runs = size // run
    if run < _SHORTEST_RUN or runs < 2 * k:
        return values.abs().topk(k, sorted=False).indices
    table = values[: runs * run].view(runs, run)
    best = _largest_magnitudes(table).topk(k, sorted=False).indices
    if k * run >= _FEWEST_NARROWED and run > 2 * _SHORTEST_RUN:
        inside = _narrowed(table, best)
    else:
        inside = (best[:, None] * run + torch.arange(run, device=values.device)).view(-1)
    candidates = torch.cat([inside, torch.arange(runs * run, size, device=values.device)])
    # index_select is several times as fast as indexing.
    top = values.index_select(0, candidates).abs_().topk(k, sorted=False).indices
    return candidates.index_select(0, top)


def _largest_magnitudes(table: Tensor) -> Tensor:
    """Of each row, in one pass over memory."""
    if not table.is_cpu:
        return torch.linalg.vector_norm(table, math.inf, dim=1)
    # That kernel is not vectorized on a CPU.
    pieces = table.split(_CACHED_VALUES // table.shape[1])
    scratch = torch.empty_like(pieces[0])
    maxima = [torch.abs(piece, out=scratch[: len(piece)]).amax(dim=1) for piece in pieces]
    return torch.cat(maxima)


def _narrowed(table: Tensor, best: Tensor) -> Tensor:
    """The same argument over the chosen runs, with columns as runs: short rows are slow to reduce."""
    run = table.shape[1]
    bands = table.view(-1, _SHORTEST_RUN, run // _SHORTEST_RUN)
    width = bands.shape[2]
    pieces = best.split(_CACHED_VALUES // run) if table.is_cpu else [best]
    maxima = torch.cat([bands.index_select(0, piece).abs_().amax(dim=1) for piece in pieces])
    chosen = maxima.view(-1).topk(len(best), sorted=False).indices
    starts = best[chosen >> (width.bit_length() - 1)] * run + (chosen & (width - 1))
    return (starts[:, None] + torch.arange(0, run, width, device=table.device)).view(-1)
