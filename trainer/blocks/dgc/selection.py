"""The exact top k by magnitude, without sorting the whole tensor or reading anything back to the host."""

import math

import torch
from torch import Tensor

_LONGEST_RUN = 128
_SHORTEST_RUN = 8
# Below this many candidates, narrowing them further costs more calls than it saves sorting.
_FEWEST_NARROWED = 1 << 15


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
    maxima = torch.maximum(table.amax(dim=1), table.amin(dim=1).neg_())
    best = maxima.topk(k, sorted=False).indices
    if k * run >= _FEWEST_NARROWED and run > 2 * _SHORTEST_RUN:
        inside = _narrowed(table, best)
    else:
        inside = (best[:, None] * run + torch.arange(run, device=values.device)).view(-1)
    candidates = torch.cat([inside, torch.arange(runs * run, size, device=values.device)])
    return candidates[values[candidates].abs_().topk(k, sorted=False).indices]


def _narrowed(table: Tensor, best: Tensor) -> Tensor:
    """The same argument over the chosen runs, with columns as runs: short rows are slow to reduce."""
    columns = table.index_select(0, best).abs_().view(_SHORTEST_RUN, -1)
    chosen = columns.amax(dim=0).topk(len(best), sorted=False).indices
    places = (chosen + torch.arange(0, columns.numel(), columns.shape[1], device=table.device)[:, None]).view(
        -1
    )
    run = table.shape[1]
    return best[places >> (run.bit_length() - 1)] * run + (places & (run - 1))
