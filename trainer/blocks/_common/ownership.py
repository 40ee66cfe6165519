"""Dividing a model's tensors among ranks, without splitting any tensor."""

from collections.abc import Mapping

from torch import Tensor


def assign_owners(weights: Mapping[str, Tensor], size: int) -> dict[str, int]:
    """Returns a rank below ``size`` for each weight, so that the ranks get about the same bytes.

    The largest weight goes first, to the rank that has least. Frozen weights are assigned too, because they
    may be unfrozen later, but after the trainable ones.
    """
    loads = [0] * size
    owners = {}
    for name in sorted(weights, key=lambda name: (not weights[name].requires_grad, -weights[name].nbytes)):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += weights[name].nbytes
    return owners
