"""Tensors that stay in a checkpoint folder until it is known which shard of each this rank needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from trainer.chain.distributed import dtensor
from trainer.chain.trees import Keys, map_leaves
from trainer.engine.checkpoint.files.remote import Location

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_REFERENCE_KEY = "__stored__"


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that has not been read yet from a checkpoint folder."""

    folder: Location
    key: str
    """Its key in the folder's ``torch.distributed.checkpoint`` files."""
    shape: torch.Size
    """The unsharded shape."""
    dtype: torch.dtype
    placements: Sequence[tuple[str, int | None]]
    """Each mesh axis that it was saved on, with the dimension that was sharded there, or None if it was
    replicated. A plain tensor has none."""


def reference(key: str, tensor: Tensor) -> dict[str, Any]:
    """Returns the plain values that take the place of a tensor which is stored under ``key``."""
    placements = []
    if dtensor.is_distributed(tensor):
        distributed, sharded = cast("DTensor", tensor), dtensor.sharded_mesh_dims(tensor)
        for mesh_dim, axis in enumerate(_axes(distributed.device_mesh)):
            placement: Any = distributed.placements[mesh_dim]
            placements.append((axis, placement.dim if mesh_dim in sharded else None))
    return {_REFERENCE_KEY: key, "shape": list(tensor.shape), "dtype": tensor.dtype, "placements": placements}


def _axes(mesh: DeviceMesh) -> tuple[str, ...]:
    return mesh.mesh_dim_names or tuple(map(str, range(mesh.ndim)))


def resolve_references(tree: Any, folder: Location) -> Any:
    """Returns ``tree`` with a ``LazyTensor`` in place of each ``reference``."""

    def is_reference(value: Any) -> bool:
        return isinstance(value, dict) and _REFERENCE_KEY in value

    def resolve(_: Keys, value: Any) -> Any:
        if not is_reference(value):
            return value
        shape = torch.Size(value["shape"])
        return LazyTensor(folder, value[_REFERENCE_KEY], shape, value["dtype"], value["placements"])

    return map_leaves(tree, resolve, is_leaf=is_reference)


def read_unsharded(tree: Any, wanted: Callable[[Keys], bool] = lambda _: True) -> Any:
    """Returns ``tree`` with each ``LazyTensor`` whose keys are ``wanted`` read into an unsharded tensor."""
    reader = TensorReader()
    result = map_leaves(
        tree,
        lambda keys, value: (
            reader.allocate(value) if isinstance(value, LazyTensor) and wanted(keys) else value
        ),
    )
    reader.finish()
    return result


def read_like(
    tree: Any, weights: Mapping[str, Tensor], name_of: Callable[[Keys], Any], on_host: bool = False
) -> Any:
    """Returns ``tree`` with its tensors in memory, and sharded to suit this run's weights.

    Args:
        tree: Holds ``LazyTensor``s from a folder, or unsharded tensors from a single file.
        weights: The module's parameters, by name.
        name_of: Gives the name of the weight that the tensor at these keys belongs to, or None.
        on_host: Whether shards are kept in host memory.
    """
    meshes = [cast("DTensor", w).device_mesh for w in weights.values() if dtensor.is_distributed(w)]
    reader = TensorReader(list(dict.fromkeys(meshes)), on_host)
    result = map_leaves(tree, lambda keys, value: reader.allocate(value, weights.get(name_of(keys))))
    reader.finish()
    return result


class TensorReader:
    """Allocates each tensor at once, and fills them all later, in one pass over the files.

    Args:
        meshes: The device meshes of the model's weights. Without any, every tensor is read unsharded.
        on_host: Whether shards are kept in host memory, and not on their weight's device.
    """

    def __init__(self, meshes: Sequence[DeviceMesh] = (), on_host: bool = False) -> None:
        self.meshes = meshes
        self.on_host = on_host
        self.targets: dict[Location, dict[str, Tensor]] = {}

    def allocate(self, value: Any, weight: Tensor | None = None) -> Any:
        """Returns the tensor for a saved ``value``. Anything that is no tensor is returned as it is.

        A tensor with the shape of its ``weight`` gets that weight's placements, however it was saved. Any
        other that was a DTensor is sharded as it was along the axes that remain, and replicated along new
        ones. The state of a plain weight is always plain, and that of another stage's weight is not read.
        """
        if not isinstance(value, LazyTensor | Tensor) or dtensor.is_distributed(value):
            return value
        if weight is not None and weight.is_meta:
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if weight is not None and dtensor.is_distributed(weight) and weight.shape == value.shape:
            shard = torch.empty_like(dtensor.local(weight), dtype=value.dtype)
            if isinstance(value, Tensor):
                shard.copy_(dtensor.own_shard(value, weight).reshape(shard.shape))
            result = dtensor.from_local(shard, weight)
            result = result.cpu() if self.on_host else result
            return result if isinstance(value, Tensor) else self.fill(result, value)
        if isinstance(value, Tensor):
            return value
        mesh = self._mesh_for(value, weight)
        if mesh is None:
            return self.fill(torch.empty(value.shape, dtype=value.dtype), value)
        from torch.distributed.tensor import Replicate, Shard, empty

        dims = map(dict(value.placements).get, _axes(mesh))
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        return self.fill(
            empty(value.shape, dtype=value.dtype, device_mesh=mesh, placements=placements), value
        )

    def _mesh_for(self, value: LazyTensor, weight: Tensor | None) -> DeviceMesh | None:
        if not value.placements or not self.meshes:
            return None
        if weight is not None:
            return cast("DTensor", weight).device_mesh if dtensor.is_distributed(weight) else None
        axes = tuple(axis for axis, _ in value.placements)
        return next((mesh for mesh in self.meshes if _axes(mesh) == axes), self.meshes[0])

    def fill(self, target: Tensor, source: LazyTensor) -> Tensor:
        """Returns the tensor that ``finish`` reads ``source`` into: the first ``target`` given for it."""
        return self.targets.setdefault(source.folder, {}).setdefault(source.key, target)

    def finish(self) -> None:
        """Reads the values of all tensors."""
        for folder, targets in self.targets.items():
            # It imports torch.distributed.checkpoint, which is slow.
            from trainer.engine.checkpoint.sharded.folder_format import read_tensors

            read_tensors(targets, folder)
