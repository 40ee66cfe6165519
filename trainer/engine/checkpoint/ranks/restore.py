"""Gives each rank's blocks the state that was saved for each rank, also on another layout."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.chain import Refused, Site
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.mesh import model_axes
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, flatten, map_leaves
from trainer.engine.checkpoint.files.torch_file import copy_to_memory
from trainer.engine.checkpoint.sharded.lazy_tensor import LazyTensor, read_like
from trainer.engine.checkpoint.sharded.load import held_part, weight_name


def same_replica_layout(first: Mapping[str, int], second: Mapping[str, int]) -> bool:
    """Whether two meshes divide one replica among its ranks in the same way."""
    return model_axes(first) == model_axes(second) and first.get("dp_shard", 1) == second.get("dp_shard", 1)


def load_rank_state(chain: Chain, states: Sequence[State], saved_mesh: Mapping[str, int]) -> None:
    """Gives each block this rank's saved state.

    If the data-parallel size has changed, that is the mean over the old ranks that held this rank's part of
    the model. If the model is divided in another way, it is this rank's part of the old replicas' mean.

    Args:
        chain: The started chain.
        states: What ``rank_state`` returned, by global rank.
        saved_mesh: The size of each mesh axis when they were saved.

    Raises:
        Refused: If the model is split in another way, and a block's state does not follow the weights.
    """
    site, world = chain.site, chain.site.world
    before, now = model_axes(saved_mesh), model_axes(site.mesh.shape)
    # The model's axes are the innermost, so ranks that hold the same part of it lie this far apart.
    stride = math.prod(size for _, size in now)
    for name, runtime in chain.runtimes.items():
        if name not in states[0]:
            continue
        saved = [state[name] for state in states]
        if not same_replica_layout(saved_mesh, site.mesh.shape) and _follows_weights(saved, site):
            own = _mean(_resharded(state, site) for state in saved)
        elif before != now:
            if not flatten(saved):
                continue
            raise Refused(
                f"The model's split cannot change on resume, from {_describe(before)} to "
                f"{_describe(now)}: strategy.{name} saved state for each rank, which belongs to that "
                f"rank's part of the model. Keep the split, or resume without {name} to drop that state."
            )
        elif len(saved) == world.size:
            own = copy_to_memory(_read(saved[world.rank], site))
        else:
            own = _mean(_read(state, site) for state in saved[world.rank % stride :: stride])
        runtime.load_rank_state_dict(own)


def _describe(axes: list[tuple[str, int]]) -> str:
    return " and ".join(f"{axis}={size}" for axis, size in axes) or "no model axis"


def _follows_weights(states: Sequence[State], site: Site) -> bool:
    """Whether there is state, all under weights' names, and each tensor has its whole weight's size."""
    leaves = flatten(states)
    for keys, value in leaves.items():
        name = weight_name(site, keys)
        if name is None:
            return False
        if isinstance(value, Tensor | LazyTensor) and math.prod(value.shape) != site.weights[name].numel():
            return False
    return bool(leaves)


def _read(state: State, site: Site) -> State:
    """Returns ``state`` with its stored tensors read. Of one that was a DTensor, this rank gets its shard."""
    leaves = flatten(state)

    def name_of(keys: Keys) -> str | None:
        was_distributed = isinstance(leaves[keys], LazyTensor) and leaves[keys].placements
        return weight_name(site, keys) if was_distributed else None

    read = read_like(state, site.weights, name_of, on_host=True)
    return map_leaves(read, lambda _, value: dtensor.local(value))


def _resharded(state: State, site: Site) -> State:
    """Returns this rank's part of a ``state`` that follows the weights. Flat tensors may come back shaped."""

    def own_part(keys: Keys, value: Any) -> Any:
        weight = site.weights[str(weight_name(site, keys))]
        if isinstance(value, Tensor) and value.numel() == weight.numel():
            return (
                dtensor.own_shard(value.reshape(weight.shape), weight) if dtensor.is_split(weight) else value
            )
        return value

    return map_leaves(_read(held_part(state, site), site), own_part)


@dataclass
class _Sum:
    total: Tensor
    count: int = 0


def _mean(states: Iterable[State]) -> State:
    """Averages floating-point tensors over the ranks that have them. Other values are the lowest rank's."""
    sums: State = {}
    for state in states:
        _add(sums, state)
    return map_leaves(sums, lambda _, each: each.total.div_(each.count) if isinstance(each, _Sum) else each)


def _add(sums: State, state: State) -> None:
    for key, value in state.items():
        if isinstance(value, dict):
            _add(sums.setdefault(key, {}), value)
        elif isinstance(value, Tensor) and value.is_floating_point():
            if key not in sums:
                sums[key] = _Sum(torch.zeros_like(value))
            sums[key].total += copy_to_memory(value)
            sums[key].count += 1
        elif key not in sums:
            sums[key] = copy_to_memory(value)
