"""The files of a checkpoint folder.

Large tensors are in ``torch.distributed.checkpoint``'s format. ``meta.pt`` holds everything else, with a
reference in place of each of them, ``rank-R.pt`` a rank's own state, and ``manifest.json`` the checksums.
"""

import io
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
from trainer.engine.checkpoint.files.manifest import INDEX, META_FILE, BadManifest, Manifest
from trainer.engine.checkpoint.files.remote import MANIFEST, Location, RemotePath, StorageError
from trainer.engine.checkpoint.files.torch_file import raising_write_errors
from trainer.engine.checkpoint.sharded.remote_files import RemoteFiles

_READ_BYTES = 1 << 22


def rank_file(rank: int) -> str:
    """Returns the name of the file with the own state of global rank ``rank``."""
    return f"rank-{rank}.pt"


def size_and_checksum(path: Location) -> list[int]:
    """Returns a file's size in bytes and its CRC-32."""
    size = checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            size += len(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return [size, checksum]


def manifest_entries(folder: Path, rank: int) -> dict[str, list[int]]:
    """Returns the size and checksum of each file that ``rank`` wrote, by the file's name."""
    patterns = [f"__{rank}_*", rank_file(rank)]
    if rank == 0:
        patterns += [META_FILE, INDEX]
    return {path.name: size_and_checksum(path) for pattern in patterns for path in folder.glob(pattern)}


def find_damage(folder: Location, rank: int = 0, size: int = 1) -> str | None:
    """Returns what is wrong with the folder, or None. Each of ``size`` ranks verifies some of the files."""
    name = MANIFEST
    try:
        manifest = Manifest.read(folder)
        for name in sorted(manifest.files)[rank::size]:
            if size_and_checksum(manifest.files_in(folder) / name) != manifest.files[name]:
                return f"{name} fails its checksum"
    except StorageError:
        raise
    except PermissionError as error:
        raise Refused(f"{error.filename} cannot be read: {error.strerror}. Fix its permissions.") from None
    except OSError:
        return f"{name} is missing or unreadable"
    except BadManifest:
        return f"{MANIFEST} is unreadable"
    return None


def write_tensors(
    tensors: Mapping[str, Tensor], folder: Location, ranks: Ranks, store: RemoteFiles | None = None
) -> None:
    """Writes each rank's shards. Where several ranks hold the same values, the lowest one writes them.

    A remote ``folder`` is written through ``store``.
    """
    writer = _Writer(str(folder), sync_files=store is None)
    if store is not None:
        writer.fs, writer.path = store, str(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(
                dict(tensors),
                storage_writer=writer,
                planner=dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True),
                process_group=ranks.host_group,
                no_dist=ranks.size == 1,
            )
    except dcp.CheckpointException as error:
        raise _causes(error)[0] from None


def read_tensors(targets: Mapping[str, Tensor], folder: Location) -> None:
    """Fills ``targets``, by key. For a DTensor, only stored shards that overlap this rank's are read."""
    reader = Reader(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.load(dict(targets), storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        cause = reader.failure or _causes(error)[0]
        if isinstance(cause, Refused | MemoryError):
            raise cause from None
        raise Refused(f"{folder} cannot be read: {cause}. Resume from an earlier checkpoint.") from cause


def _causes(error: dcp.CheckpointException) -> list[BaseException]:
    return [failure[0] for failure in error.failures.values()]


class _Writer(dcp.FileSystemWriter):
    """Raises the file system's own error, such as that of a full disk."""

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        with raising_write_errors():
            return super().write_data(*args, **kwargs)


class Reader(dcp.FileSystemReader):
    """Reads the index safely. torch uses plain pickle, which would run whatever the file names."""

    failure: Exception | None = None
    """Why the index could not be read, which torch 2.11 does not pass on."""

    def __init__(self, folder: Location) -> None:
        super().__init__(str(folder))
        self.folder = folder
        if isinstance(folder, RemotePath):
            self.fs, self.path = RemoteFiles(), str(folder)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return _IndexUnpickler(io.BytesIO((self.folder / INDEX).read_bytes())).load()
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
    """Loads only the classes that an index is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_CLASSES.get(module, ()):
            raise Refused(
                f"The checkpoint's {INDEX} names {module}.{name}, and loading that could run code. "
                "Use a checkpoint that this program wrote."
            )
        return super().find_class(module, name)
