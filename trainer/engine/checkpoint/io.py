"""Reading and writing checkpoint files safely."""

import ctypes
import mmap
import pickle
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO

from trainer.chain import Refused
from trainer.engine.checkpoint import atomic, spool
from trainer.engine.checkpoint.sharded.lazy_tensor import read_whole, resolve_references

FORMAT_VERSION = 1

_RELEASE_EVERY_BYTES = 1 << 20
_MOST_REPEATED_VALUES, _MOST_DEPTH = 10_000_000, 100


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes beside the target, syncs, then renames. Remote paths are left to Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = Path(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(target) as partial, partial.open("wb") as file:
                save_with_checksums(checkpoint, file)
        except OSError as error:
            raise CheckpointNotWritten(target, error) from error

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        if "://" in str(path) or not Path(path).exists() or _is_before_zip_format(Path(path)):
            return super().load_checkpoint(path, weights_only=weights_only)
        if damage := find_damage(Path(path)):
            raise Refused(f"{path} is damaged: {damage}. Resume from an earlier checkpoint.")
        checkpoint = peek(Path(path), weights_only is not False)
        if Path(path).is_dir():
            return read_whole(checkpoint)
        # Each rank needs only its own share, so that part stays on disk until it is asked for.
        chain = checkpoint.get("chain", {})
        shares = {key: chain.pop(key) for key in ("ranks", "replicas") if key in chain}
        checkpoint = read_in(checkpoint)
        chain.update(shares)
        return checkpoint


class CheckpointNotWritten(OSError):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.origin

    def __init__(self, path: Path, cause: OSError) -> None:
        self.origin = path, cause
        super().__init__(
            cause.errno,
            f"Could not write {path}: {cause.strerror or cause}. Earlier checkpoints are whole: "
            "free some space or fix the folder, then resume",
        )


class _ReleasingSpool:
    """A file that hands back the memory of spooled tensors as soon as they are written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.flush = file, file.flush
        self._unreleased = 0

    def write(self, data: memoryview) -> int:
        written = self._file.write(data)
        self._unreleased += written
        if self._unreleased >= _RELEASE_EVERY_BYTES:
            spool.release_pages()
            self._unreleased = 0
        return written


def save_with_checksums(checkpoint: dict[str, Any], file: IO[bytes]) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, cast(IO[bytes], _ReleasingSpool(file)))
    except RuntimeError as error:
        # Closing the archive fails too, and hides the real cause.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise
    finally:
        torch.serialization.set_crc32_options(checksums)


def _is_before_zip_format(path: Path) -> bool:
    # Whatever keeps the file from being read is reported by find_damage.
    with suppress(OSError), path.open("rb") as file:
        return file.read(4) == b"\x80\x02\x8a\x0a"
    return False


def find_damage(path: Path) -> str | None:
    """Checks every record against its checksum, which ``torch.load`` does not."""
    if path.is_dir():
        from trainer.engine.checkpoint.sharded import folder_format

        return folder_format.find_damage(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return "it is not a checkpoint"
            # torch can be told to write no checksums.
            checked = any(record.CRC for record in archive.infolist())
            return "its contents fail their checksum" if checked and archive.testzip() else None
    except PermissionError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}. Fix its permissions.") from None
    except Exception:
        # A damaged header can send zipfile down any of its paths, decompression and decryption included.
        return "it is cut short, or is not a checkpoint"


def peek(path: Path, weights_only: bool = True) -> dict[str, Any]:
    """The checkpoint with its tensors still on disk. Those of a folder are ``Stored``."""
    if path.is_dir():
        return _peek_folder(path, weights_only)
    try:
        checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        names = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(path))
        raise Refused(
            f"{path} holds Python objects ({names}), and loading those can run code. If you trust the file, "
            "set checkpoint.trust=true, or pass weights_only=False to the Trainer's method."
        ) from error
    except (RuntimeError, UnicodeDecodeError) as error:
        raise Refused(
            f"{path} is damaged: torch cannot read it. Resume from an earlier checkpoint."
        ) from error
    _refuse_endless(checkpoint, path)
    version = checkpoint.get("format_version", 0) if isinstance(checkpoint, dict) else 0
    if version > FORMAT_VERSION:
        raise Refused(
            f"{path} has checkpoint format version {version}, newer than the version {FORMAT_VERSION} that "
            "this release reads. Upgrade chain-trainer."
        )
    return checkpoint


def _refuse_endless(checkpoint: Any, path: Path) -> None:
    """Pickle stores a container once however often it occurs, so a tiny file can take forever to walk."""
    sizes: dict[int, int] = {}
    repeated = 0

    def size_of(value: Any, depth: int) -> int:
        nonlocal repeated
        if not isinstance(value, dict | list | tuple):
            return 1
        if id(value) in sizes:
            repeated += sizes[id(value)]
        elif depth < _MOST_DEPTH:
            items = value.values() if isinstance(value, dict) else value
            sizes[id(value)] = 1 + sum(size_of(item, depth + 1) for item in items)
        if id(value) not in sizes or repeated > _MOST_REPEATED_VALUES:
            raise Refused(
                f"{path} is not a usable checkpoint: its lists and dicts are nested over {_MOST_DEPTH} deep, "
                f"or repeat over {_MOST_REPEATED_VALUES:,} values. Use another checkpoint."
            )
        return sizes[id(value)]

    size_of(checkpoint, 0)


def _peek_folder(folder: Path, weights_only: bool) -> dict[str, Any]:
    from trainer.engine.checkpoint.sharded.folder_format import REST, rank_file

    checkpoint = resolve_references(read_in(peek(folder / REST, weights_only)), folder)
    if count := checkpoint["chain"].pop("rank_files"):
        checkpoint["chain"]["ranks"] = [peek(folder / rank_file(rank), weights_only) for rank in range(count)]
    return checkpoint


def read_in(value: Any) -> Any:
    """``value`` with its tensors in ordinary memory, holding no more than one of them twice at a time."""
    return _read_in(value, {})


def _read_in(value: Any, storages: dict[int, torch.UntypedStorage]) -> Any:
    if isinstance(value, dict):
        for key in value:
            value[key] = _read_in(value[key], storages)
    elif type(value) in (list, tuple):
        return type(value)(_read_in(item, storages) for item in value)
    elif type(value) is torch.Tensor and value.layout == torch.strided and not value.is_quantized:
        mapped = value.untyped_storage()
        if not mapped.resizable() and mapped.nbytes():
            if mapped.data_ptr() not in storages:
                storages[mapped.data_ptr()] = mapped.clone()
                _release_pages(mapped)
            own = storages[mapped.data_ptr()]
            return value.new_empty(0).set_(own, value.storage_offset(), value.shape, value.stride())
    return value


def _release_pages(storage: torch.UntypedStorage) -> None:
    """Pages of a mapped file count as this process's memory until the whole file is unmapped."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
