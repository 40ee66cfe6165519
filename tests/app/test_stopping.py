"""Signals, dying ranks and divergence."""

import signal
import time

import pytest
import torch

RUN = ["+strategy=[gradient_merge,ema]", "trainer.max_steps=6", "trainer.val_check_interval=4"]


@pytest.mark.parametrize(
    ("options", "events"),
    [
        ([], {"self SIGTERM": 143, "self SIGINT": 130, "self SIGUSR1": 143}),
        (["data.num_workers=2"], {"group SIGTERM": 143, "group SIGINT": 130}),
        (
            ["trainer.devices=2"],
            {"self SIGTERM": 143, "self SIGINT": 130, "launcher SIGTERM": 143, "launcher SIGINT": 130},
        ),
        (
            ["trainer.devices=2", "data.num_workers=1"],
            {"group SIGTERM": 143, "group SIGINT": 130, "group SIGUSR1": 143},
        ),
    ],
)
def test_a_signal_saves_after_the_update_and_the_run_resumes_exactly(project, options, events):
    project.toy("whole", *RUN, *options)
    rank = int("trainer.devices=2" in options)
    for number, (action, code) in enumerate(events.items()):
        folder, step = f"run-{number}", 2 + number
        text = project.toy(folder, *RUN, *options, event=f"{step} {rank} {action}", code=code).text
        assert f"resume={folder}" in text and "Traceback" not in text
        assert project.summary(folder)["status"] == "interrupted"
        assert project.summary(folder)["step"] == project.checkpoint(folder)["global_step"] == step
        assert not project.survivors()
        project.run(f"resume={folder}")
        project.assert_same_run("whole", folder)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_second_ctrl_c_stops_at_once(project, devices):
    project.toy("run", *RUN, f"trainer.devices={devices}", event="2 0 group SIGINT SIGINT hang", code=130)
    assert project.summary("run")["status"] == "interrupted"
    assert not project.survivors()


def test_slurms_signal_requeues_a_job_that_will_resume(project):
    project.write("bin/scontrol", '#!/bin/sh\necho "$@" > requeued\n')
    (project.path / "bin/scontrol").chmod(0o755)
    slurm = {"SLURM_JOB_ID": "77", "PATH": f"{project.path}/bin:/usr/bin:/bin"}
    command = ["task=toy", "model=toy", "data=toy", *RUN, "resume=auto"]
    project.run(*command, event="2 0 self SIGUSR1", code=143, **slurm)
    assert (project.path / "requeued").read_text() == "requeue 77\n"
    assert "at step 2" in project.run(*command, **slurm).text


@pytest.mark.parametrize(("action", "words"), [("SIGKILL", "rank 1 died"), ("SIGSTOP", "rank 1 froze")])
@pytest.mark.long
def test_a_dead_or_frozen_rank_ends_the_job_and_is_named(project, action, words):
    options = ["trainer.devices=3", "cluster.timeout=6", "checkpoint.every_n_steps=1"]
    assert words in project.toy("run", *RUN, *options, event=f"3 1 self {action}", code=1).text
    assert words in project.summary("run")["error"] and project.summary("run")["status"] == "failed"
    assert project.checkpoint("run")["global_step"] == 2
    assert not project.survivors()


def test_no_rank_outlives_a_killed_launcher(project):
    options = ["trainer.devices=2", "data.num_workers=1"]
    project.toy("run", *RUN, *options, event="2 1 launcher SIGKILL hang", code=-signal.SIGKILL)
    assert not project.survivors()


@pytest.mark.parametrize(
    ("options", "end"), [([], 29), (["+strategy=amp"], 29), (["trainer.max_steps=9"], 9)]
)
def test_a_loss_that_stays_nan_fails_the_run_and_keeps_the_good_checkpoint(project, options, end):
    text = project.toy("run", "task.nan_from=5", "checkpoint.every_n_steps=2", *options, code=1).text
    assert "finite" in text and "Traceback" not in text
    assert (project.summary("run")["status"], project.summary("run")["step"]) == ("failed", end)
    checkpoint = project.checkpoint("run")
    assert checkpoint["global_step"] == 4 and all(
        map(torch.all, map(torch.isfinite, checkpoint["state_dict"].values()))
    )


def test_two_live_runs_cannot_share_a_folder(project):
    first, _ = project.start("task=toy", "model=toy", "data=toy", "hydra.run.dir=run", event="1 0 self hang")
    try:
        while first.is_alive() and not (project.path / "run/summary.json").exists():
            time.sleep(0.05)
        assert "another run is live" in project.toy("run", "resume=auto", code=2).text
    finally:
        first.kill()
        first.join()
    project.toy("run", "resume=auto", "trainer.max_steps=1")
