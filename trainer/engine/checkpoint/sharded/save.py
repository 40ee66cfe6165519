"""Writing a checkpoint as a folder, to which each rank adds its own shards."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from trainer.chain import Refused
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, map_leaves
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.parameter_names import names_by_index
from trainer.engine.checkpoint.sharded import folder_format
from trainer.engine.checkpoint.sharded.lazy_tensor import reference
from trainer.engine.checkpoint.torch_file import CheckpointNotWritten, save_with_checksums

T = TypeVar("T")

_NOT_SHARED = "Not every node sees {}. A sharded run needs a disk that they share."


def prepare_rank_files(checkpoint: State, path: str | Path, ranks: Ranks) -> State:
    """Returns what this rank writes, for ``write_folder``. All ranks call this. No tensor is gathered.

    Args:
        checkpoint: This rank's checkpoint. Its ``chain.ranks``, if present, holds only this rank's entry.
        path: Where it goes. The path of rank 0 counts.
        ranks: All ranks.
    """
    if "://" in str(path):
        raise Refused(f"{path}: a sharded checkpoint is a folder on a disk that all nodes share. Name one.")
    target = Path(ranks.broadcast_object(os.path.abspath(path)))
    rank_states = checkpoint["chain"].pop("ranks", [None])
    rank_state = map_leaves(rank_states[0], lambda _, value: dtensor.local(value))
    states, members = checkpoint.get("optimizer_states", ()), checkpoint["chain"].get("members")
    names = [names_by_index(state, members[number] if members else []) for number, state in enumerate(states)]
    meta, tensors = _extract_tensors(checkpoint, names, ranks.rank)
    _merge_optimizer_states(meta, names, ranks)
    meta["chain"]["rank_files"] = 0 if rank_state is None else ranks.size
    return {
        "target": target,
        "meta": meta if ranks.rank == 0 else None,
        "tensors": tensors,
        "rank_state": rank_state,
    }


def _extract_tensors(
    checkpoint: State, names: list[dict[Any, str]], rank: int
) -> tuple[State, dict[str, Tensor]]:
    """Returns the checkpoint with references in place of its large tensors, and those that ``rank`` writes.

    ``names`` has the parameters' names by their numbers, for each optimizer.
    """
    tensors: dict[str, Tensor] = {}
    used: set[str] = set()

    def extract(keys: Keys, value: Any) -> Any:
        is_large = keys[0] in ("state_dict", "optimizer_states") or keys[:2] == ("chain", "blocks")
        if isinstance(value, DTensor):
            value = _without_partial_placements(value)
        elif not (is_large and _is_dense(value)):
            return value
        if keys[0] == "optimizer_states" and len(keys) > 3 and keys[2] == "state":
            keys = (*keys[:3], names[keys[1]].get(keys[3], keys[3]), *keys[4:])
        key = ".".join(map(str, keys))
        while key in used:
            key += "~"
        used.add(key)
        # Plain tensors are the same on all ranks, except that one alone may keep a weight's optimizer state.
        if isinstance(value, DTensor) or rank == 0 or keys[0] == "optimizer_states":
            tensors[key] = value.detach()
        return reference(key, value)

    return map_leaves(checkpoint, extract), tensors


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


def _merge_optimizer_states(meta: State, names: list[dict[Any, str]], ranks: Ranks) -> None:
    """Adds to the ``meta`` of rank 0 the references to optimizer state that only other ranks keep."""
    states = [optimizer.get("state", {}) for optimizer in meta.get("optimizer_states", ())]
    # A rank may list its parameters in another order, so they are sent by name.
    named_states = [
        {own_names.get(index, index): value for index, value in state.items()}
        for state, own_names in zip(states, names, strict=True)
    ]
    for received in ranks.gather_object(named_states)[1:]:
        for state, own_names, other in zip(states, names, received, strict=True):
            indices = {name: index for index, name in own_names.items()}
            for name, value in other.items():
                index = indices.get(name, name)
                if not state.get(index):
                    state[index] = value


def write_folder(part: State, ranks: Ranks) -> None:
    """Writes the folder under a hidden name, and then renames it. All ranks call this, each with its part.

    Raises:
        CheckpointNotWritten: On all ranks, if any of them cannot write.
    """
    target = part["target"]
    folder = atomic.partial_of(target)

    def run_stage(action: Callable[[], T], rank_zero_only: bool = False) -> list[T]:
        """Returns every rank's result. A failure on one rank is raised on all, so that none waits for it."""
        result: Any = None
        try:
            if ranks.rank == 0 or not rank_zero_only:
                result = action()
        except OSError as error:
            result = error
        results = ranks.all_gather_object(result)
        failures = [result for result in results if isinstance(result, OSError)]
        if failures:
            raise CheckpointNotWritten(target, failures[0])
        return results

    def create_folder() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        replacing.enter_context(atomic.replacing(target)).mkdir()

    def write_other_files() -> dict[str, list[int]]:
        if part["rank_state"] is not None:
            _write(part["rank_state"], folder / folder_format.rank_file(ranks.rank))
        if ranks.rank == 0:
            _write(part["meta"], folder / folder_format.META_FILE)
        return folder_format.manifest_entries(folder, ranks.rank)

    def commit() -> None:
        atomic.write_text(folder / folder_format.MANIFEST, json.dumps(manifest, indent=1, sort_keys=True))
        replacing.close()

    with ExitStack() as replacing:
        run_stage(create_folder, rank_zero_only=True)
        if not all(run_stage(folder.is_dir)):
            raise Refused(_NOT_SHARED.format(target.parent))
        run_stage(lambda: folder_format.write_tensors(part["tensors"], folder, ranks))
        manifest: dict[str, list[int]] = {}
        for entries in run_stage(write_other_files):
            manifest.update(entries)
        run_stage(commit, rank_zero_only=True)


def _write(contents: State, path: Path) -> None:
    with path.open("wb") as file:
        save_with_checksums(contents, file)
        file.flush()
        os.fsync(file.fileno())


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Refuses a folder in which some rank would not find what rank 0 writes. All ranks call this."""
    probe = folder / ranks.broadcast_object(f".{uuid.uuid4().hex}{atomic.PARTIAL}")
    if ranks.rank == 0:
        probe.touch()
    # A barrier on the host.
    ranks.all_gather_object(None)
    seen = ranks.all_gather_object(probe.exists())
    if ranks.rank == 0:
        probe.unlink()
    if not all(seen):
        raise Refused(_NOT_SHARED.format(folder))
