"""One file in ``torch.save``'s format: writing it with checksums, verifying it, and reading it lazily."""

import ctypes
import mmap
import pickle
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

import torch

from trainer.chain import Refused
from trainer.chain.trees import Keys, map_leaves
from trainer.engine.checkpoint import versions
from trainer.engine.checkpoint.files.remote import Location, RemotePath, StorageError, on_disk
from trainer.engine.checkpoint.memory import spool

_RELEASE_EVERY_BYTES = 1 << 20
_MAX_REPEATED_VALUES = 10_000_000
_MAX_DEPTH = 100


class CheckpointNotWritten(OSError):
    """Writing the checkpoint at ``path`` failed because of ``cause``. Earlier checkpoints are unchanged."""

    def __init__(self, path: Location, cause: OSError) -> None:
        self.origin = path, cause
        fix = "make the store usable" if isinstance(path, RemotePath) else "free some space or fix the folder"
        super().__init__(
            cause.errno,
            f"Could not write {path}: {str(cause.strerror or cause).rstrip('.')}. Earlier checkpoints are "
            f"intact: {fix}, then resume",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # The rank that failed sends this error to the others.
        return type(self), self.origin


class _PageReleasingFile:
    """A file that frees the memory of spooled tensors as soon as they are written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._unreleased = 0
        self.flush = file.flush

    def write(self, data: memoryview) -> int:
        written = self._file.write(data)
        self._unreleased += written
        if self._unreleased >= _RELEASE_EVERY_BYTES:
            spool.release_pages()
            self._unreleased = 0
        return written


@contextmanager
def raising_write_errors() -> Iterator[None]:
    """Raises the file system's own error, such as that of a full disk, if ``torch.save`` fails inside."""
    try:
        yield
    except RuntimeError as error:
        # Closing the archive fails too, and hides the real cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def save_with_checksums(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    """Calls ``torch.save`` with CRC-32 checksums on, whatever the user's setting is."""
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        with raising_write_errors():
            torch.save(checkpoint, cast(IO[bytes], _PageReleasingFile(file)))
    finally:
        torch.serialization.set_crc32_options(checksums)


def find_damage(path: Location) -> str | None:
    """Returns what is wrong with the file, or None. Unlike ``torch.load``, it verifies every checksum."""
    try:
        with on_disk(path) as file, zipfile.ZipFile(file) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return "it is not a checkpoint"
            # torch can be told to write no checksums.
            has_checksums = any(record.CRC for record in archive.infolist())
            return "its contents fail their checksum" if has_checksums and archive.testzip() else None
    except StorageError:
        raise
    except PermissionError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. Fix its permissions.") from None
    except Exception:
        # A damaged header can make zipfile raise almost anything, even from decompression or decryption.
        return "it is cut short, or is not a checkpoint"


def refuse_if_damaged(path: object, damage: str | None) -> None:
    """Raises ``Refused`` if ``damage``, a result of ``find_damage``, says that something is wrong."""
    if damage:
        raise Refused(f"{path} is damaged: {damage}. Resume from an earlier checkpoint.")


def peek(path: Location, weights_only: bool) -> dict[str, Any]:
    """Returns the file's contents in the present format, with its tensors memory-mapped.

    Raises:
        Refused: If the file is damaged or too new, or holds Python objects although ``weights_only`` is set.
    """
    # A mapping outlives the temporary copy of a remote file.
    with on_disk(path) as file:
        checkpoint = _load(file, path, weights_only)
    _check_nesting(checkpoint, path)
    return versions.migrate(checkpoint, path)


def _load(file: Path, path: Location, weights_only: bool) -> Any:
    try:
        return torch.load(file, map_location="cpu", mmap=True, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(file))
        raise Refused(
            f"{path} holds Python objects ({names}), and loading those can run code. If you trust the file, "
            "set checkpoint.trust=true, or pass weights_only=False to the Trainer's method."
        ) from error
    except (RuntimeError, UnicodeDecodeError) as error:
        raise Refused(
            f"{path} is damaged: torch cannot read it. Resume from an earlier checkpoint."
        ) from error


def _check_nesting(checkpoint: Any, path: Location) -> None:
    """Refuses a tiny file that would take forever to walk. Pickle stores a repeated container only once."""
    sizes: dict[int, int] = {}
    repeated = 0

    def size_of(value: Any, depth: int) -> int:
        nonlocal repeated
        if not isinstance(value, dict | list | tuple):
            return 1
        if id(value) in sizes:
            repeated += sizes[id(value)]
        elif depth < _MAX_DEPTH:
            items = value.values() if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum(size_of(item, depth + 1) for item in items)
        if id(value) not in sizes or repeated > _MAX_REPEATED_VALUES:
            raise Refused(
                f"{path} is not a usable checkpoint: its lists and dicts are nested over {_MAX_DEPTH} deep, "
                f"or repeat over {_MAX_REPEATED_VALUES:,} values. Use another checkpoint."
            )
        return sizes[id(value)]

    size_of(checkpoint, 0)


def copy_to_memory(tree: Any) -> Any:
    """Returns ``tree`` with its memory-mapped tensors copied into ordinary memory.

    Tensors that share a storage still do. Only one storage at a time is in memory twice.
    """
    copies: dict[int, torch.UntypedStorage] = {}

    def read(_: Keys, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_quantized:
            return value
        mapped = value.untyped_storage()
        if mapped.resizable() or not mapped.nbytes():
            return value
        if mapped.data_ptr() not in copies:
            copies[mapped.data_ptr()] = mapped.clone()
            _release_pages(mapped)
        storage = copies[mapped.data_ptr()]
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())

    return map_leaves(tree, read)


def _release_pages(storage: torch.UntypedStorage) -> None:
    """Frees a mapped storage's pages, which otherwise count as used memory until the file is unmapped."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
