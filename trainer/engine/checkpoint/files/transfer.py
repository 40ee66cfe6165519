"""Replacing, copying and removing whole checkpoints, on a disk or in object storage.

After a kill at any moment, each name holds the old checkpoint or the new one.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.engine.checkpoint.files import atomic
from trainer.engine.checkpoint.files.manifest import VERSION, BadManifest, Manifest, new_version
from trainer.engine.checkpoint.files.remote import MANIFEST, Location, RemotePath, Stream, copy_file


def holds_checkpoint(folder: Location) -> bool:
    return any(folder.glob("*.ckpt"))


@contextmanager
def replacing(target: RemotePath, with_folder: bool) -> Iterator[None]:
    """Surrounds the writing of a checkpoint to a store, and deletes what it leaves unused."""
    previous = atomic.previous_of(target)
    # Some stores cannot have an object and a prefix of one name.
    changes_kind = target.is_file() if with_folder else target.is_dir()
    if changes_kind:
        move(target, previous)
    try:
        yield
    except Exception:
        with suppress(OSError):
            _erase_unused_versions(target)
        raise
    _erase_unused_versions(target)
    if previous.exists():
        remove(previous)


def commit(folder: RemotePath, manifest: Manifest) -> None:
    """Makes the version that ``manifest`` lists the checkpoint at ``folder``."""
    (folder / MANIFEST).write_bytes(manifest.to_text().encode())


@contextmanager
def uploading(target: RemotePath) -> Iterator[Stream]:
    """Yields a stream for a single-file checkpoint, which takes the name ``target`` once it is complete."""
    partial = atomic.partial_of(target)
    with target.parent.accessed() as (file_system, folder):
        # As Lightning does, for file systems that have folders.
        file_system.makedirs(folder, exist_ok=True)
    with partial.open("wb") as stream:
        yield stream
    with (
        replacing(target, with_folder=False),
        partial.accessed() as (_, source),
        target.accessed() as (file_system, path),
    ):
        file_system.mv(source, path)


def _erase_unused_versions(folder: RemotePath) -> None:
    if folder.is_file():
        return
    try:
        used = Manifest.read(folder).version
    except FileNotFoundError:
        used = None
    except BadManifest:
        # All files of a damaged checkpoint stay, for its owner to repair.
        return
    for path in folder.children():
        if VERSION.fullmatch(path.name) and path.name != used:
            path.erase()


def erase_leftovers(folder: Location) -> None:
    """Deletes what interrupted saves have left among the checkpoints in ``folder``."""
    if isinstance(folder, Path):
        for leftover in folder.glob(f".*{atomic.PARTIAL}"):
            atomic.erase(leftover)
        return
    for path in folder.children():
        if path.name.startswith(".") and path.suffix == atomic.PARTIAL:
            path.erase()
        elif path.suffix == ".ckpt":
            _erase_unused_versions(path)


def copy(source: Location, target: Location) -> None:
    """Copies an intact checkpoint, or any single file."""
    is_folder = source.is_dir()
    if isinstance(target, RemotePath):
        with replacing(target, is_folder):
            if is_folder:
                commit(target, _copy_files(source, target, new_version()))
            else:
                copy_file(source, target)
    elif isinstance(source, RemotePath):
        with atomic.replacing(target) as partial:
            if is_folder:
                partial.mkdir()
                atomic.write_text(partial / MANIFEST, _copy_files(source, partial, "").to_text())
            else:
                copy_file(source, partial)
    else:
        atomic.copy(source, target)


def _copy_files(source: Location, target: Location, version: str) -> Manifest:
    old = Manifest.read(source)
    new = Manifest(old.files, version)
    for name in old.files:
        copy_file(old.files_in(source) / name, new.files_in(target) / name)
    return new


def link(source: Location, target: Location) -> None:
    """Gives a checkpoint a second name. A store has no hard links, so there it is copied."""
    if isinstance(source, Path) and isinstance(target, Path):
        atomic.link(source, target)
    else:
        copy(source, target)


def copy_as_it_is(source: Location, target: Location) -> None:
    """Copies a checkpoint that may be damaged to an unused name on the same disk or store."""
    if isinstance(source, RemotePath) and source.is_dir():
        assert isinstance(target, RemotePath)
        for path in sorted(source.children(), key=lambda path: path.name == MANIFEST):
            for file in [path] if path.is_file() else path.children():
                copy_file(file, RemotePath(target.url + file.url.removeprefix(source.url)))
    else:
        copy(source, target)


def move(source: Location, target: Location) -> None:
    """Renames a checkpoint, which may be damaged."""
    if isinstance(source, Path):
        source.rename(str(target))
    else:
        remove(target)
        copy_as_it_is(source, target)
        remove(source)


def remove(path: Location) -> None:
    """Deletes a checkpoint, without ever leaving half of it under its name."""
    if isinstance(path, Path):
        atomic.remove(path)
        return
    if path.is_dir():
        (path / MANIFEST).unlink()
    path.erase()
