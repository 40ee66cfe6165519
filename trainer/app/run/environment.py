"""Writes environment.json: the software and the hardware that a run ran on."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from trainer.app.config.start_folder import start_folder
from trainer.app.run.folder import read_json, write_json

_PACKAGES = ("chain-trainer", "pytorch-lightning", "hydra-core", "omegaconf", "pydantic", "numpy")


def record_environment(path: Path, resumed: bool) -> None:
    """Writes the file. A resume keeps the first start's record, and adds its own under ``resumes``."""
    now = _describe()
    first = read_json(path) if resumed else {}
    write_json(path, {**first, "resumes": [*first.get("resumes", []), now]} if first else now)


def _describe() -> dict[str, Any]:
    packages = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    # Only this names the build, as in 2.11.0+cu130.
    packages["torch"] = str(torch.__version__)
    commit = _git("rev-parse", "HEAD")
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.orig_argv,
        "working_folder": str(start_folder()),
        "python": platform.python_version(),
        "packages": packages,
        "git_commit": commit,
        "git_dirty": commit and bool(_git("status", "--porcelain", "--untracked-files=no")),
        "hardware": {
            "platform": platform.platform(),
            "cpus": os.cpu_count(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
            "threads": torch.get_num_threads(),
            "gpus": [torch.cuda.get_device_name(index) for index in gpus],
            "cuda": torch.version.cuda,
        },
    }


def _git(*arguments: str) -> str | None:
    try:
        command = ["git", "--no-optional-locks", *arguments]
        # A saved run's working folder may be somebody else's, and git runs programs that .git/config names.
        done = subprocess.run(
            command, cwd=start_folder(), capture_output=True, text=True, timeout=5, check=True
        )
        return done.stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
