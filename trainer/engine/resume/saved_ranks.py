"""Decides which saved rank's state each rank resumes from, also if the mesh has changed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.chain.distributed.mesh import DATA_AXES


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
    saved_replicas, saved_model_axes = _split_axes(saved_shape)
    replicas, model_axes = _split_axes(shape)
    same_split = saved_model_axes == model_axes
    replica, part = divmod(rank, math.prod(size for _, size in model_axes))
    first_rank = (replica % saved_replicas) * math.prod(size for _, size in saved_model_axes)
    return SavedRank(
        rank=first_rank + part if same_split else first_rank,
        same_replicas=replicas == saved_replicas,
        same_mesh=replicas == saved_replicas and same_split,
    )


def _split_axes(shape: Mapping[str, int]) -> tuple[int, list[tuple[str, int]]]:
    """Returns the number of data-parallel replicas, and the axes that split the model, in order."""
    replicas = math.prod(shape.get(axis, 1) for axis in DATA_AXES)
    return replicas, [(axis, size) for axis, size in shape.items() if axis not in DATA_AXES and size > 1]
