"""Writing a checkpoint as a folder, to which each rank adds its own shards."""

import os
import uuid
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.engine.checkpoint.files import atomic, transfer
from trainer.engine.checkpoint.files.manifest import META_FILE, Manifest, new_version
from trainer.engine.checkpoint.files.remote import MANIFEST, Location, RemotePath, StorageError
from trainer.engine.checkpoint.files.torch_file import CheckpointNotWritten, save_with_checksums
from trainer.engine.checkpoint.sharded import folder_format
from trainer.engine.checkpoint.sharded.remote_files import RemoteFiles

T = TypeVar("T")

_NOT_SHARED = "Not every node sees {}. A sharded run needs a disk that they share, or checkpoint.url."


def write_folder(part: State, ranks: Ranks) -> None:
    """Writes the folder, which takes its name once it is complete. All ranks call this, each with its part.

    Raises:
        CheckpointNotWritten: On all ranks, if any of them cannot write.
    """
    target = part["target"]
    write = _write_to_store if isinstance(target, RemotePath) else _write_to_disk
    write(part, ranks, partial(_run_stage, target, ranks))


def _run_stage(
    target: Location, ranks: Ranks, action: Callable[[], T], rank_zero_only: bool = False
) -> list[T]:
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


def _small_files(part: State, rank: int) -> dict[str, State]:
    files = {folder_format.rank_file(rank): part["rank_state"], META_FILE: part["meta"]}
    return {name: contents for name, contents in files.items() if contents is not None}


def _write_to_disk(part: State, ranks: Ranks, run_stage: Callable[..., list[Any]]) -> None:
    """Writes the folder under a hidden name, and then renames it."""
    target = part["target"]
    folder = atomic.partial_of(target)

    def create_folder() -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        replacing.enter_context(atomic.replacing(target)).mkdir()

    def write_small_files() -> dict[str, list[int]]:
        for name, contents in _small_files(part, ranks.rank).items():
            _write(contents, folder / name)
        return folder_format.manifest_entries(folder, ranks.rank)

    def commit() -> None:
        atomic.write_text(folder / MANIFEST, Manifest(files).to_text())
        replacing.close()

    with ExitStack() as replacing:
        run_stage(create_folder, rank_zero_only=True)
        if not all(run_stage(folder.is_dir)):
            raise Refused(_NOT_SHARED.format(target.parent))
        run_stage(lambda: folder_format.write_tensors(part["tensors"], folder, ranks))
        files = dict(ChainMap(*run_stage(write_small_files)))
        run_stage(commit, rank_zero_only=True)


def _write_to_store(part: State, ranks: Ranks, run_stage: Callable[..., list[Any]]) -> None:
    """Streams the files into a new version of the folder, and then replaces the manifest."""
    target, version, store = part["target"], ranks.broadcast_object(new_version()), RemoteFiles()

    def write_small_files() -> dict[str, list[int]]:
        for name, contents in _small_files(part, ranks.rank).items():
            with store.create_stream(str(target / version / name), "wb") as stream:
                save_with_checksums(contents, stream)
        return store.written

    def commit() -> None:
        # A rank with another endpoint has written to another store.
        if files.keys() - {path.name for path in (target / version).children()}:
            raise StorageError(str(target), "not every rank writes to the same store. Check their endpoints.")
        transfer.commit(target, Manifest(files, version))
        replacing.close()

    with ExitStack() as replacing:
        run_stage(lambda: replacing.enter_context(transfer.replacing(target, True)), rank_zero_only=True)
        run_stage(lambda: folder_format.write_tensors(part["tensors"], target / version, ranks, store))
        files = dict(ChainMap(*run_stage(write_small_files)))
        run_stage(commit, rank_zero_only=True)


def _write(contents: State, path: Path) -> None:
    with path.open("wb") as file:
        save_with_checksums(contents, file)
        file.flush()
        os.fsync(file.fileno())


def check_shared(folder: Location, ranks: Ranks) -> None:
    """Refuses a folder in which some rank would not find what rank 0 writes. All ranks call this."""
    probe = folder / ranks.broadcast_object(f".{uuid.uuid4().hex}{atomic.PARTIAL}")

    def write_probe() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"trial")

    try:
        _run_stage(folder, ranks, write_probe, rank_zero_only=True)
        seen = _run_stage(folder, ranks, probe.exists)
        _run_stage(folder, ranks, probe.unlink, rank_zero_only=True)
    except CheckpointNotWritten as error:
        cause = error.origin[1]
        raise Refused(f"{folder} cannot be written: {cause.strerror or cause}") from error
    if not all(seen):
        raise Refused(_NOT_SHARED.format(folder))
