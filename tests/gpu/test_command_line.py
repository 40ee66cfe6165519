"""The command line on a GPU. It forks its jobs and ranks, which works only if CUDA has not started."""

import json

import pytest

from tests.app.running import Project
from tests.gpu.device import DEVICE, GPUS, ON_GPU

README_CHAIN = "[recompute,lamb,dgc,ema,amp]"
SMALL_GPT = [
    *("model.layers=2", "model.dropout=0.1", "data.context=16", "data.batch_size=2", "data.path=book.txt"),
    *("data.cache_dir=cache", "data.val_fraction=0.01", f"trainer.accelerator={DEVICE.type}"),
    *("trainer.max_steps=6", "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=3"),
    # Without this, CUDA's attention and embedding kernels sum in an order that changes from run to run.
    "trainer.deterministic=true",
]
needs_two_gpus = pytest.mark.skipif(GPUS == 1, reason="needs two GPUs")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("book.txt", "to be or not to be, that is the question\n" * 200)
    return project


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_two_gpus)], ids="ranks={}".format)
def test_a_sweep_forks_its_jobs_and_one_resumes_bit_for_bit(project, ranks):
    sweep = ["-m", f"+strategy=[],{README_CHAIN}", "hydra.sweep.dir=sweep"]
    project.run(*sweep, *SMALL_GPT, f"trainer.devices={ranks}")
    project.run("resume=sweep/1/checkpoints/step-3.ckpt", "hydra.run.dir=resumed")
    project.assert_same_run("sweep/1", "resumed")
    for run in ("sweep/0", "sweep/1", "resumed"):
        assert project.summary(run)["status"] == "finished"
        environment = json.loads((project.path / run / "environment.json").read_text())
        assert bool(environment["hardware"]["gpus"]) == ON_GPU
