"""eval, predict, export, report and init_from."""

import csv
import json
import runpy
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.app.running import TOY

GPT = ["model.layers=1", "model.width=16", "data.context=8", "data.val_fraction=0.002", "trainer.max_steps=2"]


def toy_loss(project, weights):
    toy = runpy.run_path(project.path / "tasks/toy.py")
    net, x = toy["Net"](8, 16, 0.0), toy["Noisy"](7, 2, 0.0).x
    net.load_state_dict(weights)
    return (net(x) - x.sum(1).sin()).square().mean().item()


def test_eval_and_export_use_averaged_or_live_weights(project):
    chain = ["+strategy=[ema,recompute,dgc]", "strategy.dgc.min_numel=100", "trainer.devices=2"]
    project.toy("run", *chain, "trainer.max_steps=6", "optimizer.lr=0.05")
    summary, losses = project.summary("run"), {}
    for weights in ("auto", "live"):
        project.run("command=eval", "run=run", f"eval.weights={weights}")
        losses[weights] = json.loads((project.path / "run/eval.json").read_text())["metrics"]["val_loss"]
        project.run("command=export", "run=run", f"export.weights={weights}")
        exported = load_file(project.path / "run/export/model.safetensors")
        assert toy_loss(project, exported) == pytest.approx(losses[weights], rel=1e-5)
    assert torch.equal(exported["last.weight"], project.checkpoint("run")["state_dict"]["model.last.weight"])
    assert losses["auto"] == pytest.approx(summary["metrics"]["val_loss"], rel=1e-5)
    assert losses["auto"] != pytest.approx(losses["live"], rel=1e-3)
    assert project.summary("run") == summary
    assert f"{losses['auto']:.4f}" in project.run("command=eval", "run=run", "trainer.devices=3").text
    assert "model.width" in project.run("command=eval", "run=run", "model.width=3", code=2).text


def test_a_gpt_exports_its_tied_weights_in_fp32_and_continues_a_prompt(project):
    project.run(*GPT, "hydra.run.dir=run", "+strategy=amp", "strategy.amp.master_weights=true")
    project.run("command=export", "run=run")
    exported = load_file(project.path / "run/export/model.safetensors")
    state = {
        name.removeprefix("model."): value for name, value in project.checkpoint("run")["state_dict"].items()
    }
    torch.testing.assert_close(exported, state, rtol=0, atol=0)
    prompt = "Déjà vu, ${x}: (a=b)"
    assert (
        prompt
        in project.run("command=predict", "run=run", f"predict.prompt={prompt}", "predict.tokens=5").text
    )
    assert (
        "kept no average" in project.run("command=export", "run=run", "export.weights=averaged", code=2).text
    )


def test_predictions_keep_label_names_and_need_no_training_files(project):
    rows = [("good fine nice", "=happy"), ("bad sad poor", "unhappy")] * 20
    project.write(
        "train.csv", "text,label\n" + "".join(f"{n} {text},{label}\n" for n, (text, label) in enumerate(rows))
    )
    groups = ["task=classification", "model=gpt_classifier", "data=labelled_text", "data.path=train.csv"]
    project.run(*groups, *GPT[:2], "trainer.max_steps=60", "optimizer.lr=0.01", "hydra.run.dir=run")
    (project.path / "train.csv").unlink()
    project.write("new.csv", "text\n-1 bad sad poor\n7 good fine nice\n")
    project.run("command=predict", "run=run", "predict.input=new.csv")
    with (project.path / "run/predictions.csv").open() as file:
        found = [(row["input"], row["label"]) for row in csv.DictReader(file)]
    assert found == [("'-1 bad sad poor", "unhappy"), ("7 good fine nice", "'=happy")]
    assert "=happy" in (project.path / "run/data.json").read_text()


def test_init_from_takes_weights_alone_and_reports_names(project):
    project.toy("first", "trainer.max_steps=3")
    still = ["trainer.max_steps=1", "optimizer.lr=0", "seed=5"]
    project.toy("second", *still, "init_from=first/checkpoints/last.ckpt")
    trained = project.checkpoint("first")["state_dict"]
    torch.testing.assert_close(project.checkpoint("second")["state_dict"], trained, rtol=0, atol=0)
    assert project.summary("second")["step"] == 1

    partial = {
        "first.weight": trained["model.first.weight"],
        "last.bias": torch.ones(3),
        "extra": torch.ones(1),
    }
    save_file(partial, project.path / "part.safetensors")
    lines = project.toy("third", *still, "init_from=part.safetensors").text.splitlines()
    for kind, name in (("missing", "last.weight"), ("unexpected", "extra"), ("another shape", "last.bias")):
        assert any(kind in line and name in line for line in lines)
    assert torch.equal(
        project.checkpoint("third")["state_dict"]["model.first.weight"], partial["first.weight"]
    )
    (project.path / "part.safetensors").unlink()
    project.run("resume=third", "trainer.max_steps=2")


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_init_from_runs_nothing_and_refuses_what_does_not_fit(project):
    torch.save({"state_dict": MakesAFile(project.path / "ran")}, project.path / "object.ckpt")
    save_file({"other": torch.ones(1)}, project.path / "other.safetensors")
    for name, words in (
        ("object.ckpt", "Python objects"),
        ("other.safetensors", "no tensor"),
        ("tasks/toy.py", "not a"),
    ):
        assert words in project.toy("run", f"init_from={name}", "checkpoint.trust=true", code=2).text
    assert not (project.path / "ran").exists()


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_a_sweeps_report_shows_every_job_and_keeps_text_as_text(project):
    note = "<script>alert(1)</script>"
    grid = ["optimizer.lr=0.01,0.02", "task.fail_on_rank=null,0", "trainer.max_steps=4"]
    project.run("-m", *TOY, "hydra.sweep.dir=sweep", *grid, code=1)
    project.write("sweep/1/summary.json", json.dumps({**project.summary("sweep/1"), "error": note}))
    table = project.run("command=report", "run=sweep").text
    page = Page((project.path / "sweep/report.html").read_text())
    best = f"{project.summary('sweep/2')['metrics']['val_loss']:.4f}"
    assert all(
        word in text
        for text in (table, page.text)
        for word in ("optimizer.lr", best, "failed", "toy task broke", note)
    )
    assert "script" not in page.tags and page.tags.count("polyline") >= 8
    assert "model.width" not in table
    project.run("command=report", "run=sweep/1")
    assert (project.path / "sweep/1/report.html").exists()


def test_eval_scores_the_samples_that_training_held_out(project):
    project.toy("run", "data._target_=tasks.toy.SplitData", "trainer.max_steps=2", "trainer.devices=2")
    project.run("command=eval", "run=run")
    metrics = project.summary("run")["metrics"]
    assert {"val_loss/dataloader_idx_0", "val_loss/dataloader_idx_1"} <= metrics.keys()
    again = json.loads((project.path / "run/eval.json").read_text())["metrics"]
    assert all(again[name] == pytest.approx(metrics[name]) for name in metrics if "loss" in name)
    assert project.checkpoint("run", "best")["global_step"] == 2


def test_layers_that_a_task_builds_late_are_planned_exported_and_initialised(project):
    late = ["task._target_=tasks.toy.LateTask", "optimizer=own"]
    project.toy("run", *late, "trainer.max_steps=8")
    assert [row["step"] for row in project.history("run") if row["val_loss"]] == ["6", "8"]
    assert "gate.weight" in project.run("command=export", "run=run").text
    assert load_file(project.path / "run/export/task.safetensors").keys() == {"gate.weight", "gate.bias"}
    assert "took 10 tensors" in project.toy("next", *late, "init_from=run", "trainer.max_steps=1").text
    project.run("command=plan", "run=run")
    assert json.loads((project.path / "run/plan.json").read_text())["weight_bytes"] == 4 * (705 + 72)
