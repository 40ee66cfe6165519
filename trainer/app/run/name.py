"""The name of a new run's folder under outputs/."""

import hashlib
import os
import secrets
from argparse import Namespace
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path

from trainer.app.config.overrides import key_of
from trainer.app.run.folder import RunFolder, read_json


def new_run_name(arguments: Namespace, overrides: Sequence[str], resumes_itself: bool) -> str:
    """Returns a name made of the time, or of the SLURM job and the command if ``resumes_itself``.

    A requeued job thus gets the same name again, and another command of the same job gets another.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not resumes_itself:
        return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    # Release 0.1 named the folder after the job alone. A sweep there finds its jobs by their configs.
    earlier = RunFolder(Path("outputs", f"slurm-{job}"))
    if arguments.multirun and (earlier.path / "multirun.yaml").exists():
        return earlier.path.name
    if _identifying(read_json(earlier.origin).get("overrides", ())) == _identifying(overrides):
        return earlier.path.name
    words = [arguments.config_name, arguments.config_dir, arguments.config_path, *_identifying(overrides)]
    return f"slurm-{job}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"


def _identifying(overrides: Iterable[str]) -> list[str]:
    """Returns the overrides without those that can differ between nodes, or after a requeue."""
    kept = (line for line in overrides if not key_of(line).startswith(("cluster.", "hydra.")))
    return sorted(line.lstrip("+") for line in kept)
