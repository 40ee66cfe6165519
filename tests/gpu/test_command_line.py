"""The command line on a GPU. It forks its jobs and ranks, which works only if CUDA has not started."""

import json

import pytest
import torch

from tests.app.running import Project
from tests.gpu.device import DEVICE, GPUS, ON_GPU, needs_a_gpu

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


@needs_a_gpu
def test_tf32_changes_only_the_rounding(project):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    project.run("-m", "trainer.matmul_precision=highest,high", "hydra.sweep.dir=sweep", *SMALL_GPT)
    fp32, tf32 = (project.summary(f"sweep/{job}")["metrics"]["val_loss"] for job in (0, 1))
    assert tf32 != fp32 and tf32 == pytest.approx(fp32, rel=0.02)


@needs_a_gpu
def test_a_plan_forecasts_the_memory_of_attention_with_dropout(project, record_property):
    # At this context, attention that kept its whole matrix would take several times as much.
    project.write("book.txt", "to be or not to be, that is the question\n" * 20_000)
    config = [*SMALL_GPT, "model.layers=6", "model.width=256", "data.context=1024", "data.batch_size=8"]
    project.run("command=plan", "hydra.run.dir=plan", *config)
    project.run("hydra.run.dir=run", *config)
    planned = json.loads((project.path / "plan/plan.json").read_text())["total_bytes"]
    measured = project.summary("run")["peak_memory_bytes"]
    record_property("planned over measured", f"{planned / measured:.2f}")
    assert planned == pytest.approx(measured, rel=0.3)
