"""Divides a checkpoint into the parts that the ranks write. No tensor is gathered."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, flatten, map_leaves, merge_into
from trainer.engine.checkpoint.files.remote import Location, location
from trainer.engine.checkpoint.optimizers.parameter_names import names_by_index
from trainer.engine.checkpoint.sharded.lazy_tensor import reference

Names = list[dict[Any, str]]
"""For each optimizer, the parameters' names by their numbers."""


def prepare_rank_files(checkpoint: State, path: str | Location, ranks: Ranks) -> State:
    """Returns what this rank writes, for ``write_folder``. All ranks call this.

    Args:
        checkpoint: This rank's checkpoint. Its ``chain.ranks``, if present, holds only this rank's entry.
            Meta tensors stand for weights that other ranks hold.
        path: Where it goes. The path of rank 0 counts.
        ranks: All ranks.
    """
    target = location(path)
    target = ranks.broadcast_object(Path(os.path.abspath(target)) if isinstance(target, Path) else target)
    rank_state = checkpoint["chain"].pop("ranks", [None])[0]
    states, members = checkpoint.get("optimizer_states", ()), checkpoint["chain"].get("members")
    names = [names_by_index(state, members[number] if members else []) for number, state in enumerate(states)]
    stored = _StoredTensors()
    meta = _extract_shared(checkpoint, names, stored)
    _drop_copies(stored.tensors, ranks)
    _merge_other_ranks(meta, names, ranks)
    meta["chain"]["rank_files"] = 0 if rank_state is None else ranks.size
    rank_state = _extract_own(rank_state, ranks.rank, stored)
    return {
        "target": target,
        "meta": meta if ranks.rank == 0 else None,
        "tensors": stored.tensors,
        "rank_state": rank_state,
    }


class _StoredTensors:
    """The tensors that go into ``torch.distributed.checkpoint``'s files, by key."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._used: set[str] = set()

    def add(self, keys: Keys, tensor: Tensor) -> State:
        """Returns the reference that takes the tensor's place."""
        key = ".".join(map(str, keys))
        while key in self._used:
            key += "~"
        self._used.add(key)
        if not tensor.is_meta:
            self.tensors[key] = tensor.detach()
        return reference(key, tensor)


def _extract_shared(checkpoint: State, names: Names, stored: _StoredTensors) -> State:
    """Returns the checkpoint with references in place of its large tensors."""

    def extract(keys: Keys, value: Any) -> Any:
        is_large = keys[0] in ("state_dict", "optimizer_states") or keys[:2] == ("chain", "blocks")
        if isinstance(value, DTensor):
            value = _without_partial_placements(value)
        elif not (is_large and _is_dense(value)):
            return value
        if keys[0] == "optimizer_states" and len(keys) > 3 and keys[2] == "state":
            keys = (*keys[:3], names[keys[1]].get(keys[3], keys[3]), *keys[4:])
        return stored.add(keys, value)

    if "optimizer_states" in checkpoint:
        checkpoint = {**checkpoint, "optimizer_states": [*map(_held_state, checkpoint["optimizer_states"])]}
    return map_leaves(checkpoint, extract)


def _held_state(optimizer_state: State) -> State:
    """Leaves out other stages' weights, for which an optimizer such as Adagrad makes state at its start."""
    if "state" not in optimizer_state:
        return optimizer_state
    held = {
        index: state
        for index, state in optimizer_state["state"].items()
        if not any(isinstance(value, Tensor) and value.is_meta for value in flatten(state).values())
    }
    return {**optimizer_state, "state": held}


def _extract_own(rank_state: State | None, rank: int, stored: _StoredTensors) -> State | None:
    """Returns a rank's own state with references in place of its blocks' and its replica's tensors.

    The ranks that shard such a tensor store it under one key, so that any other layout can read it.
    """

    def extract(keys: Keys, value: Any) -> Any:
        if keys[:1] not in (("blocks",), ("replica",)):
            return dtensor.local(value)
        if isinstance(value, DTensor) and not any(placement.is_partial() for placement in value.placements):
            return stored.add(("ranks", _first_rank_sharing(value), *keys), value)
        value = dtensor.local(value)
        return stored.add(("ranks", rank, *keys), value) if _is_dense(value) and not value.is_meta else value

    return map_leaves(rank_state, extract)


def _first_rank_sharing(tensor: DTensor) -> int:
    """Returns the lowest global rank among those whose shards make up the tensor with this rank's."""
    mesh, sharded = tensor.device_mesh, dtensor.sharded_mesh_dims(tensor)
    return int(
        mesh.mesh[tuple(0 if dim in sharded else mesh.get_local_rank(dim) for dim in range(mesh.ndim))]
    )


def _without_partial_placements(tensor: DTensor) -> DTensor:
    """Finishes a pending reduction, since a rank's partial values mean nothing alone. Shards stay shards."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    placements = [Replicate() if placement.is_partial() else placement for placement in tensor.placements]
    return tensor.redistribute(placements=placements)


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and value.numel() > 0


def _drop_copies(tensors: dict[str, Tensor], ranks: Ranks) -> None:
    """Leaves each plain tensor to the lowest rank that has it, so that the others need not copy it."""
    plain = [key for key, tensor in tensors.items() if not isinstance(tensor, DTensor)]
    writers: dict[str, int] = {}
    for rank, keys in enumerate(ranks.gather_object(plain)):
        for key in keys:
            writers.setdefault(key, rank)
    writers = ranks.broadcast_object(writers)
    for key in plain:
        if writers[key] != ranks.rank:
            del tensors[key]


def _merge_other_ranks(meta: State, names: Names, ranks: Ranks) -> None:
    """Adds to the ``meta`` of rank 0 the optimizers' and the blocks' state that only other ranks keep."""
    states = [optimizer.get("state", {}) for optimizer in meta.get("optimizer_states", ())]
    # A rank may list its parameters in another order, so they are sent by name.
    named_states = [
        {own_names.get(index, index): value for index, value in state.items()}
        for state, own_names in zip(states, names, strict=True)
    ]
    blocks = meta["chain"].get("blocks", {})
    for other_states, other_blocks in ranks.gather_object((named_states, blocks))[1:]:
        merge_into(blocks, other_blocks)
        for state, own_names, other in zip(states, names, other_states, strict=True):
            indices = {name: index for index, name in own_names.items()}
            for name, value in other.items():
                index = indices.get(name, name)
                if not state.get(index):
                    state[index] = value
