"""Working with DTensors of any placement. Every function here takes plain tensors too."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from trainer.chain.lazy import torch
from trainer.chain.trees import map_leaves

if TYPE_CHECKING:
    from torch import Tensor


class CountsTraffic(Protocol):
    """Such as ``Ranks``."""

    def count_all_reduce(self, size_in_bytes: int, ranks: int | None = None) -> None: ...


def is_distributed(value: Any) -> bool:
    """Whether ``value`` is a DTensor."""
    # Importing DTensor takes time, and none exists until something has done so.
    cls = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return cls is not None and isinstance(value, cls)


def sharded_mesh_dims(tensor: Any) -> list[int]:
    """The dimensions of its device mesh along which ``tensor`` is sharded."""
    if not is_distributed(tensor):
        return []
    placements = enumerate(tensor.placements)
    return [dim for dim, placement in placements if not (placement.is_replicate() or placement.is_partial())]


def is_split(tensor: Any) -> bool:
    """Whether each rank has only a shard. A DTensor may also be replicated."""
    return bool(sharded_mesh_dims(tensor))


def local(tensor: Any) -> Tensor:
    """This rank's shard as a plain tensor. Writing to it changes ``tensor``."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def replace_local(tensor: Any, shard: Tensor) -> None:
    """Makes ``shard`` this rank's shard of a DTensor, in place. torch has no public way to do so."""
    tensor._local_tensor = shard


def local_parts(tensors: list[Any]) -> list[Tensor]:
    """``local`` of each, at little cost when none is a DTensor."""
    return list(map(local, tensors)) if _any_distributed(tensors) else tensors


def _any_distributed(tensors: Sequence[Any]) -> bool:
    one_of_each_type = dict(zip(map(type, tensors), tensors, strict=True)).values()
    return any(map(is_distributed, one_of_each_type))


def shard_slices(like: Any, coordinate: Sequence[int] | None = None) -> tuple[slice, ...]:
    """Where a rank's shard of ``like`` lies in the whole tensor, as one slice for each dimension.

    Args:
        like: A DTensor or a plain tensor.
        coordinate: The rank's position in the tensor's device mesh. By default this rank's.
    """
    return _slices(like, like.shape, coordinate)


def _slices(like: Any, shape: Sequence[int], coordinate: Sequence[int] | None = None) -> tuple[slice, ...]:
    from torch.distributed.tensor import Shard

    spans = [range(size) for size in shape]
    # fully_shard divides what tensor parallelism has left a rank. It marks its outer axis as strided.
    for mesh_dim in sorted(sharded_mesh_dims(like), key=lambda dim: type(like.placements[dim]) is not Shard):
        mesh, dim = like.device_mesh, like.placements[mesh_dim].dim
        index = mesh.get_local_rank(mesh_dim) if coordinate is None else coordinate[mesh_dim]
        spans[dim] = chunk(spans[dim], mesh.size(mesh_dim), index)
    return tuple(slice(span.start, span.stop) for span in spans)


def chunk(span: range, count: int, index: int) -> range:
    """One of the ``count`` parts into which DTensor divides ``span``. The last may be short or empty."""
    size = -(-len(span) // count)
    return span[size * index : size * (index + 1)]


def own_shard(whole: Tensor, like: Any) -> Tensor:
    """The part of ``whole`` that this rank holds of ``like``, as a view."""
    return whole[_slices(like, whole.shape)] if is_split(like) else whole


def from_local(part: Tensor, like: Any) -> Tensor:
    """The tensor with the placements of ``like``, of which this rank holds ``part``."""
    if not is_distributed(like):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def distribute_like(whole: Tensor, like: Any) -> Tensor:
    """``whole``, which is the same on every rank, with the device and the placements of ``like``."""
    return from_local(own_shard(whole, like).to(like.device).contiguous(), like)


def match_gradient_placements(params: Iterable[Any]) -> None:
    """Gives each gradient the placements of its parameter. That sums a gradient that is partial."""
    for param in params:
        if is_distributed(param.grad) and param.grad.placements != param.placements:
            param.grad = param.grad.redistribute(placements=param.placements)


def whole_norms(norms: Tensor, tensors: Sequence[Any], ranks: CountsTraffic | None = None) -> Tensor:
    """Turns the L2 norms of this rank's shards into the norms of the whole tensors.

    Args:
        norms: One norm for each of ``tensors``, along the last dimension.
        tensors: The norms are reduced along each mesh dimension that these are sharded on.
        ranks: Counts the bytes that are sent.
    """
    if not _any_distributed(tensors):
        return norms
    sharded_over: dict[Any, list[bool]] = {}
    for position, tensor in enumerate(tensors):
        for dim in sharded_mesh_dims(tensor):
            flags = sharded_over.setdefault(tensor.device_mesh.get_group(dim), [False] * len(tensors))
            flags[position] = True
    squares = norms.double().square()
    for group, sharded in sharded_over.items():
        total = squares.clone()
        torch.distributed.all_reduce(total, group=group)
        if ranks is not None:
            ranks.count_all_reduce(total.nbytes, group.size())
        # A blocking copy would make the host wait for the device.
        squares = torch.where(torch.tensor(sharded).to(norms.device, non_blocking=True), total, squares)
    return squares.sqrt().to(norms.dtype)


def gathered(tree: Any) -> Any:
    """``tree`` with each DTensor unsharded and on the CPU. All ranks must call this."""
    return map_leaves(tree, lambda _, value: unsharded(value).cpu() if is_distributed(value) else value)


def unsharded(tensor: Any) -> Tensor:
    """All-gathers a DTensor into a plain tensor. All ranks of its mesh must call this."""
    if not is_split(tensor) or any(placement.is_partial() for placement in tensor.placements):
        return tensor.full_tensor()
    # full_tensor() uses a coalesced all-gather, which crashes under gloo when the tensor is on a GPU.
    mesh, dims, part = tensor.device_mesh, sharded_mesh_dims(tensor), local(tensor)
    largest = [span.stop - span.start for span in shard_slices(tensor, [0] * mesh.ndim)]
    pieces = part.new_zeros(largest)
    pieces[tuple(map(slice, part.shape))] = part
    for dim in reversed(dims):
        own, pieces = pieces, pieces.new_empty((mesh.size(dim), *pieces.shape))
        torch.distributed.all_gather(list(pieces.unbind()), own, group=mesh.get_group(dim))
    whole = part.new_empty(tensor.shape)
    for indices in itertools.product(*(range(mesh.size(dim)) for dim in dims)):
        position = dict(zip(dims, indices, strict=True))
        target = whole[shard_slices(tensor, [position.get(dim, 0) for dim in range(mesh.ndim)])]
        target.copy_(pieces[indices][tuple(map(slice, target.shape))])
    return whole
