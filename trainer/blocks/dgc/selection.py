"""The exact top k by magnitude, without sorting the whole tensor or reading anything back to the host."""

import math

import torch
from torch import Tensor

_LONGEST_RUN = 128
_SHORTEST_RUN = 8
# Below this many candidates, refining them costs more calls than it saves sorting.
_MIN_CANDIDATES_TO_REFINE = 1 << 15


def top_k_indices(values: Tensor, k: int) -> Tensor:
    """Returns the unordered indices of the k largest magnitudes in a flat tensor, or in each row of a matrix.

    The values are divided into runs of equal length. The k runs with the largest maxima must hold all of the
    top k, so only they are searched. Runs of about √(n/k) values balance the two searches. A row's result,
    ties included, does not depend on the other rows.
    """
    if values.ndim == 1:
        return top_k_indices(values[None], k)[0]
    rows, size = values.shape
    run = min(_LONGEST_RUN, 4 << int(math.log2(size / k) / 2))
    count = size // run
    if run < _SHORTEST_RUN or count < 2 * k:
        return values.abs().topk(k, sorted=False).indices
    runs = values[:, : count * run].view(rows, count, run)
    best = _largest_magnitudes(runs).topk(k, sorted=False).indices
    if k * run >= _MIN_CANDIDATES_TO_REFINE and run > 2 * _SHORTEST_RUN:
        candidates = _refined_candidates(runs, best)
    else:
        candidates = torch.arange(run, device=values.device).add(best[..., None], alpha=run).view(rows, -1)
    if count * run < size:
        rest = torch.arange(count * run, size, device=values.device)
        candidates = torch.cat([candidates, rest.expand(rows, -1)], dim=1)
    top = values.gather(1, candidates).abs_().topk(k, sorted=False).indices
    return candidates.gather(1, top)


def _largest_magnitudes(runs: Tensor) -> Tensor:
    """Returns the largest magnitude in each run, without a temporary copy of the values."""
    if runs.is_cpu:
        # The norm's kernel is not vectorized there.
        return torch.maximum(runs.amax(dim=2), runs.amin(dim=2).neg_())
    return torch.linalg.vector_norm(runs, math.inf, dim=2)


def _refined_candidates(runs: Tensor, best: Tensor) -> Tensor:
    """Repeats the search inside the ``best`` runs, by columns, because short rows are slow to reduce."""
    rows, _, run = runs.shape
    width = run // _SHORTEST_RUN
    chosen_runs = runs.gather(1, best[..., None].expand(-1, -1, run))
    maxima = chosen_runs.abs_().view(rows, -1, _SHORTEST_RUN, width).amax(dim=2)
    chosen = maxima.view(rows, -1).topk(best.shape[1], sorted=False).indices
    starts = (chosen & (width - 1)).add_(best.gather(1, chosen >> (width.bit_length() - 1)), alpha=run)
    return (starts[..., None] + torch.arange(0, run, width, device=runs.device)).view(rows, -1)
