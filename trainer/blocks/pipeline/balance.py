"""Chooses the cuts that make the slowest stage as fast as possible."""

import math
from collections.abc import Collection, Sequence
from itertools import accumulate, pairwise

# How far the weights of a run of layers may exceed an even share, to make up for the embedding and the head.
_WEIGHT_SLACK = 1.2


def balance(
    costs: Sequence[float], sizes: Sequence[int], parts: int, blocked: Collection[int] = ()
) -> list[int] | None:
    """Divides the layers into ``parts`` runs of consecutive layers.

    Args:
        costs: That of what comes before the layers, of each layer, and of what comes after them.
        sizes: The bytes of each layer's weights.
        parts: The number of runs, which is at most that of the layers.
        blocked: The layers that cannot begin a run.

    Returns:
        The first layer of each run and then the number of layers, or None if too many cuts are blocked.
    """
    layers_alone = _partition([0.0, *costs[1:-1], 0.0], sizes, parts, blocked, math.inf)
    if layers_alone is None:
        return None
    # A costly head must not push so many layers onto the other stages that those run out of memory.
    limit = max(_WEIGHT_SLACK * sum(sizes) / parts, *(sum(sizes[a:b]) for a, b in pairwise(layers_alone)))
    return _partition(costs, sizes, parts, blocked, limit)


def run_costs(costs: Sequence[float], bounds: Sequence[int]) -> list[float]:
    """Returns the cost of each run of layers. Every run repeats what comes before the layers."""
    runs = [costs[0] + sum(costs[1 + start : 1 + stop]) for start, stop in pairwise(bounds)]
    runs[-1] += costs[-1]
    return runs


def _partition(
    costs: Sequence[float], sizes: Sequence[int], parts: int, blocked: Collection[int], limit: float
) -> list[int] | None:
    count = len(sizes)
    cost_until, size_until = [0.0, *accumulate(costs[1:-1])], [0, *accumulate(sizes)]
    cost_until[-1] += costs[-1]
    # For each number of layers placed so far: the costliest run, the sum of squares for ties, and the bounds.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [0])}
    for _ in range(parts):
        extended: dict[int, tuple[float, float, list[int]]] = {}
        for start, (worst, squares, bounds) in best.items():
            for stop in range(start + 1, count + 1):
                if stop not in blocked and size_until[stop] - size_until[start] <= limit:
                    cost = cost_until[stop] - cost_until[start]
                    option = max(worst, cost), squares + cost**2, [*bounds, stop]
                    extended[stop] = min(extended.get(stop, option), option)
        best = extended
    return best[count][2] if count in best else None
