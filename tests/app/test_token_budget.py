"""Runs on documents that are measured in tokens, and the profiler's files."""

import csv
import json
import random
import re
import signal

import pytest
import torch

TINY = [
    *("data=documents", "data.context=16", "data.val_fraction=0.1", "data.cache_dir=cache"),
    "data.sources=[{path:web,weight:3},{path:code.jsonl,weight:1}]",
    *("model.layers=2", "model.width=16", "model.heads=2", "trainer.log_every_n_steps=1"),
    *("scheduler=wsd", "scheduler.warmup_steps=2", "trainer.val_check_interval=4", "data.batch_size=4"),
]
STOPPER = """
import os, signal
import pytorch_lightning as pl

class Stop(pl.Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        with open(f"seen-{os.environ.get('SEEN')}-{trainer.global_rank}.txt", "a") as file:
            print(int((batch[1] != -100).sum()), file=file)
        if str(trainer.global_step) == os.environ.get("STOP_AT"):
            os.kill(os.getpid(), signal.SIGTERM)
"""
WATCHED = "+callbacks={stop:{_target_:stopper.Stop}}"


@pytest.fixture
def project(project):
    rng = random.Random(0)
    for name, letters, count in (("web/0", "ab ", 20), ("web/1", "cd ", 20), ("code", "{}=", 6)):
        texts = ("".join(rng.choices(letters, k=rng.randint(10, 30))) for _ in range(count))
        project.write(f"{name}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts))
    project.write("stopper.py", STOPPER)
    return project


def speeds(project, folder):
    with (project.path / folder / "throughput.csv").open() as file:
        return list(csv.DictReader(file))


def stop(project, *arguments, at):
    project.run(*arguments, STOP_AT=str(at), code=128 + signal.SIGTERM)


def test_a_budget_ends_the_run_and_a_resume_changes_nothing(project):
    arguments = [*TINY, WATCHED, "trainer.max_tokens=1.5e3", "trainer.peak_flops=1e9"]
    text = project.run(*arguments, "hydra.run.dir=whole", SEEN="whole").text
    seen = list(map(int, (project.path / "seen-whole-0.txt").read_text().split()))
    summary, history = project.summary("whole"), project.history("whole")
    assert min(seen) < 64 and sum(seen[:-1]) < 1500 <= sum(seen) == summary["tokens"]
    assert [int(row["tokens"]) for row in history] == [sum(seen[: step + 1]) for step in range(len(seen))]
    assert (summary["step"], summary["stop_reason"]) == (len(seen), "max_tokens")
    assert "tokens/s  MFU" in text and "trainer.max_tokens=3000" in text
    # Each source's last window is a short one, so the schedule's length is an estimate.
    planned = int(re.search(r"to step (\d+),", text)[1])
    assert len(seen) - 1 <= planned <= len(seen)
    assert float(history[planned - 1]["lr"]) == pytest.approx(float(history[5]["lr"]) / round(0.2 * planned))
    assert summary["metrics"].keys() == {"val_loss", "val_loss/web", "val_loss/code"}
    flops_per_token = 6 * (2 * 12 * 16 * 16 + 16 * 256) + 12 * 2 * 16 * 16
    assert summary["mfu"] == pytest.approx(summary["tokens_per_second"] * flops_per_token / 1e9, rel=0.01)

    stop(project, *arguments, "hydra.run.dir=parts", at=7)
    project.run("resume=parts")
    project.assert_same_run("whole", "parts")
    assert project.summary("parts")["tokens"] == summary["tokens"]
    assert [row["step"] for row in speeds(project, "parts")] == [row["step"] for row in history]

    assert "has reached trainer.max_tokens" in project.run("resume=parts").text
    table = project.run("command=report", "run=parts").text
    assert "tokens/s" in table and "MFU" in table and f"{summary['tokens']:,}" in table
    assert "<figcaption>tokens_per_second" in (project.path / "parts" / "report.html").read_text()


def test_a_resume_on_two_ranks_goes_on_with_the_same_tokens(project):
    arguments = [*TINY, WATCHED, "trainer.max_tokens=1500"]
    project.run(*arguments, "hydra.run.dir=whole")
    stop(project, *arguments, "hydra.run.dir=parts", at=5)
    project.run("resume=parts", "trainer.devices=2", "data.batch_size=2")
    for column in ("tokens", "lr"):
        whole, parts = ([row[column] for row in project.history(name)] for name in ("whole", "parts"))
        assert whole == parts
    assert project.summary("parts")["metrics"] == pytest.approx(project.summary("whole")["metrics"], rel=1e-4)


@pytest.mark.long
def test_a_larger_budget_continues_from_before_the_decay(project):
    project.run(*TINY, "trainer.max_tokens=2000", "hydra.run.dir=long")
    project.run(*TINY, "trainer.max_tokens=800", "checkpoint.every_n_steps=4", "hydra.run.dir=short")
    project.run("resume=short/checkpoints/step-8.ckpt", "trainer.max_tokens=2000", "hydra.run.dir=on")
    one, other = (project.checkpoint(name)["state_dict"] for name in ("long", "on"))
    torch.testing.assert_close(one, other, rtol=0, atol=0)


@pytest.mark.long
def test_a_resume_with_larger_updates_still_decays_at_the_budget(project):
    stop(project, *TINY, WATCHED, "trainer.max_tokens=3000", "hydra.run.dir=run", at=5)
    project.run("resume=run", "+strategy=gradient_merge", "strategy.gradient_merge.k_steps=3")
    rates = [float(row["lr"]) for row in project.history("run")]
    assert 3000 <= project.summary("run")["tokens"] < 3000 + 3 * 64
    assert rates[-1] < 0.4 * max(rates) and min(rates[:-1]) > 0


@pytest.mark.long
@pytest.mark.parametrize("block", ["a_sync", "localsgd", "sharding"])
def test_a_budget_on_two_ranks(project, block):
    arguments = [f"+strategy={block}", "trainer.devices=2", "trainer.max_tokens=1500", "hydra.run.dir=run"]
    project.run(*TINY, *arguments)
    summary = project.summary("run")
    assert summary["stop_reason"] == "max_tokens"
    assert summary["tokens"] == pytest.approx(1500, abs=128)
    assert summary["metrics"].keys() == {"val_loss", "val_loss/web", "val_loss/code"}


def test_a_budget_is_refused_for_data_that_is_not_tokens(project):
    text = project.toy("run", "trainer.max_tokens=100", "scheduler=constant", code=2).text
    assert "trainer.max_tokens: the batches hold no tokens" in text


@pytest.mark.parametrize(
    "name", ["simple", *(pytest.param(n, marks=pytest.mark.long) for n in ("advanced", "pytorch"))]
)
def test_the_profiler_leaves_its_results_in_the_folder(project, name):
    project.run(*TINY, f"trainer.profiler={name}", "trainer.max_steps=8", "hydra.run.dir=run")
    (table,) = project.path.glob("run/profiler/fit-*.txt")
    assert ("aten::" if name == "pytorch" else "training_step") in table.read_text()
    if name == "pytorch":
        traces = [json.loads(path.read_text()) for path in project.path.glob("run/profiler/*.json")]
        assert traces and all(trace["traceEvents"] for trace in traces)


@pytest.mark.long
def test_a_stopped_run_leaves_its_profile_too(project):
    stop(project, *TINY, WATCHED, "trainer.profiler=simple", "hydra.run.dir=run", at=3)
    (table,) = project.path.glob("run/profiler/*.txt")
    assert "training_step" in table.read_text()
