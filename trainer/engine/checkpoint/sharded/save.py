"""Writing a checkpoint as a folder, to which each rank adds its own part."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.chain import Refused
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import map_leaves
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.io import CheckpointNotWritten, save_with_checksums
from trainer.engine.checkpoint.sharded import folder_format
from trainer.engine.checkpoint.sharded.lazy_tensor import reference

T = TypeVar("T")

_NOT_SHARED = "Not every node sees {}. A sharded run needs a disk that they share."


def own_part(checkpoint: State, path: Any, ranks: Ranks) -> State:
    """What this rank writes, and where. ``checkpoint["chain"]["ranks"]`` holds only its share, if any."""
    if "://" in str(path):
        raise Refused(f"{path}: a sharded checkpoint is a folder on a disk that all nodes share. Name one.")
    target = Path(ranks.broadcast_object(os.path.abspath(path)))
    own = checkpoint["chain"].pop("ranks", None)
    rest, tensors = _take_tensors(checkpoint, ranks)
    rest["chain"]["rank_files"] = 0 if own is None else ranks.size
    share = own and map_leaves(own[0], lambda _, value: dtensor.local(value))
    return {"target": target, "rest": rest if ranks.rank == 0 else None, "tensors": tensors, "share": share}


def write_folder(part: State, ranks: Ranks) -> None:
    """All ranks call this, each with its ``own_part``."""
    target = part["target"]
    folder = atomic.partial_of(target)

    def together(action: Callable[[], T], only_first: bool = False) -> list[T]:
        """Every rank's result. A failure on one rank is raised on all, so that none waits for it."""
        result: Any = None
        try:
            result = None if only_first and ranks.rank else action()
        except OSError as error:
            result = error
        results = ranks.all_gather_object(result)
        for failure in results:
            if isinstance(failure, OSError):
                raise CheckpointNotWritten(target, failure)
        return results

    def open_folder() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        replacing.enter_context(atomic.replacing(target)).mkdir()

    def write_own() -> dict[str, list[int]]:
        if part["share"] is not None:
            _write(part["share"], folder / folder_format.rank_file(ranks.rank))
        if ranks.rank == 0:
            _write(part["rest"], folder / folder_format.REST)
        return folder_format.marks_of(folder, ranks.rank)

    def seal() -> None:
        atomic.write_text(folder / folder_format.MANIFEST, json.dumps(marks, indent=1, sort_keys=True))
        replacing.close()

    with ExitStack() as replacing:
        together(open_folder, only_first=True)
        if not all(together(folder.is_dir)):
            raise Refused(_NOT_SHARED.format(target.parent))
        together(lambda: folder_format.write_tensors(part["tensors"], folder, ranks))
        marks = {name: mark for own_marks in together(write_own) for name, mark in own_marks.items()}
        together(seal, only_first=True)


def check_shared(folder: Path, ranks: Ranks) -> None:
    """Refuses a folder in which some rank would not find what the first one writes."""
    probe = folder / ranks.broadcast_object(f".{uuid.uuid4().hex}{atomic.PARTIAL}")
    if ranks.rank == 0:
        probe.touch()
    ranks.all_gather_object(None)
    seen = ranks.all_gather_object(probe.exists())
    if ranks.rank == 0:
        probe.unlink()
    if not all(seen):
        raise Refused(_NOT_SHARED.format(folder))


def _write(contents: State, path: Path) -> None:
    with path.open("wb") as file:
        save_with_checksums(contents, file)
        file.flush()
        os.fsync(file.fileno())


def _take_tensors(checkpoint: State, ranks: Ranks) -> tuple[State, dict[str, Tensor]]:
    """The checkpoint with references in place of its large tensors, and those that this rank writes."""
    tensors: dict[str, Tensor] = {}
    taken: set[str] = set()

    def take(keys: tuple[Any, ...], value: Any) -> Any:
        distributed = dtensor.is_distributed(value)
        if distributed and not (dtensor.is_split(value) or value.placements[0].is_replicate()):
            value, distributed = dtensor.unsharded(value), False
        large = keys[0] in ("state_dict", "optimizer_states") or keys[:2] == ("chain", "blocks")
        if not distributed and not (large and _is_ordinary(value)):
            return value
        key = ".".join(map(str, keys))
        while key in taken:
            key += "~"
        taken.add(key)
        if distributed or ranks.rank == 0 or keys[0] == "optimizer_states":
            tensors[key] = value.detach()
        return reference(key, value)

    rest = map_leaves(checkpoint, take)
    # Each rank may keep the optimizer's state for other weights.
    states = [optimizer.get("state", {}) for optimizer in rest.get("optimizer_states", ())]
    for theirs in ranks.gather_object(states)[1:]:
        for mine, other in zip(states, theirs, strict=True):
            mine.update({place: state for place, state in other.items() if not mine.get(place)})
    return rest, tensors


def _is_ordinary(value: Any) -> bool:
    if type(value) not in (Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not value.is_quantized and value.numel() > 0
