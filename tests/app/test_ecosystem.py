"""Loggers, and Hydra's sweepers and launchers."""

import csv
import tempfile

import pytest
import yaml

from tests.app.running import TOY
from tests.processes import CONTEXT
from trainer.app.launch.gpus import free_gpus

SWEEP = ["-m", *TOY, "hydra.sweep.dir=sweep", "trainer.max_steps=4"]


def rates(project):
    paths = sorted(project.path.glob("sweep/*/config.yaml"))
    return [yaml.safe_load(path.read_text())["optimizer"]["lr"] for path in paths]


def test_loggers_go_on_with_their_own_runs(project):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    table = "table: {_target_: pytorch_lightning.loggers.CSVLogger, save_dir: logs}"
    project.write("conf/logger/both.yaml", f"defaults: [tensorboard@board]\n{table}")
    project.toy("run", "logger=both", "trainer.max_steps=6", event="3 0 self SIGTERM", code=143)
    project.run("resume=run")
    (board,), (table,) = project.path.glob("run/tensorboard/*"), project.path.glob("logs/*/*/metrics.csv")
    scalars = events.EventAccumulator(str(board)).Reload().Scalars("train_loss_step")
    with table.open() as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["train_loss_step"]]
    assert [event.step for event in scalars] == steps == list(range(6))


@pytest.mark.long
def test_an_optuna_sweep_on_two_ranks_resumes_to_its_total(project):
    pytest.importorskip("optuna")
    study = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=1",
        "hydra.sweeper.sampler.seed=1",
    ]
    command = [*SWEEP, *study, "optimizer.lr=interval(0.001,0.1)", "+strategy=ema", "trainer.devices=2"]
    project.run(*command, event="2 1 launcher SIGTERM", code=143)
    first = rates(project)
    assert "at step 2" in project.run(*command, "resume=auto").text
    project.run(*command, "resume=auto")
    assert rates(project)[:1] == first and len(set(rates(project))) == len(rates(project)) == 4
    losses = [project.summary(f"sweep/{job}")["metrics"]["val_loss"] for job in range(4)]
    result = yaml.safe_load((project.path / "sweep/optimization_results.yaml").read_text())
    assert result["best_value"] == min(losses)
    assert result["best_params"] == {"optimizer.lr": rates(project)[losses.index(min(losses))]}


def test_a_failed_trial_does_not_end_the_study(project):
    pytest.importorskip("optuna")
    study = ["hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_trials=5"]
    project.run(*SWEEP, *study, "hydra.sweeper.n_jobs=1", "optimizer.lr=-1,0.01", code=1)
    assert len(rates(project)) == 5 and set(rates(project)) == {-1, 0.01}
    assert "0.01" in (project.path / "sweep/optimization_results.yaml").read_text()


@pytest.mark.parametrize(("launcher", "package"), [("joblib", "joblib"), ("submitit_local", "submitit")])
@pytest.mark.long
def test_other_launchers_run_the_jobs(project, launcher, package):
    pytest.importorskip(package)
    command = [*SWEEP, f"hydra/launcher={launcher}", "trainer.devices=2", "task.fail_on_rank=1,null"]
    options = ["hydra.launcher.n_jobs=2"] if launcher == "joblib" else []
    text = project.run_fresh("-m", "trainer", *command, *options, code=1).text
    assert "0    failed" in text and "1    finished" in text
    assert [project.summary(f"sweep/{job}")["status"] for job in (0, 1)] == ["failed", "finished"]


def hold_gpus(folder, count, results, release):
    tempfile.tempdir = folder
    with free_gpus(count, visible=3, wait=True) as chosen:
        results.put(chosen)
        release.wait()


def test_jobs_side_by_side_get_different_gpus_or_wait(tmp_path):
    results, releases, jobs = CONTEXT.Queue(), [CONTEXT.Event() for _ in range(3)], []
    try:
        for count, release, expected in zip((2, 1, 2), releases, ([0, 1], [2], [0, 1]), strict=True):
            jobs.append(CONTEXT.Process(target=hold_gpus, args=(str(tmp_path), count, results, release)))
            jobs[-1].start()
            if len(jobs) == 3:
                jobs[-1].join(1)
                assert results.empty()
                releases[0].set()
            assert results.get(timeout=60) == expected
    finally:
        for job in jobs:
            job.kill()
