"""Writing a checkpoint as a folder, to which each rank adds its own shards."""

import json
import os
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.sharded import folder_format
from trainer.engine.checkpoint.sharded.parts import prepare_rank_files as prepare_rank_files
from trainer.engine.checkpoint.torch_file import CheckpointNotWritten, save_with_checksums

T = TypeVar("T")

_NOT_SHARED = "Not every node sees {}. A sharded run needs a disk that they share."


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
