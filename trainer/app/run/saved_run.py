"""A saved run as a command finds it: its config, where its paths start, and how far it is trusted."""

import logging
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.app.config.saved import SavedConfig
from trainer.app.config.saved_paths import first_with_files
from trainer.app.config.trust import Origin, calls_in
from trainer.app.run.resume import Source

log = logging.getLogger("trainer")


@dataclass
class SavedRun:
    """The run that ``resume=`` or ``run=`` names. It is plain data, because node 0 sends it to the others."""

    saved_config: SavedConfig
    paths_from: str | None
    """The folder that its relative paths start from. None is the current one."""
    in_place: bool
    """Whether its folder lies where it was written."""
    code_folder: str
    """The folder that it imported the user's code from."""
    foreign_folder: str | None = None
    """Code in this folder may have come with the run."""
    local_calls: list[str] = field(default_factory=list)
    """What its config calls, if ``in_place``."""

    @classmethod
    def open(cls, source: Source, trust: bool) -> "SavedRun | None":
        """Reads the run's config and locates its files. Returns None for another program's checkpoint."""
        saved_config = source.saved_config(trust)
        if saved_config is None:
            return None
        here = os.getcwd()
        folder = source.folder
        if folder is None or not folder.is_in_place():
            # A config from elsewhere must not choose the store that this run writes to.
            saved_config = saved_config.with_checkpoint_url(str(source.store) if source.store else None)
        elif source.file is not None or saved_config.checkpoint_url(folder.path) is None:
            # A forked run's copies of checkpoints name its parent's store, and older configs lack the key.
            saved_config = saved_config.with_checkpoint_url(folder.checkpoint_url)
        paths_from = saved_config.working_folder if _can_enter(saved_config.working_folder) else here
        if folder is not None and folder.is_in_place():
            # A forked run holds copies of its parent's checkpoints, so only the folder's own config counts.
            own = (source.file and folder.read_saved_config()) or saved_config
            calls = [call.name for call in calls_in(own.config)]
            return cls(saved_config, _unless_here(paths_from), True, own.imports_from, None, calls)
        moved_to = folder.moved_working_folder(saved_config.working_folder) if folder else None
        candidates = [
            path for path in (saved_config.working_folder, moved_to, here) if path and _can_enter(path)
        ]
        paths_from = first_with_files(saved_config.config, candidates) or paths_from
        stayed = paths_from == saved_config.working_folder and _can_enter(saved_config.imports_from)
        code_folder = saved_config.imports_from if stayed else paths_from
        run = folder.path if folder else source.checkpoint().parent
        is_own_project = here in (saved_config.working_folder, moved_to)
        foreign = _foreign_folder(run.resolve(), is_own_project) if isinstance(run, Path) else None
        return cls(saved_config, _unless_here(paths_from), False, code_folder, foreign)

    @classmethod
    def from_first_node(cls, fields: dict[str, Any]) -> "SavedRun":
        """Rebuilds a ``SavedRun`` from the fields that node 0 sent."""
        run = cls(**{**fields, "saved_config": SavedConfig(**fields["saved_config"])})
        if run.paths_from is not None and not _can_enter(run.paths_from):
            # Without a shared disk, this node's copy of the project is where its command was started.
            run.paths_from = None
        return run

    def allow_imports(self, here: str, trust: bool) -> str:
        """Lets Python import from the run's project, if that is the user's. Returns the user's folder."""
        if not (self.in_place or trust) or not _can_enter(self.code_folder):
            return here
        if self.code_folder not in sys.path:
            sys.path.insert(sys.path.index(here) + 1, self.code_folder)
        self._warn_of_other_code(here)
        return self.code_folder

    def _warn_of_other_code(self, here: str) -> None:
        """Warns of modules that differ in the current folder, which Python searches before the run's."""
        files = {
            (_file_of(call.name, here), _file_of(call.name, self.code_folder))
            for call in calls_in(self.saved_config.config)
        }
        for used, original in files:
            if used and original and used.read_bytes() != original.read_bytes():
                log.warning(
                    f"The run was started with {original}, but the current folder has a different {used}, "
                    f"which comes first. To use the run's own code, start the command in {self.code_folder}."
                )

    def origin(self) -> Origin:
        return Origin(
            self.saved_config.config, frozenset(self.local_calls), self.code_folder, self.foreign_folder
        )


def _file_of(target: str, folder: str) -> Path | None:
    """Returns the source file in ``folder`` that a dotted name leads to, if there is one."""
    parts = target.split(".")
    if not all(part.isidentifier() for part in parts):
        return None
    for length in range(len(parts) - 1, 0, -1):
        module = Path(folder, *parts[:length])
        for file in (module / "__init__.py", module.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def _can_enter(folder: str) -> bool:
    return os.path.isabs(folder) and os.path.isdir(folder) and os.access(folder, os.X_OK)


def _unless_here(folder: str) -> str | None:
    return None if os.path.samefile(folder, ".") else folder


def _foreign_folder(run: Path, is_own_project: bool) -> str | None:
    """Returns the folder whose code may have come with the run: its own, or the one it was unpacked in.

    The current folder always counts as the user's.
    """
    here = Path.cwd()
    if here.is_relative_to(run):
        return None
    if run.is_relative_to(here) and not is_own_project:
        return str(here / run.relative_to(here).parts[0])
    return str(run)
