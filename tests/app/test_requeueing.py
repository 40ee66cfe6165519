"""The signal before a time limit, where it reaches the ranks through another program."""

import signal
from pathlib import Path

import pytest

from tests.app.running import TOY
from trainer.app.launch.requeue import warn_if_torchrun_drops_the_signal

SIGNAL_TO_PARENT = """
import os
import time
import pytorch_lightning as pl

class Signal(pl.Callback):
    def __init__(self, number):
        self.number = number

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 2 and trainer.is_global_zero:
            os.kill(os.getppid(), self.number)
            (supervisor,) = (each for each in trainer.callbacks if hasattr(each, "requests"))
            while not supervisor.requests.received:
                time.sleep(0.01)
"""
RUN = [*TOY, "trainer.max_steps=5"]


def signal_at_step_3(project, name):
    project.write("signalling.py", SIGNAL_TO_PARENT)
    number = int(getattr(signal, name))
    return [f"+callbacks.signal={{_target_:signalling.Signal,number:{number}}}"]


@pytest.mark.long
def test_torchrun_passes_the_signal_on_and_the_job_saves_and_requeues(project):
    project.write("bin/scontrol", '#!/bin/sh\necho "$@" > requeued\n')
    (project.path / "bin/scontrol").chmod(0o755)
    torchrun = [
        *("-m", "torch.distributed.run", "--signals-to-handle=SIGTERM,SIGUSR1", "--nproc-per-node=2"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ]
    run = [*RUN, "resume=auto", "hydra.run.dir=run", *signal_at_step_3(project, "SIGUSR1")]
    slurm = {"SLURM_JOB_ID": "77", "PATH": f"{project.path}/bin:/usr/bin:/bin"}
    text = project.run_fresh(*torchrun, "-m", "trainer", *run, code=1, **slurm).text
    assert (project.path / "requeued").read_text() == "requeue 77\n"
    assert project.checkpoint("run")["global_step"] == 3 and "would kill torchrun" not in text


def test_torchrun_under_slurm_without_that_option_gets_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    warn_if_torchrun_drops_the_signal()
    assert not caplog.text
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    warn_if_torchrun_drops_the_signal()
    assert "--signals-to-handle" in caplog.text


@pytest.mark.long
def test_submitit_requeues_a_signalled_job_which_ends_like_an_unbroken_one(project):
    pytest.importorskip("submitit")
    sweep = ["-m", "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]
    project.run(
        *sweep, *RUN, *signal_at_step_3(project, "SIGUSR2"), PYTHONPATH=str(Path(__file__).parents[2])
    )
    assert "Stopped by a signal after step 3" in (project.path / "sweep/0/train.log").read_text()
    project.run(*RUN, "hydra.run.dir=whole")
    project.assert_same_run("whole", "sweep/0")
