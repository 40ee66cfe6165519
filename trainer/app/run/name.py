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
    """A requeued SLURM job gets the same name again. Another command of the same job gets another."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not resumes_itself:
        return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    # Release 0.1 named the folder after the job alone. A sweep there finds its jobs by their configs.
    earlier = RunFolder(Path("outputs", f"slurm-{job}"))
    if arguments.multirun and (earlier.path / "multirun.yaml").exists():
        return earlier.path.name
    if _of_the_run(read_json(earlier.origin).get("overrides", ())) == _of_the_run(overrides):
        return earlier.path.name
    words = [arguments.config_name, arguments.config_dir, arguments.config_path, *_of_the_run(overrides)]
    return f"slurm-{job}-{hashlib.sha256(ascii(words).encode()).hexdigest()[:8]}"


def _of_the_run(overrides: Iterable[str]) -> list[str]:
    """Leaves out what can differ between nodes, or after a requeue on other nodes."""
    kept = (line for line in overrides if not key_of(line).startswith(("cluster.", "hydra.")))
    return sorted(line.lstrip("+") for line in kept)
