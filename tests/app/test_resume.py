"""Resuming from the command line, and the checkpoints that it relies on."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

CHAIN = [
    "+strategy=[recompute,lamb,dgc,ema,amp,clip]",
    "strategy.amp.dtype=fp16",
    "strategy.dgc.min_numel=100",
]
RUN = ["trainer.max_steps=8", "trainer.val_check_interval=3", "checkpoint.every_n_steps=1"]


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.long
def test_a_resume_from_every_step_gives_the_same_run(project, devices):
    project.toy("whole", *CHAIN, *RUN, f"trainer.devices={devices}", "checkpoint.keep=null", "data.size=34")
    for step in range(1, 9):
        project.run(f"resume=whole/checkpoints/step-{step}.ckpt", f"hydra.run.dir=from-{step}")
        project.assert_same_run("whole", f"from-{step}")


def test_a_finished_run_goes_on_as_if_it_had_never_ended(project):
    project.toy("whole", "scheduler=constant", "+strategy=ema", "trainer.max_steps=14")
    project.toy("run", "scheduler=constant", "+strategy=ema", "trainer.max_steps=4")
    for steps in (6, 14):
        project.run("resume=run", f"trainer.max_steps={steps}")
    states = [project.checkpoint(folder)["state_dict"] for folder in ("whole", "run")]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert project.summary("run")["metrics"] == project.summary("whole")["metrics"]
    assert [row["step"] for row in project.history("run")] == [str(step) for step in range(1, 15)]
    before = project.checkpoint("run")["state_dict"]
    assert "Nothing is left to train" in project.run("resume=run").text
    torch.testing.assert_close(project.checkpoint("run")["state_dict"], before, rtol=0, atol=0)
    assert project.summary("run")["status"] == "finished"


def test_overrides_apply_on_top_and_are_reported(project):
    project.toy(
        "run", "+strategy=[ema,clip]", "trainer.max_steps=4", "scheduler.warmup=0", "scheduler.final=0"
    )
    changes = ["optimizer.lr=0.5", "strategy.ema.decay=0.5", "~strategy.clip", "+strategy=recompute"]
    text = project.run("resume=run", "trainer.max_steps=8", *changes).text
    assert all(
        word in text
        for word in ("stretches", "optimizer.lr", "ema.decay", "strategy.clip", "strategy.recompute")
    )
    assert float(project.history("run")[4]["lr"]) == pytest.approx(0.25)
    assert project.summary("run")["chain"] == ["recompute", "ema"]
    project.run("resume=run", "trainer.max_steps=9", "scheduler=constant")
    assert float(project.history("run")[8]["lr"]) == 0.5


def test_references_follow_an_override_on_resume(project):
    cosine = "_target_: torch.optim.lr_scheduler.CosineAnnealingLR\nT_max: ${trainer.max_steps}\n"
    project.write("conf/scheduler/mine.yaml", cosine)
    project.toy("run", "scheduler=mine", "optimizer.lr=1e-2", "trainer.max_steps=3")
    project.run("resume=run", "trainer.max_steps=6")
    assert yaml.safe_load((project.path / "run/config.yaml").read_text())["scheduler"]["T_max"] == 6
    assert float(project.history("run")[3]["lr"]) == pytest.approx(5e-3)


@pytest.mark.long
def test_what_cannot_change_is_refused_by_key_and_touches_nothing(project):
    project.toy("run", "trainer.max_steps=3")
    before = project.files("run")
    for change, key in {
        "model.width=4": "model.width",
        "seed=1": "seed",
        "+task.weight=2.0": "task.weight",
        "optimizer.amsgrad=true": "optimizer.amsgrad",
        "optimizer=sgd": "optimizer",
        "+strategy=lamb": "strategy.lamb",
        "param_groups=[{match:[bias]}]": "param_groups",
        "trainer.max_steps=2": "trainer.max_steps",
        "data.size=25": "checkpoint.allow_changed_data",
    }.items():
        assert key in project.run("resume=run", "trainer.max_steps=5", change, code=2).text
    assert "resume=run" in project.toy("run", code=2).text
    assert project.files("run") == before
    project.run("resume=run", "trainer.max_steps=5", "data.size=25", "checkpoint.allow_changed_data=true")
    assert project.summary("run")["step"] == 5


def test_the_first_command_can_be_repeated_with_resume(project):
    project.toy("run", "+strategy=ema", "model.width=4", "trainer.max_steps=2", "resume=auto")
    project.toy("run", "+strategy=ema", "model.width=4", "trainer.max_steps=3", "resume=auto")
    project.toy("run", "+strategy=ema", "trainer.max_steps=4", "resume=run")
    assert [row["step"] for row in project.history("run")] == ["1", "2", "3", "4"]


def test_a_moved_folder_or_a_lone_checkpoint_resumes(project):
    project.toy("run", "trainer.max_steps=2")
    shutil.copy(project.path / "run/checkpoints/last.ckpt", project.path / "epoch=0, step=2.ckpt")
    (project.path / "run").rename(project.path / "déjà (vu)")
    project.run("resume=déjà (vu)", "trainer.max_steps=4")
    project.run("resume=epoch=0, step=2.ckpt", "trainer.max_steps=4", "hydra.run.dir=lone")
    assert project.summary("lone")["metrics"] == project.summary("déjà (vu)")["metrics"]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:900] + b"?" * 9 + data[909:]]
)
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(project, damage):
    project.toy("whole", *RUN)
    project.toy("run", *RUN, event="5 0 self SIGTERM", code=143)
    last = project.path / "run/checkpoints/last.ckpt"
    last.write_bytes(damage(last.read_bytes()))
    text = project.run("resume=run").text
    assert "last.ckpt is damaged" in text and "step-4.ckpt" in text
    project.assert_same_run("whole", "run")


def test_with_every_checkpoint_damaged_the_run_does_not_start_anew(project):
    project.toy("run", "trainer.max_steps=2")
    for path in (project.path / "run/checkpoints").iterdir():
        path.write_bytes(b"")
    assert "no intact checkpoint" in project.toy("run", "resume=auto", code=2).text


def test_a_full_disk_leaves_the_previous_checkpoint_whole(project):
    project.toy("whole", *RUN)
    text = project.toy("run", *RUN, event="5 0 fill-disk", code=1).text
    assert "last.ckpt" in text and "free some space" in text and "Traceback" not in text
    assert project.checkpoint("run")["global_step"] == 4 and project.summary("run")["status"] == "failed"
    assert not list(project.path.glob("run/checkpoints/.*"))
    project.run("resume=run")
    project.assert_same_run("whole", "run")


def test_an_unwritable_folder_is_refused_before_training(project):
    project.write("run/checkpoints", "a file in the way")
    assert "checkpoints cannot be written" in project.toy("run", code=2).text
    assert "cannot be written" in project.toy("run/checkpoints/below", code=2).text


def test_retention_keeps_the_newest_and_the_best(project):
    project.toy("run", *RUN, "checkpoint.keep=2", "checkpoint.monitor=val_step")
    project.run("resume=run", "trainer.max_steps=10", "hydra.run.dir=fork")
    for folder, newest in (("run", 8), ("fork", 10)):
        names = {path.stem for path in (project.path / folder / "checkpoints").iterdir()}
        assert names == {"last", "best", f"step-{newest}", f"step-{newest - 1}"}
        assert [project.checkpoint(folder, name)["global_step"] for name in ("last", "best")] == [newest, 3]


def test_going_back_to_an_older_checkpoint_loses_nothing(project):
    project.toy("run", *RUN)
    project.run("resume=run/checkpoints/step-6.ckpt", "trainer.max_steps=7")
    assert project.checkpoint("run")["global_step"] == len(project.history("run")) == 7
    assert project.checkpoint("run", "replaced-1/step-8")["global_step"] == 8


def test_a_monitor_that_is_never_logged_is_named(project):
    assert "Did you mean val_loss" in project.toy("run", *RUN, "checkpoint.monitor=val_los", code=2).text


def test_a_newer_format_is_refused(project):
    project.toy("run", "trainer.max_steps=1")
    torch.save(
        {**project.checkpoint("run"), "format_version": 99}, project.path / "run/checkpoints/last.ckpt"
    )
    assert "Upgrade" in project.run("resume=run", code=2).text


@pytest.mark.parametrize(
    "released", sorted(Path(__file__).parent.glob("released/format-*/")), ids=lambda path: path.name
)
def test_released_runs_still_resume(project, released):
    """Each folder holds a run that a release stopped at step 4, and the history of that run to its end."""
    shutil.copytree(released, project.path / "old")
    project.run("resume=old/stopped")
    for row, expected in zip(project.history("old/stopped"), project.history("old"), strict=True):
        for name in ("step", "lr", "train_loss_step", "val_loss", "residual_norm"):
            assert float(row.get(name) or 0) == pytest.approx(float(expected.get(name) or 0), rel=1e-3)


def test_a_schedule_in_epochs_still_ends_with_the_run_on_more_ranks(project):
    project.toy("run", "trainer.max_epochs=4", "scheduler=linear", event="14 0 self SIGTERM", code=143)
    project.run("resume=run", "trainer.devices=2", event="16 0 self SIGTERM", code=143)
    project.run("resume=run")
    last = project.history("run")[-1]
    assert last["step"] == "19" and float(last["lr"]) == pytest.approx(3e-3 / 18)
    assert "trainer.max_epochs=null" in project.run("resume=run", "trainer.max_steps=40", code=2).text


def test_a_branch_does_not_inherit_a_best_from_its_parents_future(project):
    project.toy("run", *RUN, "checkpoint.keep=null", "checkpoint.monitor=val_step", "checkpoint.mode=max")
    branch = ["-m", "resume=run/checkpoints/step-4.ckpt", "trainer.max_steps=5", "hydra.sweep.dir=sweep"]
    project.run(*branch, "optimizer.lr=0.1")
    assert "kept" in project.run(*branch, "optimizer.lr=0.2,0.1").text
    assert [project.checkpoint(f"sweep/{job}", "best")["global_step"] for job in (0, 1)] == [5, 5]
    assert "given twice" in project.run(*branch, "resume=auto", code=2).text


def test_a_callbacks_saved_state_does_not_undo_an_override(project):
    stop = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_step,patience:1}"
    project.toy("run", f"+callbacks.stop={stop}", "trainer.max_epochs=9")
    project.run("resume=run", "callbacks.stop.patience=3")
    assert project.summary("run")["step"] == 24


def test_a_run_that_is_ended_where_it_stopped_still_validates(project):
    project.toy("run", "trainer.max_steps=9", event="3 0 self SIGTERM", code=143)
    project.run("resume=run", "trainer.max_steps=3")
    assert project.summary("run")["status"] == "finished"
    assert project.summary("run")["metrics"]["val_loss"] == float(project.history("run")[2]["val_loss"])
