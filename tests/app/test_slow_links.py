"""The exchanges under which ranks differ, through the command line."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

TWO = ["trainer.devices=2", "trainer.val_check_interval=10"]


@pytest.mark.long
def test_localsgd_resumes_exactly_and_exports_what_it_validated(project):
    run = [*TWO, "+strategy=localsgd", "strategy.localsgd.adaptive=true", "scheduler=constant"]
    project.toy("whole", *run, "trainer.max_steps=14")
    project.toy("run", *run, "trainer.max_steps=14", event="3 1 self SIGTERM", code=143)
    assert not re.search("not (be )?exact", project.run("resume=run").text)
    project.assert_same_run("whole", "run")
    assert project.summary("run")["exchange_seconds_per_step"] > 0
    assert not any("seconds" in column for column in project.history("run")[0])

    project.toy("short", *run, "trainer.max_steps=7")
    for command in ("eval", "export"):
        project.run(f"command={command}", "run=short", "trainer.devices=1")
    evaluated = json.loads((project.path / "short/eval.json").read_text())["metrics"]["val_loss"]
    assert evaluated == pytest.approx(project.summary("short")["metrics"]["val_loss"], rel=1e-6)
    first, second = (
        r["weights"]["model.last.weight"] for r in project.checkpoint("short")["chain"]["replicas"]
    )
    assert not torch.equal(first, second)
    exported = load_file(project.path / "short/export/model.safetensors")
    torch.testing.assert_close(exported["last.weight"], (first + second) / 2)
    assert not re.search("not (be )?exact", project.run("resume=short", "trainer.max_steps=14").text)
    torch.testing.assert_close(
        *(project.checkpoint(f)["state_dict"] for f in ("short", "whole")), rtol=0, atol=0
    )


def test_a_sync_saves_on_a_signal_and_goes_on_with_more_workers(project):
    run = [*TWO, "+strategy=[a_sync,ema,recompute]", "checkpoint.every_n_steps=25", "trainer.max_steps=60"]
    project.toy("run", *run, event="2 1 self SIGTERM", code=143)
    saved = project.checkpoint("run")
    assert 2 <= saved["global_step"] < 60
    assert {int(state["step"]) for state in saved["optimizer_states"][0]["state"].values()} == {
        saved["global_step"]
    }
    assert "not bit for bit" in project.run("resume=run", "trainer.devices=3").text
    saved, history = project.checkpoint("run"), project.history("run")
    assert [int(state["step"]) for state in saved["optimizer_states"][0]["state"].values()] == [60] * 8
    assert saved["chain"]["blocks"]["ema"]["counts"] == [60]
    assert [int(row["step"]) for row in history] == list(range(1, 61))
    assert [float(row["val_step"]) for row in history if row["val_step"]] == [10, 20, 30, 40, 50, 60]
    assert all(row["staleness"] for row in history)
    assert project.checkpoint("run", "step-50")["global_step"] == 50
    project.run("command=eval", "run=run", "trainer.devices=1")
    evaluated = json.loads((project.path / "run/eval.json").read_text())
    assert evaluated["weights"] == "averaged"
    assert evaluated["metrics"]["val_loss"] == pytest.approx(
        project.summary("run")["metrics"]["val_loss"], rel=1e-6
    )


@pytest.mark.parametrize(
    ("override", "event", "error"),
    [("seed=0", "2 1 self SIGKILL", "rank 1 died"), ("task.nan_from=5", None, "has not been finite")],
)
def test_a_sync_ends_when_a_worker_dies_or_the_loss_does(project, override, event, error):
    run = ["trainer.devices=2", "+strategy=a_sync", "trainer.max_steps=100000", f"++{override}"]
    project.toy("run", *run, event=event, code=1)
    assert error in project.summary("run")["error"]
    assert not project.survivors()
