"""Writes the stopped runs of the present checkpoint format. Run it once, when FORMAT_VERSION is raised.

    python -m tests.app.released.record

Each folder has `stopped`, a run that a signal stopped after step 4 of 8, and the metrics.csv of the same run
without the stop. tests/app/test_resume.py resumes them.
"""

import shutil
from pathlib import Path

from tests.app.running import Project
from trainer.engine.checkpoint.versions import FORMAT_VERSION

HERE = Path(__file__).parent.resolve()
# Runs record their working folder, so it has a neutral name.
PROJECT = Path("/tmp/project")
COMMON = "trainer.max_steps=8 trainer.val_check_interval=3 trainer.devices=2 checkpoint.monitor=null"
RUNS = {
    f"format-{FORMAT_VERSION}": "+strategy=[diloco,ema,clip] strategy.diloco.k_steps=3",
    f"format-{FORMAT_VERSION}-sharded": "+strategy=[sharding,lamb,ema]",
}


def record(project, name):
    arguments = f"{COMMON} {RUNS[name]}".split()
    project.toy(f"{name}/stopped", *arguments, event="4 0 self SIGTERM", code=143)
    project.toy(f"{name}/finished", *arguments)
    # The log and the environment describe the machine, and step-4.ckpt repeats last.ckpt.
    left_out = shutil.ignore_patterns("train.log", "environment.json", "step-*.ckpt", "*.lock")
    shutil.copytree(PROJECT / name / "stopped", HERE / name / "stopped", ignore=left_out)
    shutil.copy(PROJECT / name / "finished/metrics.csv", HERE / name)


if __name__ == "__main__":
    shutil.copytree(HERE.parent / "project", PROJECT)
    try:
        for name in RUNS:
            record(Project(PROJECT), name)
    finally:
        shutil.rmtree(PROJECT)
