"""lora from the command line: small checkpoints, the two exports, and runs that start from them."""

import json
import shutil

import pytest
import torch

from tests.blocks.harness import assert_same
from trainer.engine.checkpoint.io import peek

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
chat_runs = pytest.importorskip("tests.app.test_chat_runs")
pytestmark = pytest.mark.long

STEPS = ["trainer.max_steps=4", "trainer.val_check_interval=2", "checkpoint.every_n_steps=2"]
STEPS += ["checkpoint.keep=null", "optimizer.lr=1e-2"]
CHAT = [*chat_runs.DATA, "data.template=chatml", "data.val_fraction=0.3", "data.batch_size=2", *STEPS]
ON_BASE = [*CHAT, "model=hf_causal_lm", "model.name_or_path=base"]
# Nothing moves, so the run's validation measures the weights that it started from.
STILL = ["optimizer.lr=0", "optimizer.weight_decay=0", "trainer.max_steps=1"]


def write_base(project, tied=True):
    """A bf16 model in several files."""
    folder = project.path / "base"
    chat_runs.write_chats(project, chat_runs.ANSWERS)
    chat_runs.save_base_model(folder, tied)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).bfloat16()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def val_loss(project, folder):
    return project.summary(folder)["metrics"]["val_loss"]


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(250, 260)[None]).logits


def test_a_run_resumes_and_its_exports_load_anywhere(project):
    write_base(project)
    lora = ["+strategy=[lora,ema]", "strategy.lora.dropout=0.1", "strategy.ema.decay=0.5"]
    assert "checkpoints refer to base" in project.run(*ON_BASE, *lora, "hydra.run.dir=run").text
    project.run("resume=run/checkpoints/step-2.ckpt", "hydra.run.dir=again")
    project.assert_same_run("run", "again")
    loss = val_loss(project, "run")
    assert f"{loss:.3f}"[:-1] in project.run("command=eval", "run=run").text

    folder = project.path / "run/export"
    project.run("command=export", "run=run")
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        shutil.copytree(folder, project.path / "merged")
    )
    project.run("command=export", "run=run", "export.adapter=true")
    assert not (folder / "model.safetensors").exists() and not (folder / "config.json").exists()
    torch.testing.assert_close(
        logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)), logits(merged)
    )
    assert size_of(project.path / "run/checkpoints/last.ckpt") < 5 * size_of(
        folder / "adapter_model.safetensors"
    )

    for name, start in {
        "continued": ["init_from=run/export", "+strategy=lora"],
        "in_full": ["init_from=run/export"],
        "on_merged": ["init_from=merged", "+strategy=lora"],
    }.items():
        project.run(*ON_BASE, *start, *STILL, "model.dtype=fp32", f"hydra.run.dir={name}")
        assert val_loss(project, name) == pytest.approx(loss, abs=0.02), name
    assert (
        project.checkpoint("on_merged")["state_dict"].keys() == project.checkpoint("run")["state_dict"].keys()
    )

    project.run("command=export", "run=on_merged", "export.adapter=true")
    second = peft.AutoPeftModelForCausalLM.from_pretrained(project.path / "on_merged/export")
    torch.testing.assert_close(logits(second), logits(merged))

    text = project.run(*ON_BASE, "init_from=run", "+strategy=lora", *STILL, "hydra.run.dir=from_run").text
    assert "missing" not in text
    assert_same(project.checkpoint("from_run")["state_dict"], project.checkpoint("run")["state_dict"])
    other = ["init_from=run", "+strategy=lora", "strategy.lora.alpha=8", "hydra.run.dir=other"]
    assert "strategy.lora.alpha" in project.run(*ON_BASE, *other, code=2).text

    changed = transformers.AutoModelForCausalLM.from_pretrained(project.path / "base")
    changed.model.norm.weight.data[3] += 1
    changed.save_pretrained(
        shutil.copytree(project.path / "base", project.path / "changed"), max_shard_size="40KB"
    )
    shutil.rmtree(project.path / "base")
    (project.path / "changed").rename(project.path / "base")
    for command in (
        ["resume=run", "trainer.max_steps=6"],
        ["command=export", "run=run"],
        [*ON_BASE, "init_from=run", "+strategy=lora", "hydra.run.dir=refused"],
    ):
        assert "The base model has changed" in project.run(*command, code=2).text


def test_a_built_in_model_refers_to_the_export_that_it_started_from(project):
    chat_runs.write_chats(project, chat_runs.ANSWERS)
    gpt = [*CHAT, "model.layers=1", "model.width=32"]
    project.run(*gpt, "hydra.run.dir=first")
    project.run("command=export", "run=first")
    assert "without lora" in project.run("command=export", "run=first", "export.adapter=true", code=2).text
    tuning = [*gpt, "init_from=first/export", "+strategy=lora", "strategy.lora.rank=2"]
    plan = project.run(*tuning, "command=plan").text
    assert "checkpoints refer to" in plan and "needs real values" not in plan
    project.run(*tuning, "hydra.run.dir=run")
    assert all(".lora_" in name for name in project.checkpoint("run")["state_dict"])
    project.run("resume=run/checkpoints/step-2.ckpt", "hydra.run.dir=again")
    project.assert_same_run("run", "again")
    project.run("command=export", "run=again")
    project.run(*gpt, "init_from=again/export", *STILL, "hydra.run.dir=merged")
    assert val_loss(project, "merged") == pytest.approx(val_loss(project, "run"), abs=1e-4)
    shutil.rmtree(project.path / "first")
    assert "first/export, which no longer exists" in project.run("command=eval", "run=run", code=2).text


@pytest.mark.parametrize(
    "split",
    [
        ["+strategy=[lora,sharding]", "strategy.sharding.stage=3", "strategy.lora.quantize=nf4"],
        ["+strategy=[lora,tensor_parallel]"],
        ["+strategy=[lora,pipeline]", "strategy.lora.quantize=nf4"],
    ],
    ids=["sharding", "tensor_parallel", "pipeline"],
)
def test_a_model_that_is_never_whole_resumes_and_exports(project, split):
    write_base(project, tied=False)
    text = project.run(*ON_BASE, *split, "model.dtype=fp32", "trainer.devices=2", "hydra.run.dir=run").text
    assert "builds the whole model" not in text
    project.run("resume=run/checkpoints/step-2.ckpt", "hydra.run.dir=again")
    assert project.history("run") == project.history("again")
    saved = peek(project.path / "again/checkpoints/last.ckpt")["state_dict"]
    assert all(".lora_" in name or name.endswith(".rows") for name in saved)
    project.run("command=export", "run=again", "export.adapter=true")
    assert json.loads((project.path / "again/export/adapter_config.json").read_text())["r"] == 16
    project.run("command=export", "run=again")
    project.run(
        *CHAT, "model=hf_causal_lm", "model.name_or_path=again/export", *STILL, "hydra.run.dir=merged"
    )
    assert val_loss(project, "merged") == pytest.approx(val_loss(project, "run"), abs=1e-4)
