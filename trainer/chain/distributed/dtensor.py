"""Tensors that are split by rows over the ranks: torch's DTensors. All of this takes whole ones too."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.chain.distributed.group import Ranks


def is_distributed(value: Any) -> bool:
    # Importing DTensor takes time, and none exists until something has done so.
    cls = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return cls is not None and isinstance(value, cls)


def is_split(tensor: Any) -> bool:
    """Whether each rank has only some rows. A DTensor may also be a full copy on each."""
    return is_distributed(tensor) and tensor.placements[0].is_shard(0)


def local(tensor: Any) -> Tensor:
    """This rank's part as a plain tensor. Writing to it changes ``tensor``."""
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def local_parts(tensors: list[Any]) -> list[Tensor]:
    """``local`` of each, at little cost when none is distributed."""
    return list(map(local, tensors)) if _any_distributed(tensors) else tensors


def _any_distributed(tensors: Sequence[Any]) -> bool:
    return any(map(is_distributed, dict(zip(map(type, tensors), tensors, strict=True)).values()))


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """The view of ``whole`` that matches this rank's part of ``like``."""
    if not is_split(like):
        return whole
    mesh = like.device_mesh
    rows = -(-len(whole) // mesh.size())
    return whole[mesh.get_local_rank() * rows :][:rows]


def from_local(part: Tensor, like: Any) -> Tensor:
    """The tensor, laid out as ``like``, of which this rank has ``part``."""
    if not is_distributed(like):
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def whole_norms(norms: Tensor, tensors: Sequence[Tensor], ranks: Ranks) -> Tensor:
    """From the L2 norms of this rank's parts of ``tensors``, along the last axis, to those of the wholes."""
    split = [is_split(tensor) for tensor in tensors] if _any_distributed(tensors) else []
    if not any(split):
        return norms
    total = ranks.all_reduce_(norms.double().square()).sqrt().to(norms.dtype)
    if all(split):
        return total
    # A blocking copy would make the host wait for the device.
    return torch.where(torch.tensor(split).to(norms.device, non_blocking=True), total, norms)


def map_leaves(tree: Any, function: Callable[[tuple[Any, ...], Any], Any], path: tuple[Any, ...] = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with ``function(keys, value)`` in place of each value."""
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, value in tree.items():
            result[key] = map_leaves(value, function, (*path, key))
        return result
    if type(tree) in (list, tuple):
        return type(tree)(map_leaves(value, function, (*path, place)) for place, value in enumerate(tree))
    return function(path, tree)


def gathered(tree: Any) -> Any:
    """``tree`` with each distributed tensor whole and on the CPU. All ranks must call this."""
    return map_leaves(tree, lambda _, value: unsharded(value).cpu() if is_distributed(value) else value)


def unsharded(tensor: Any) -> Tensor:
    """All-gathers a DTensor into a plain tensor. All ranks of its mesh must call this."""
    mesh = tensor.device_mesh
    if not is_split(tensor) or mesh.ndim > 1:
        return tensor.full_tensor()
    # full_tensor() uses a coalesced all-gather, which crashes under gloo when the tensor is on a GPU.
    part = local(tensor)
    pieces = part.new_zeros((mesh.size(), -(-len(tensor) // mesh.size()), *part.shape[1:]))
    own = torch.zeros_like(pieces[0])
    own[: len(part)] = part
    torch.distributed.all_gather(list(pieces.unbind()), own, group=mesh.get_group())
    return pieces.flatten(0, 1)[: len(tensor)].clone()
