"""A run's folder: its lock, its config and its summary."""

import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.app.config.limits import MAX_CHARACTERS, MAX_DEPTH, check_yaml, limited_interpolation
from trainer.app.config.saved import SavedConfig, calls_resolver, escaped, strings_in
from trainer.app.config.start_folder import start_folder
from trainer.app.config.yaml_files import read_text
from trainer.chain import Refused
from trainer.engine.checkpoint.files import atomic
from trainer.engine.checkpoint.files.remote import Location, location
from trainer.engine.checkpoint.files.transfer import holds_checkpoint

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule

# Indents and quotes make a saved file larger than the text that it holds.
_MAX_RECORD_BYTES = 2 * MAX_CHARACTERS
# The wording of release 0.1's train.log.
_FIRST_STEP_LINE = re.compile(r"\[[^]]*\] Training [\d,]+ parameters .*?, on \d+ x \w+, in (.+)")


class RunFolder:
    """The paths of a run's files. As text, it is its path relative to where the command was started."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.abspath(path))
        self.config = self.path / "config.yaml"
        self.origin = self.path / ".recipe.json"
        self.summary = self.path / "summary.json"
        self.environment = self.path / "environment.json"
        self.log = self.path / "train.log"
        self.checkpoints = self.path / "checkpoints"
        self._lock = self.path / ".lock"

    def __str__(self) -> str:
        start = start_folder()
        return str(self.path.relative_to(start) if self.path.is_relative_to(start) else self.path)

    @property
    def checkpoint_url(self) -> str | None:
        """The ``checkpoint.url`` that the run last had."""
        url = read_json(self.origin).get("checkpoint_url")
        return url if isinstance(url, str) else None

    def find_checkpoints(self) -> Location:
        """Returns where the run's checkpoints are. A folder from elsewhere must not choose a store to use."""
        url = self.checkpoint_url
        if url and self.is_in_place() and holds_checkpoint(location(url)):
            return location(url)
        return self.checkpoints

    @property
    def has_checkpoint(self) -> bool:
        return holds_checkpoint(self.find_checkpoints())

    @property
    def holds_run(self) -> bool:
        return self.origin.exists() or self.has_checkpoint

    def is_in_place(self) -> bool:
        """Whether the folder lies where it was written, so that it is taken for the user's own."""
        # Under /proc, one name would lead to the current folder on every machine.
        paths = [path for path in self._written_at() if path.parts[1:2] != ("proc",)]
        return any(os.path.realpath(path) == os.path.realpath(self.path) for path in paths)

    def moved_working_folder(self, working_folder: str) -> str | None:
        """Returns where ``working_folder`` is now, if it held this folder and was moved with it."""
        for path in self._written_at():
            if path.is_relative_to(working_folder):
                below = path.relative_to(working_folder).parts
                depth = len(self.path.parts) - len(below)
                if self.path.parts[depth:] == below:
                    return str(Path(*self.path.parts[:depth]))
        return None

    def _written_at(self) -> list[Path]:
        """Returns the absolute paths at which the folder says that it was written."""
        origin = read_json(self.origin)
        names = [str(origin["folder"])] if "folder" in origin else self._written_at_by_log(origin)
        return [Path(os.path.normpath(name)) for name in names if os.path.isabs(name) and "\0" not in name]

    def _written_at_by_log(self, origin: dict[str, Any]) -> list[str]:
        """Release 0.1 named the folder only in its log, as seen from the folder that it was started in."""
        names = [f"outputs/{self.path.name}"]
        if self.log.is_file():
            with suppress(OSError), self.log.open(encoding="utf-8", errors="replace") as log:
                names += [match[1] for match in map(_FIRST_STEP_LINE.match, log) if match]
        starts = [origin]
        resumes = read_json(self.environment).get("resumes")
        if isinstance(resumes, list):
            starts += [start for start in resumes[-1:] if isinstance(start, dict)]
        return [os.path.join(str(start.get("working_folder")), names[-1]) for start in starts]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Locks the folder against other runs, and checks that it can be written."""
        for path in (self.log, self.path / "metrics.csv", self._lock):
            if path.is_symlink() and not self.is_in_place():
                raise Refused(f"{path} is a link, so the run would write to another file. Remove the link.")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            self._take_lock(descriptor)
            try:
                self._try_writing()
                yield
            finally:
                self._remove_if_unused()
        finally:
            os.close(descriptor)

    def _take_lock(self, descriptor: int) -> None:
        # The kernel drops this kind of lock with its process, and forked workers do not inherit it.
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means a file system without locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise Refused(
                    f"{self} is locked: another run is live in it. Stop that one, or set another "
                    "hydra.run.dir."
                ) from None

    def _try_writing(self) -> None:
        for folder in (self.path, self.checkpoints):
            try:
                folder.mkdir(exist_ok=True)
                atomic.write_text(folder / ".trial", "trial")
                (folder / ".trial").unlink()
            except OSError as error:
                raise unwritable(folder, error) from error

    def _remove_if_unused(self) -> None:
        if not self.holds_run:
            for remove in (self._lock.unlink, self.checkpoints.rmdir):
                with suppress(OSError):
                    remove()

    def write_saved_config(self, saved_config: SavedConfig) -> None:
        """Writes config.yaml, and beside it the other fields of ``saved_config``."""
        config = OmegaConf.create(escaped(saved_config.with_run_folder(self.path)))
        origin = {key: value for key, value in asdict(saved_config).items() if key != "config"}
        if url := saved_config.checkpoint_url(self.path):
            origin["checkpoint_url"] = url
        atomic.write_text(self.config, OmegaConf.to_yaml(config))
        write_json(self.origin, {**origin, "folder": str(self.path)})

    def read_saved_config(self) -> SavedConfig | None:
        """Returns the saved config, or None if config.yaml is unreadable. Checkpoints hold a copy."""
        try:
            text = read_text(self.config, _MAX_RECORD_BYTES)
            check_yaml(text, self.config)
            with limited_interpolation(self.config):
                saved = OmegaConf.create(text)
                self._check_resolvers(OmegaConf.to_container(saved))
                config = OmegaConf.to_container(saved, resolve=True)
        except Refused:
            raise
        except (OSError, ValueError, AssertionError, yaml.YAMLError, OmegaConfBaseException):
            return None
        if not isinstance(config, dict) or "task" not in config:
            return None
        return SavedConfig.from_saved({**read_json(self.origin), "config": config}, self)

    def _check_resolvers(self, config: Any) -> None:
        """A run saves resolved values, so a resolver in its config was put there by hand."""
        for path, text in strings_in(config):
            if calls_resolver(text) and not self.is_in_place():
                raise Refused(
                    f"{self.config}: {'.'.join(map(str, path))} calls a resolver, which could read your "
                    "environment. Write the value there in its place."
                )

    def update_summary(self, **values: Any) -> dict[str, Any]:
        """Sets ``values`` in summary.json, and returns the whole summary."""
        summary = {**_BLANK_SUMMARY, **read_json(self.summary), **values}
        for key in ("error", "limit_reached"):
            if not summary.get(key):
                summary.pop(key, None)
        write_json(self.summary, summary)
        return summary


_BLANK_SUMMARY: dict[str, Any] = {
    "status": "running",
    "stop_reason": None,
    "step": 0,
    "metrics": {},
    "chain": [],
    "world_size": None,
    "seconds": 0.0,
    "samples_per_second": None,
    "peak_memory_bytes": None,
    "bytes_sent_per_step": None,
}


def runs_under(root: Path) -> list[RunFolder]:
    """Returns ``root`` if it is a run, and the runs below it, with job 2 before job 10."""
    folders = [origin.parent for origin in root.rglob(RunFolder(root).origin.name)]
    return [RunFolder(path) for path in sorted(folders, key=lambda path: (len(str(path)), path))]


def unwritable(folder: object, error: OSError) -> Refused:
    """Returns the refusal for a folder that cannot be written."""
    return Refused(
        f"{folder} cannot be written: {error.strerror}. Fix that, or set another hydra.run.dir or "
        "hydra.sweep.dir."
    )


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty dict if it is missing or damaged."""
    try:
        value = json.loads(read_text(path, _MAX_RECORD_BYTES))
    except Refused:
        raise
    except RecursionError:
        raise Refused(f"{path} nests deeper than {MAX_DEPTH} levels. Flatten it.") from None
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def save_data_facts(data: "LightningDataModule", folder: Path) -> None:
    """Writes the data module's state, such as label names, to data.json, if JSON can hold it."""
    with suppress(TypeError, ValueError, AttributeError):
        if facts := data.state_dict():
            write_json(folder / "data.json", facts)


def write_json(path: Path, value: dict[str, Any]) -> None:
    """Writes ``value`` atomically, with null in place of NaN and infinity, which JSON lacks."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    atomic.write_text(path, json.dumps(finite, indent=2) + "\n")
