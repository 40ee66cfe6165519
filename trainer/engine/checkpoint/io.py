"""Lightning's checkpoint plugin, and the functions that verify and open a checkpoint file or folder."""

from contextlib import suppress
from typing import IO, Any, cast

from pytorch_lightning.plugins.io import TorchCheckpointIO

from trainer.engine.checkpoint.files import atomic, torch_file, transfer
from trainer.engine.checkpoint.files.remote import Location, RemotePath, location
from trainer.engine.checkpoint.files.torch_file import (
    CheckpointNotWritten,
    copy_to_memory,
    save_with_checksums,
)
from trainer.engine.checkpoint.sharded.lazy_tensor import read_unsharded
from trainer.engine.checkpoint.sharded.load import peek_folder
from trainer.engine.checkpoint.versions import FORMAT_VERSION

__all__ = [
    "FORMAT_VERSION",
    "CheckpointNotWritten",
    "SafeCheckpointIO",
    "copy_to_memory",
    "find_damage",
    "peek",
]

# How torch.save began a file before it wrote zip archives.
_LEGACY_MAGIC = b"\x80\x02\x8a\x0a"


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically, and verifies them before loading. A path may be an fsspec URL."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Writes beside ``path``, syncs, and then renames.

        Raises:
            CheckpointNotWritten: If the file system fails. A file that was at ``path`` is unchanged.
        """
        if storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        target = location(path)
        try:
            if isinstance(target, RemotePath):
                with transfer.uploading(target) as stream:
                    save_with_checksums(checkpoint, cast(IO[bytes], stream))
                return
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(target) as partial, partial.open("wb") as file:
                save_with_checksums(checkpoint, file)
        except OSError as error:
            raise CheckpointNotWritten(target, error) from error

    def load_checkpoint(self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None) -> Any:
        """Returns a file or a sharded folder as one ordinary checkpoint, with unsharded tensors on the CPU.

        Raises:
            Refused: If it is damaged or too new, or holds Python objects and ``weights_only`` is not False.
        """
        source = location(path)
        if is_web_address(path) or not source.exists() or _is_legacy_format(source):
            return super().load_checkpoint(str(path), weights_only=weights_only)
        torch_file.refuse_if_damaged(path, find_damage(source))
        checkpoint = peek(source, weights_only is not False)
        if source.is_dir():
            return read_unsharded(checkpoint)
        # Each rank needs only its own entry of these, so they stay on disk until it asks for that.
        chain = checkpoint.get("chain", {})
        per_rank = {key: chain.pop(key) for key in ("ranks", "replicas") if key in chain}
        checkpoint = copy_to_memory(checkpoint)
        if per_rank:
            checkpoint["chain"].update(per_rank)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        """Deletes a file or a folder, if it exists. A kill leaves no part of it under its name."""
        if (target := location(path)).exists():
            transfer.remove(target)


def is_web_address(path: Any) -> bool:
    """Whether ``path`` is a file for Lightning to download, and not a place in a store."""
    return str(path).startswith(("http://", "https://"))


def _is_legacy_format(path: Location) -> bool:
    # Whatever keeps the file from being read is reported by find_damage.
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_LEGACY_MAGIC)) == _LEGACY_MAGIC
    return False


def find_damage(path: Location) -> str | None:
    """Verifies the checksums of a checkpoint file or folder. Returns what is wrong, or None."""
    if not path.is_dir():
        return torch_file.find_damage(path)
    # It imports torch.distributed.checkpoint, which is slow.
    from trainer.engine.checkpoint.sharded import folder_format

    return folder_format.find_damage(path)


def peek(path: Location, weights_only: bool = True) -> dict[str, Any]:
    """Returns a checkpoint with its tensors still on disk: memory-mapped, or ``LazyTensor`` for a folder."""
    return peek_folder(path, weights_only) if path.is_dir() else torch_file.peek(path, weights_only)
