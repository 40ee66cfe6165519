"""A run says why it ended, and its advice works as printed."""

import os
import re
import shlex

import pytest

from tests.app.test_resume_with_callbacks import STOP
from trainer.app.config.schema import TrainerSettings

HALT = """
import pytorch_lightning as pl

class Halt(pl.Callback):
    def on_train_batch_end(self, trainer, *args):
        trainer.should_stop |= trainer.global_step == 1
"""
CASES = {
    "max_steps": (["trainer.max_steps=2", "trainer.max_epochs=1"], "reached trainer.max_steps=2"),
    "max_epochs": (["trainer.max_epochs=1", "trainer.max_steps=500"], "reached trainer.max_epochs=1"),
    "max_time": (["trainer.max_time={milliseconds:1}", "trainer.max_steps=5"], "reached trainer.max_time"),
    "early_stopping": ([STOP, "trainer.max_epochs=4"], "best checkpoint is run/checkpoints/best.ckpt"),
    "callback": (["+callbacks.halt._target_=tasks.halt.Halt", "trainer.max_epochs=1"], "task or a callback"),
    "signal": (["trainer.max_steps=4"], "after step 2 (SIGTERM)"),
}
QUICK = ("max_steps", "early_stopping")


@pytest.mark.parametrize(
    "reason", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in CASES]
)
def test_the_reason_is_given_and_the_advice_trains_on(project, reason):
    project.write("tasks/halt.py", HALT)
    options, words = CASES[reason]
    event = {"event": "2 0 self SIGTERM", "code": 143} if reason == "signal" else {}
    text = project.toy("run", *options, **event).text
    before = project.summary("run")
    assert before["stop_reason"] == reason and words in text
    project.run(*shlex.split(re.findall(r"python -m trainer (.*)", text)[-1]))
    after = project.summary("run")
    assert after["step"] > before["step"] and after["stop_reason"] in ("max_steps", "max_epochs")
    if reason == "max_time":
        assert after["step"] == 5


@pytest.mark.parametrize(
    "limit",
    [
        "max_epochs=2",
        pytest.param("max_steps=12", marks=pytest.mark.long),
        pytest.param("max_tokens=384", marks=pytest.mark.long),
    ],
)
def test_the_advice_after_an_early_stop_on_a_limit_lifts_both(project, limit):
    tiny = ["model.layers=1", "model.width=8", "data.context=8", "data.batch_size=4", "hydra.run.dir=run"]
    epochs = ["trainer.limit_train_batches=6", "trainer.limit_val_batches=1", "trainer.val_check_interval=6"]
    stop = [STOP.replace("val_step", "val_loss,min_delta:100"), f"trainer.{limit}"]
    text = project.run(*tiny, *epochs, *stop).text
    before = project.summary("run")
    assert (before["stop_reason"], before["step"]) == ("early_stopping", 12)
    assert before["limit_reached"] == limit.partition("=")[0]
    project.run(*shlex.split(re.findall(r"python -m trainer (.*)", text)[-1]))
    after = project.summary("run")
    assert after["step"] == 24 and "limit_reached" not in after


@pytest.mark.parametrize("value", [0, -1, "00:00:00:00", {"minutes": 0}, {}])
def test_no_time_at_all_is_refused_with_the_way_to_lift_the_limit(value):
    with pytest.raises(ValueError, match="longer than 0, or null for no limit"):
        TrainerSettings(max_time=value)


@pytest.mark.parametrize("value", [30, "30m", {"minutes": "half"}, {"years": 1}])
def test_a_time_of_another_form_is_refused_with_the_form(value):
    with pytest.raises(ValueError, match="DD:HH:MM:SS"):
        TrainerSettings(max_time=value)


@pytest.mark.long
def test_a_failed_run_records_an_error(project):
    project.toy("run", "+task.fail_on_rank=0", code=1)
    assert project.summary("run")["stop_reason"] == "error"


@pytest.mark.long
def test_files_follow_the_umask_and_messages_name_files_that_exist(project):
    umask = 0o007
    pytest.importorskip("peft", reason="needs the lora extra")
    project.write("tasks/__init__.py", f"import os\nos.umask({umask})\n")
    text = project.toy("run", "task._target_=tasks.toy.LateTask", "optimizer=own", "trainer.max_steps=2").text
    text += project.toy("lora", "+strategy=lora", "trainer.max_steps=2").text
    for arguments in (["run=run", "export.max_file_size=1KB"], ["run=lora", "export.adapter=true"]):
        text += project.run("command=export", *arguments).text
    exported = [*project.path.glob("run/**/*.safetensors"), *project.path.glob("lora/**/*.safetensors")]
    assert len(exported) >= 3
    assert {os.stat(path).st_mode & 0o777 for path in exported} == {0o666 & ~umask}
    named = re.findall(r"[\w./-]+\.(?:safetensors|json|ckpt|csv)\b|[\w./-]*(?:run|lora)/[\w/-]+(?!\S)", text)
    assert named and [name for name in named if not (project.path / name).exists()] == []
