"""Decides which saved rank's state each rank resumes from, also if the mesh has changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.chain.distributed.mesh import DATA_AXES, model_axes


@dataclass(frozen=True)
class SavedRank:
    """The rank of the saved run that one rank of this run continues."""

    rank: int
    """Its global rank."""
    same_replicas: bool
    """Whether both runs have the same number of data-parallel replicas."""
    same_mesh: bool
    """Whether they also split the model alike, so that every rank continues its own state."""


def find_saved_rank(saved_shape: Mapping[str, int], shape: Mapping[str, int], rank: int) -> SavedRank:
    """Matches a rank with one of the same data-parallel replica in the saved run.

    The ranks of one replica are neighbours, and must get the same position in the data. Replicas that the
    saved run lacked repeat its replicas in order. If the model is split in another way, all ranks of a
    replica take the state of that replica's first rank.

    Args:
        saved_shape: The size of each mesh axis in the saved run.
        shape: The same in this run.
        rank: A global rank of this run.
    """
    saved_replicas, replicas = _replicas(saved_shape), _replicas(shape)
    saved_axes, axes = model_axes(saved_shape), model_axes(shape)
    same_split = saved_axes == axes
    replica, part = divmod(rank, math.prod(size for _, size in axes))
    first_rank = (replica % saved_replicas) * math.prod(size for _, size in saved_axes)
    return SavedRank(
        rank=first_rank + part if same_split else first_rank,
        same_replicas=replicas == saved_replicas,
        same_mesh=replicas == saved_replicas and same_split,
    )


def _replicas(shape: Mapping[str, int]) -> int:
    return math.prod(shape.get(axis, 1) for axis in DATA_AXES)
