"""A run's folder: its lock, its config and its summary."""

import errno
import fcntl
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.app.recipe import Recipe, escaped
from trainer.chain import Refused
from trainer.engine import files


class RunFolder:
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
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)

    @property
    def has_checkpoint(self) -> bool:
        return any(self.checkpoints.glob("*.ckpt"))

    @property
    def holds_run(self) -> bool:
        return self.origin.exists() or self.has_checkpoint

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs, after proving that it can be written."""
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
                files.write_text(folder / ".trial", "trial")
                (folder / ".trial").unlink()
            except OSError as error:
                raise unwritable(folder, error) from error

    def _remove_if_unused(self) -> None:
        if not self.holds_run:
            for remove in (self._lock.unlink, self.checkpoints.rmdir):
                with suppress(OSError):
                    remove()

    def write_recipe(self, recipe: Recipe) -> None:
        config = OmegaConf.create(escaped(recipe.placed_in(self.path)))
        origin = {key: value for key, value in asdict(recipe).items() if key != "config"}
        files.write_text(self.config, OmegaConf.to_yaml(config))
        write_json(self.origin, origin)

    def read_recipe(self) -> Recipe | None:
        """None if config.yaml is missing or unreadable. Every checkpoint holds a copy."""
        with suppress(OSError, ValueError, yaml.YAMLError, OmegaConfBaseException):
            config: Any = OmegaConf.to_container(OmegaConf.load(self.config), resolve=True)
            if isinstance(config, dict) and "task" in config:
                return Recipe(config, **read_json(self.origin))
        return None

    def update_summary(self, **values: Any) -> dict[str, Any]:
        summary = {**_BLANK_SUMMARY, **read_json(self.summary), **values}
        if not summary.get("error"):
            summary.pop("error", None)
        write_json(self.summary, summary)
        return summary


_BLANK_SUMMARY = {
    "status": "running",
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
    """``root`` if it is a run, and the runs below it, with job 2 before job 10."""
    folders = [origin.parent for origin in root.rglob(RunFolder(root).origin.name)]
    return [RunFolder(path) for path in sorted(folders, key=lambda path: (len(str(path)), path))]


def unwritable(folder: object, error: OSError) -> Refused:
    return Refused(
        f"{folder} cannot be written: {error.strerror}. Fix that, or set another hydra.run.dir or "
        "hydra.sweep.dir."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def write_json(path: Path, value: dict[str, Any]) -> None:
    files.write_text(path, json.dumps(_strict(value), indent=2) + "\n")


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
