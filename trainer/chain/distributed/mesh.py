"""The device mesh: the run's ranks, arranged along named axes. Importing this does not import torch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from trainer.chain.distributed.group import Ranks

DATA_AXES = ("dp_replicate", "dp_shard")
"""Ranks along these axes see different batches. Along any other they split the model, and see the same."""
DATA_PARALLEL = "dp"
"""Stands for both data axes together."""
TENSOR_PARALLEL = "tp"
"""The axis with the most traffic, which is therefore always the innermost."""


def named_axes(*names: str) -> tuple[str, ...]:
    """``names``, with ``dp`` written out."""
    return tuple(axis for name in names for axis in (DATA_AXES if name == DATA_PARALLEL else (name,)))


def mesh_shape(world_size: int, axes: Mapping[str, int]) -> dict[str, int]:
    """Returns the size of every axis, outermost first, given those that blocks have declared."""
    sizes = {"dp_shard": 1, **axes}
    declared = {axis: sizes[axis] for axis in sorted(sizes, key=lambda axis: axis == TENSOR_PARALLEL)}
    return {"dp_replicate": world_size // math.prod(declared.values()), **declared}


def model_axes(shape: Mapping[str, int]) -> list[tuple[str, int]]:
    """Returns the axes along which a mesh splits the model, with their sizes, outermost first."""
    return [(axis, size) for axis, size in shape.items() if axis not in DATA_AXES and size > 1]


class Mesh:
    """Arranges the ranks as a grid. All ranks must create it, and first ask for a group, at the same point.

    The axes are ``dp_replicate``, ``dp_shard`` and then the model's. Ranks along the last one are
    neighbours, and so share a node if they can.

    Args:
        world: Every rank of the run.
        axes: The sizes that blocks have declared. ``dp_replicate`` takes the ranks that are left.
    """

    def __init__(self, world: Ranks, axes: Mapping[str, int] | None = None) -> None:
        self.world = world
        self.shape = mesh_shape(world.size, axes or {})
        """The size of each axis, outermost first."""
        self._groups: dict[tuple[str, ...], Ranks] = {}
        self._device_meshes: dict[tuple[str, ...], DeviceMesh] = {}
        # Making a group is a collective, so the usual ones are made now, when all ranks are here.
        for name in (DATA_PARALLEL, *self.shape):
            self[name]

    @property
    def splits_model(self) -> bool:
        return self[DATA_PARALLEL].size < self.world.size

    def __getitem__(self, names: str | tuple[str, ...]) -> Ranks:
        """The ranks that differ from this one only along the named axis or axes, such as ``mesh["tp"]``."""
        wanted = named_axes(names) if isinstance(names, str) else named_axes(*names)
        if unknown := set(wanted) - self.shape.keys():
            raise KeyError(f"The mesh has no axis {min(unknown)}. Declare it in the block's mesh_axes().")
        axes = tuple(axis for axis, size in self.shape.items() if axis in wanted and size > 1)
        if axes not in self._groups:
            ranks = self._groups[axes] = self.world.split(self._members(axes))
            # The ranks of a replica hold different tensors beside those that they share, and their copies of
            # the shared ones must keep the same bits. Two numbers have the same sum in either order.
            if ranks.size > 2 and set(axes) <= set(DATA_AXES):
                replicas = math.prod(self.shape[axis] for axis in DATA_AXES)
                ranks.averages_in_rank_order = replicas < self.world.size
        return self._groups[axes]

    def _members(self, axes: tuple[str, ...]) -> list[list[int]]:
        """The global ranks of every group along ``axes``."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for rank, position in enumerate(itertools.product(*map(range, self.shape.values()))):
            others = tuple(
                index for axis, index in zip(self.shape, position, strict=True) if axis not in axes
            )
            groups.setdefault(others, []).append(rank)
        return list(groups.values())

    def device_mesh(self, device_type: str, *names: str) -> DeviceMesh:
        """Returns torch's ``DeviceMesh`` over the named axes, for DTensors.

        Its process groups are those of this mesh, and so obey the run's timeout.

        Args:
            device_type: ``site.device.type``.
            names: Axes of more than one rank, outermost first. ``dp`` counts as one axis.
        """
        if any(self[name].size == 1 for name in names):
            raise ValueError(f"A DeviceMesh needs axes of several ranks, but the mesh is {self.shape}.")
        if (key := (device_type, *names)) not in self._device_meshes:
            self._device_meshes[key] = self._root_mesh(device_type, names)[names]
        return self._device_meshes[key]

    def _root_mesh(self, device_type: str, names: tuple[str, ...]) -> DeviceMesh:
        """The mesh of all ranks. ``fully_shard`` can combine two meshes only if both are slices of it."""
        from torch.distributed.device_mesh import DeviceMesh

        data_axes = (DATA_PARALLEL,) if set(names).isdisjoint(DATA_AXES) else DATA_AXES
        axes = tuple(axis for axis in (*data_axes, *dict(model_axes(self.shape))) if self[axis].size > 1)
        return DeviceMesh.from_group(
            [self[axis].process_group for axis in axes],
            device_type,
            mesh=torch.arange(self.world.size).view([self[axis].size for axis in axes]),
            mesh_dim_names=axes,
        )
