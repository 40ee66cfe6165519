"""The checkpoint folder: tensors in torch.distributed.checkpoint's format, beside the rest and checksums."""

import json
import pickle
import warnings
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks

REST, MANIFEST, INDEX = "meta.pt", "manifest.json", ".metadata"
_PIECE_BYTES = 1 << 22


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def mark(path: Path) -> list[int]:
    """A file's size and checksum."""
    size = checksum = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            size, checksum = size + len(piece), zlib.crc32(piece, checksum)
    return [size, checksum]


def marks_of(folder: Path, rank: int) -> dict[str, list[int]]:
    """Of the files that ``rank`` wrote."""
    patterns = [f"__{rank}_*", rank_file(rank), *([REST, INDEX] if rank == 0 else [])]
    return {path.name: mark(path) for pattern in patterns for path in folder.glob(pattern)}


def find_damage(folder: Path, rank: int = 0, size: int = 1) -> str | None:
    """Checks every ``size``-th file, so that ranks can share the work."""
    try:
        marks = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if not {REST, INDEX} <= marks.keys():
            raise ValueError
        for name in sorted(marks)[rank::size]:
            if mark(folder / name) != marks[name]:
                return f"{name} fails its checksum"
    except PermissionError as error:
        raise Refused(f"{error.filename} cannot be read: {error.strerror}. Fix its permissions.") from None
    except OSError as error:
        return f"{Path(error.filename or folder).name} is missing or unreadable"
    except (ValueError, AttributeError):
        return f"{MANIFEST} is unreadable"
    return None


def write_tensors(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Each rank writes its own parts. A whole tensor comes from the first rank that offers it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(
                dict(tensors),
                storage_writer=_Writer(folder),
                planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
                process_group=ranks.host_group,
                no_dist=ranks.size == 1,
            )
    except dcp.CheckpointException as error:
        raise _causes(error)[0] from None


def read_tensors(targets: Mapping[str, Tensor], folder: Path) -> None:
    """Fills ``targets``. Of a split tensor, only the stored pieces that overlap this rank's are read."""
    reader = _Reader(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(dict(targets), storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        cause = reader.failure or _causes(error)[0]
        if isinstance(cause, Refused | MemoryError):
            raise cause from None
        raise Refused(f"{folder} cannot be read: {cause}. Resume from an earlier checkpoint.") from cause


def _causes(error: Any) -> list[BaseException]:
    return [failure[0] for failure in error.failures.values()]


class _Writer(dcp.FileSystemWriter):
    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().write_data(*args, **kwargs)
        except RuntimeError as error:
            # Closing the archive fails too, and hides the real cause.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


class _Reader(dcp.FileSystemReader):
    """torch reads the index with plain pickle, which would run whatever the file names."""

    failure: Exception | None = None
    """Why the index could not be read, which torch 2.11 does not pass on."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with Path(self.path, INDEX).open("rb") as file:
                return _IndexUnpickler(file).load()
        except Exception as error:
            self.failure = error
            raise


_INDEX_CLASSES: Mapping[str, Iterable[str]] = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
}


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath
        is_type = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_type and name not in _INDEX_CLASSES.get(module, ()):
            raise Refused(
                f"The checkpoint's {INDEX} names {module}.{name}, and loading that could run code. "
                "Use a checkpoint that this program wrote."
            )
        return super().find_class(module, name)
