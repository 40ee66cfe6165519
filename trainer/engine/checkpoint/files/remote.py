"""Paths in object storage, through fsspec. Importing this does not import torch."""

import io
import posixpath
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from trainer.chain import Refused

MANIFEST = "manifest.json"
"""The file of a checkpoint folder that is written last."""

# torch reads a stored tensor's end before its start, so a cache that only reads ahead would fetch it twice.
_READ_OPTIONS = {"cache_type": "blockcache", "block_size": 1 << 23, "cache_options": {"maxblocks": 4}}


class StorageError(OSError, Refused):
    """The store does not answer or denies access. It must never be taken for a missing or damaged file."""

    def __init__(self, url: str, cause: str) -> None:
        Refused.__init__(self, f"{url} cannot be used: {cause}")
        self.url, self.strerror = url, cause

    __str__ = Refused.__str__

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.url, self.strerror)


@dataclass(frozen=True)
class RemotePath:
    """A URL, with those of ``Path``'s methods that checkpoints need.

    It keeps neither a connection nor a listing, because ranks are forked and other ranks write to the store.
    """

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(f"{self.url}/{name}")

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.url.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def resolve(self) -> "RemotePath":
        return self

    @contextmanager
    def accessed(self) -> Iterator[tuple[Any, str]]:
        """Yields fsspec's file system and the path in it, and turns its failures into ``StorageError``."""
        from fsspec.core import url_to_fs

        with self._reporting_failures():
            file_system, path = url_to_fs(self.url)
            file_system.invalidate_cache()
            yield file_system, path

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, StorageError):
            raise
        except ImportError as error:
            is_s3 = self.url.startswith(("s3://", "s3a://"))
            fix = (
                'Run pip install ".[s3]" in the clone of chain-trainer, or pip install s3fs'
                if is_s3
                else error
            )
            raise StorageError(self.url, f"its driver is not installed. {fix}.") from error
        except Exception as error:
            # Each store's client has exceptions of its own, such as those for the network and credentials.
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            raise StorageError(
                self.url, f"{cause}. Check the URL, the endpoint and the credentials."
            ) from error

    def is_file(self) -> bool:
        with suppress(FileNotFoundError), self.accessed() as (file_system, path):
            # fsspec's own isfile and exists answer False when the store cannot be reached.
            return file_system.info(path)["type"] == "file"
        return False

    def is_dir(self) -> bool:
        """Whether this is a checkpoint folder. Until it has its manifest, a folder does not exist."""
        return not self.is_file() and (self / MANIFEST).is_file()

    def exists(self) -> bool:
        return self.is_file() or (self / MANIFEST).is_file()

    def children(self) -> list["RemotePath"]:
        """Returns the objects and the prefixes one level down, unfinished checkpoint folders included."""
        with suppress(FileNotFoundError), self.accessed() as (file_system, path):
            listed = {name.rstrip("/") for name in file_system.ls(path, detail=False)} - {path}
            return [self / posixpath.basename(name) for name in sorted(listed)]
        return []

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        return (path for path in self.children() if fnmatchcase(path.name, pattern) and path.exists())

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, as a store has no folders. fsspec would create a bucket whose name is misspelt."""

    def read_bytes(self) -> bytes:
        with self.accessed() as (file_system, path):
            return file_system.cat_file(path)

    def write_bytes(self, data: bytes) -> None:
        """Writes the object in one request, so that it is replaced completely or not at all."""
        with self.accessed() as (file_system, path):
            file_system.pipe_file(path, data)

    def unlink(self) -> None:
        with self.accessed() as (file_system, path):
            file_system.rm_file(path)

    def erase(self) -> None:
        """Deletes this object, or all objects under this prefix."""
        with suppress(FileNotFoundError), self.accessed() as (file_system, path):
            for name in file_system.find(path):
                file_system.rm_file(name)

    def open(self, mode: str) -> "Stream":
        with self.accessed() as (file_system, path):
            return Stream(self, file_system.open(path, mode, **(_READ_OPTIONS if mode == "rb" else {})))


class Stream(io.RawIOBase):
    """An open object. It computes the checksum of what is written, which would be costly to download."""

    def __init__(self, path: RemotePath, file: Any) -> None:
        self.path = path
        self.file = file
        self.size = self.checksum = 0

    def readable(self) -> bool:
        return self.file.readable()

    def writable(self) -> bool:
        return self.file.writable()

    def seekable(self) -> bool:
        return self.file.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def readinto(self, buffer: Any) -> int:
        with self.path._reporting_failures():
            return self.file.readinto(buffer)

    def write(self, data: Any) -> int:
        with self.path._reporting_failures():
            written = self.file.write(data)
        self.size += written
        self.checksum = zlib.crc32(data, self.checksum)
        return written

    def close(self) -> None:
        super().close()
        with self.path._reporting_failures():
            self.file.close()


Location = Path | RemotePath


def location(path: Any) -> Location:
    """Returns a ``RemotePath`` for a URL, and a ``Path`` for anything else."""
    text = str(path).removeprefix("file://")
    return RemotePath(text.rstrip("/")) if "://" in text else Path(text)


def for_lightning(path: Location) -> Path | str:
    """Returns ``path`` as the Trainer's methods take it."""
    return path if isinstance(path, Path) else path.url


def copy_file(source: Location, target: Location) -> None:
    """Copies one file to or from a store. Within one store, the data does not pass through this process."""
    if isinstance(source, Path):
        assert isinstance(target, RemotePath)
        with target.accessed() as (file_system, path):
            file_system.put_file(str(source), path)
    elif isinstance(target, Path):
        with source.accessed() as (file_system, path):
            file_system.get_file(path, str(target))
    elif source.url.partition("://")[0] == target.url.partition("://")[0]:
        with source.accessed() as (_, source_path), target.accessed() as (file_system, path):
            file_system.cp_file(source_path, path)
    else:
        with on_disk(source) as copy:
            copy_file(copy, target)


@contextmanager
def on_disk(file: Location) -> Iterator[Path]:
    """Yields a local file itself, or a temporary copy of a remote one."""
    if isinstance(file, Path):
        yield file
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_file(file, Path(folder, "copy"))
        yield Path(folder, "copy")
