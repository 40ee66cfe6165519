"""asp and qat from the command line: the files hold what validation measured, and start new runs."""

import pytest
import torch
from safetensors.torch import load_file

from tests.blocks.test_asp import most_kept

pytest.importorskip("torchao")
transformers = pytest.importorskip("transformers")
runs = pytest.importorskip("tests.app.test_lora_runs")
pytestmark = pytest.mark.long


def test_a_sparse_and_quantized_lora_run_loads_in_plain_transformers(project):
    runs.write_base(project, tied=False)
    base = [*runs.ON_BASE, "model.dtype=fp32"]
    project.run(*base, "+strategy=[lora,asp,qat]", "strategy.qat.activation_bits=null", "hydra.run.dir=run")
    assert "cannot hold" in project.run("command=export", "run=run", "export.adapter=true", code=2).text
    project.run("command=export", "run=run", "export.max_file_size=60KB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(project.path / "run/export")
    assert most_kept(loaded.model.layers[1].mlp.down_proj.weight.qdata) == 2
    project.run(*base, "init_from=run/export", *runs.STILL, "hydra.run.dir=again")
    assert runs.val_loss(project, "again") == pytest.approx(runs.val_loss(project, "run"), abs=1e-4)


@pytest.mark.parametrize("blocks", ["asp,ema,sharding", "qat"])
def test_a_built_in_model_is_planned_and_exported(project, blocks):
    runs.chat_runs.write_chats(project, runs.chat_runs.ANSWERS)
    gpt = [*runs.CHAT, "model.layers=1", "model.width=32"]
    words = [*gpt, f"+strategy=[{blocks}]"]
    words += ["data.packing=true"] if blocks == "qat" else ["strategy.asp.begin_step=2"]
    assert " in 4 " in project.run(*words, "command=plan").text
    project.run(*words, "hydra.run.dir=run")
    project.run("command=export", "run=run")
    tensors = load_file(project.path / "run/export/model.safetensors")
    if blocks == "qat":
        assert tensors["blocks.0.mlp.0._weight_qdata"].dtype == torch.int8
        gpt.append("+strategy=qat")
    else:
        assert most_kept(tensors["blocks.0.mlp.0.weight"]) == 2
    project.run(*gpt, "init_from=run/export", *runs.STILL, "hydra.run.dir=again")
    assert runs.val_loss(project, "again") == pytest.approx(runs.val_loss(project, "run"), abs=1e-3)


def test_a_run_that_ends_before_begin_step_says_so(project):
    gpt = ["model.layers=1", "model.width=16", "trainer.max_steps=2", "trainer.limit_val_batches=1"]
    steps = ["strategy.qat.begin_step=2", "strategy.asp.begin_step=1"]
    text = project.run(*gpt, "+strategy=[qat,asp]", *steps).text
    assert "has not trained with qat" in text and "has not trained with asp" not in text
