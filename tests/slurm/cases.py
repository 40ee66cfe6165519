"""The scripts of docs/cluster.md under a real SLURM. ``make slurm`` runs this file; plain pytest does not."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.app.running import TOY, Project
from tests.slurm.probes import PAUSED_STEP

ROOT = Path(__file__).parents[2]
SRUN, TORCHRUN = re.findall(
    r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL
)
RUN = [*TOY, "+strategy=[dgc,ema]", "strategy.dgc.min_numel=100", "trainer.max_steps=6"]
WAIT = "+callbacks.wait._target_=tests.slurm.probes.WaitForSignal"
NOTE = "+callbacks.note._target_=tests.slurm.probes.NotePlacement"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def project(tmp_path, monkeypatch):
    if "ClusterName=loopback" not in Path(os.environ.get("SLURM_CONF", os.devnull)).read_text():
        pytest.exit("These cases submit and cancel jobs. Run them with: make slurm")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/app/project", tmp_path / "project"))
    yield Project(tmp_path / "project")
    for path in (*Path().glob("slurm-*.out"), *Path().glob("sweep/.submitit/*/*_log.*")):
        print(f"--- {path}\n{path.read_text()}")
    slurm("scancel", "--me")


def slurm(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def submit(script, *overrides, changes=()):
    for old, new in dict(changes).items():
        assert old in script
        script = script.replace(old, new)
    Path("train.sh").write_text(script)
    return slurm("sbatch", "--parsable", "train.sh", *overrides)


def wait_for_end(job):
    while slurm("squeue", "--noheader", f"--jobs={job}"):
        time.sleep(1)
    return dict(re.findall(r"(\w+)=(\S+)", slurm("scontrol", "show", "job", job)))


def signal_and_finish(project, job, ranks):
    """Signals the job as its time limit would, waits for its second start to end, and gives its folder."""
    while len(list(Path().glob("paused-*"))) < ranks:
        assert slurm("squeue", "--noheader", f"--jobs={job}"), "the job has ended before the signal"
        time.sleep(1)
    slurm("scancel", "--signal=USR1", job)
    ended = wait_for_end(job)
    assert (ended["JobState"], ended["Restarts"]) == ("COMPLETED", "1")
    assert f"at step {PAUSED_STEP}." in Path(f"slurm-{job}.out").read_text()
    (folder,) = Path().glob(f"outputs/slurm-{job}*")
    assert project.summary(folder)["world_size"] == ranks
    return folder


def test_the_whole_chain_on_real_text_is_requeued_and_ends_with_the_same_bits(project):
    run = [
        *("+strategy=[recompute,lamb,dgc,ema,amp]", "strategy.dgc.min_numel=512", "data.cache_dir=cache"),
        *("model.layers=2", "model.width=16", "model.heads=2", "model.dropout=0.1", "data.context=16"),
        *("trainer.max_steps=8", "trainer.log_every_n_steps=1", "trainer.limit_val_batches=2"),
    ]
    job = submit(SRUN, *run, WAIT, changes={"--ntasks-per-node=4": "--ntasks-per-node=2"})
    project.run(*run, "trainer.devices=4", "hydra.run.dir=whole")
    folder = signal_and_finish(project, job, ranks=4)
    project.assert_same_run("whole", folder)
    assert set(project.summary(folder)["chain"]) == {"recompute", "lamb", "dgc", "ema", "amp"}


@pytest.mark.parametrize(
    ("options", "placement"),
    [
        pytest.param(
            "--ntasks=3 --gpus-per-task=1",
            [["n1", 0, 1], ["n1", 1, 1], ["n2", 0, 1]],
            id="uneven-with-gpus-per-task",
        ),
        pytest.param(
            "--ntasks-per-node=2 --gpus-per-node=4 --distribution=cyclic",
            [["n1", 0, 4], ["n2", 0, 4], ["n1", 1, 4], ["n2", 1, 4]],
            id="cyclic",
        ),
    ],
)
def test_any_placement_is_requeued_and_ends_with_the_same_bits(project, options, placement):
    job = submit(SRUN, *RUN, WAIT, NOTE, changes={"--ntasks-per-node=4 --gpus-per-node=4": options})
    project.run(*RUN, f"trainer.devices={len(placement)}", "hydra.run.dir=whole")
    project.assert_same_run("whole", signal_and_finish(project, job, len(placement)))
    assert [json.loads(path.read_text()) for path in sorted(Path().glob("placement-*"))] == placement


def test_torchrun_under_srun_is_requeued_and_ends_with_the_same_bits(project):
    job = submit(TORCHRUN, *RUN, WAIT, changes={"--nproc-per-node=4": "--nproc-per-node=1"})
    project.run(*RUN, "trainer.devices=2", "hydra.run.dir=whole")
    project.assert_same_run("whole", signal_and_finish(project, job, ranks=2))


def test_a_sweeps_job_at_its_time_limit_is_requeued_and_the_others_run(project):
    pytest.importorskip("submitit")
    options = ("timeout_min=10", "max_num_timeout=3", "array_parallelism=1")
    launcher = ["hydra/launcher=submitit_slurm", *(f"hydra.launcher.{option}" for option in options)]
    # The second job starts after the first one's signal, and ends before the step that waits.
    grid = [*RUN[:-1], WAIT, "trainer.max_steps=6,2", "hydra.sweep.dir=sweep"]
    sweep, output = project.start("-m", *launcher, *grid, PYTHONPATH=str(ROOT))
    try:
        paused = Path("paused-0")
        while not (paused.exists() and paused.read_text()):
            assert sweep.is_alive(), output.read_text()
            time.sleep(1)
        # The id of an array's first task is not the array's, so the other task gets no signal.
        slurm("scancel", "--signal=USR2", paused.read_text())
        sweep.join()
    finally:
        sweep.kill()
    assert sweep.exitcode == 0, output.read_text()
    assert "0    finished" in output.read_text() and "1    finished" in output.read_text()
    assert f"Stopped by a signal after step {PAUSED_STEP}" in Path("sweep/0/train.log").read_text()
    project.run(*RUN, "hydra.run.dir=whole")
    project.assert_same_run("whole", "sweep/0")


def test_two_runs_in_one_allocation_get_two_folders(project):
    command = SRUN[SRUN.index("srun ") :].rstrip()
    both = f"{command} optimizer.lr=0.01\n{command} optimizer.lr=0.02"
    job = submit(SRUN, *RUN, changes={command: both, "--ntasks-per-node=4": "--ntasks-per-node=1"})
    assert wait_for_end(job)["JobState"] == "COMPLETED"
    first, second = map(project.summary, Path().glob(f"outputs/slurm-{job}*"))
    assert first["step"] == second["step"] == 6 and first["metrics"] != second["metrics"]


def test_an_interactive_shell_is_one_process_but_an_srun_typed_in_it_is_not(project):
    project.write(
        "count.py",
        "from trainer.app.launch.rendezvous import ClusterSettings, find_launch_environment\n"
        "launch = find_launch_environment(ClusterSettings(), 1)\n"
        "print(f'processes={launch.count if launch else 1}')\n",
    )
    typed = '[ "$SLURM_PROCID" = 0 ] || exit 0\npython count.py\nsrun --overlap python count.py\n'
    project.write("typed.sh", typed)
    # script gives srun the terminal that --pty needs.
    text = slurm("script", "--quiet", "--command", "srun --ntasks=2 --pty bash typed.sh", os.devnull)
    assert re.findall(r"processes=(\d)", text) == ["1", "2", "2"]
