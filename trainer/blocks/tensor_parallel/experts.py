"""Runs transformers' stacked experts with each rank computing those that it holds."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.tensor_parallel.state import PassState, changed, slots_of


def has_stacked_experts(module: nn.Module) -> bool:
    """Whether ``module`` keeps the matrices of all its experts in tensors of three dimensions."""
    return type(module).__name__.endswith("Experts") and bool(module._parameters)


def takes_routing(module: nn.Module, args: Sequence[Any]) -> bool:
    """Whether ``module`` has stacked experts, and is called as ``run_own_experts`` assumes."""
    return has_stacked_experts(module) and hasattr(module, "num_experts") and len(args) == 3


def run_own_experts(
    module: Any, forward: Callable[..., Tensor], state: PassState, x: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    """Sends each token through those of its experts that this rank holds, and sums over the ranks.

    Args:
        module: Holds the experts, split along their first dimension.
        forward: Its own forward.
        state: That of the pass.
        x: The hidden states, of shape (tokens, width).
        chosen: Each token's experts, of shape (tokens, k).
        shares: The router's weight for each of those.
    """
    group, k = state.group, chosen.size(1)
    own = group.shards(module.num_experts)[group.rank]
    chosen = chosen.flatten() - own.start
    is_own = (chosen >= 0) & (chosen < len(own))
    # A rank whose experts got no token takes one with a weight of 0, to join the collectives in backward.
    rows = (~is_own).to(torch.uint8).argsort(stable=True)[: max(1, group.count_own(is_own))]
    x = group.sum_gradient(x).repeat_interleave(k, 0).index_select(0, rows)
    shares = (group.sum_gradient(shares).flatten() * is_own).index_select(0, rows)

    def local() -> Iterator[tuple[Any, str, Any]]:
        yield module, "num_experts", len(own)
        yield from ((*slot, state.local(slot)) for slot in slots_of(module) if slot in state.splits)

    with state.keeping_random_mode(), changed(local()):
        state.draw_own_random_numbers(True)
        part = forward(x, chosen[rows, None].clamp(0, len(own) - 1), shares[:, None])
    by_choice = part.new_zeros(len(chosen), part.size(1)).index_copy(0, rows, part)
    return group.all_reduce(by_choice.unflatten(0, (-1, k)).sum(1, dtype=part.dtype))
