"""Builds ``trainer.profiler`` so that its results go to the run's folder."""

from pathlib import Path
from typing import Any

from pytorch_lightning.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler

from trainer.app.config import targets
from trainer.chain import Refused
from trainer.chain.errors import suggest

_BY_NAME: dict[str, type[Profiler]] = {
    "simple": SimpleProfiler,
    "advanced": AdvancedProfiler,
    "pytorch": PyTorchProfiler,
}


def build_profiler(setting: Any, run_folder: Path, node: int | None) -> Profiler | None:
    """Returns the profiler, or None if there is none.

    Args:
        setting: One of Lightning's names for a profiler, or a section with a ``_target_``.
        run_folder: The results go to its folder ``profiler``, unless the section has a ``dirpath``.
        node: This node's index in a run on several. Lightning's file names have only the local rank.
    """
    if not setting:
        return None
    if isinstance(setting, dict):
        profiler = targets.build("trainer.profiler", setting)
    elif kind := _BY_NAME.get(str(setting).lower()):
        profiler = kind()
    else:
        raise Refused(f"trainer.profiler={setting}: unknown. {suggest(str(setting), _BY_NAME, 'Profilers')}")
    profiler.dirpath = getattr(profiler, "dirpath", None) or run_folder / "profiler"
    # Without a file name, Lightning sends the table to a logger that a run does not show.
    default_name = "profile" if node is None else f"profile-node{node}"
    profiler.filename = getattr(profiler, "filename", None) or default_name
    return profiler
