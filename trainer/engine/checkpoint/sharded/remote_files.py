"""Lets ``torch.distributed.checkpoint`` stream its files to and from object storage."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem

from trainer.engine.checkpoint.files.remote import RemotePath, copy_file


class RemoteFiles(FileSystem):
    """A file system whose paths are URLs. torch's own for fsspec is private, and records no checksums."""

    def __init__(self) -> None:
        self.written: dict[str, list[int]] = {}
        """The size and the CRC-32 of each file that this rank has written, by its name."""

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with RemotePath(path).open(mode) as stream:
            yield stream
        if mode == "wb":
            self.written[stream.path.name] = [stream.size, stream.checksum]

    def init_path(self, path: Any) -> str:
        return str(path)

    def concat_path(self, path: Any, suffix: str) -> str:
        return f"{path}/{suffix}"

    def rename(self, path: Any, new_path: Any) -> None:
        old, new = RemotePath(path), RemotePath(new_path)
        copy_file(old, new)
        old.unlink()
        self.written[new.name] = self.written.pop(old.name)

    def mkdir(self, path: Any) -> None:
        """Does nothing, as a store has no folders."""

    def exists(self, path: Any) -> bool:
        return RemotePath(path).is_file()

    def rm_file(self, path: Any) -> None:
        RemotePath(path).unlink()
