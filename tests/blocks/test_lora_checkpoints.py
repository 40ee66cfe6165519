"""Under lora, a checkpoint refers to a pretrained base instead of holding it."""

import pytest
import pytorch_lightning as pl
import torch
from safetensors.torch import save_file

from tests.blocks.harness import Task, assert_same, fit, mlp, regression_batches, snapshot
from tests.blocks.lora_models import PROBE, Tuning, logits, pretrained, tiny, token_batches
from tests.processes import on_ranks
from trainer import Refused, export
from trainer.blocks import Amp, Ema, LocalSgd, Lora, Sharding
from trainer.engine.checkpoint.io import peek

pytest.importorskip("peft")

LORA = Lora(rank=2)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny().save_pretrained(folder)
    return folder


def train(model, path, blocks=(LORA,), epochs=1, **options):
    task = Tuning(model)
    torch.manual_seed(0)
    fit(task, token_batches(2), blocks, [PROBE], max_epochs=epochs, **options).save_checkpoint(path)
    return task


def held(path):
    """The names of the weights in a checkpoint, apart from the adapters."""
    return {name for name in peek(path)["state_dict"] if ".lora_" not in name}


def resumed_and_whole(base, folder, blocks):
    whole = train(pretrained(base), folder / "whole.ckpt", blocks, epochs=2)
    train(pretrained(base), folder / "half.ckpt", blocks)
    resumed = train(pretrained(base), folder / "end.ckpt", blocks, epochs=2, ckpt_path=folder / "half.ckpt")
    return snapshot(resumed), snapshot(whole), whole.validated


def check_run(base, folder, blocks, results, tolerance=1e-5):
    resumed, whole, validated = results
    assert_same(resumed, whole)
    assert held(folder / "half.ckpt") == held(folder / "end.ckpt") == set()
    assert peek(folder / "end.ckpt")["chain"]["base"]["name"] == str(base)
    merged = export(Tuning(pretrained(base)), blocks, folder / "end.ckpt").model
    torch.testing.assert_close(logits(merged), validated.float(), atol=tolerance, rtol=0)
    assert not torch.allclose(logits(merged), logits(pretrained(base)), atol=0.2)


@pytest.mark.parametrize(
    "blocks",
    [[LORA, Ema()], [Lora(quantize="nf4")], [LORA, Amp(master_weights=True)]],
    ids=["ema", "nf4", "amp"],
)
def test_a_checkpoint_without_the_base_resumes_and_exports(base, tmp_path, blocks):
    tolerance = 0.05 if isinstance(blocks[-1], Amp) else 1e-5
    check_run(base, tmp_path, blocks, resumed_and_whole(base, tmp_path, blocks), tolerance)


SPLIT = {
    "ddp": [Lora(quantize="nf4"), Ema()],
    "stage 2": [LORA, Sharding(stage=2)],
    "stage 3": [LORA, Sharding(stage=3), Ema()],
    "nf4 shards": [Lora(quantize="nf4"), Sharding(stage=3)],
    "localsgd": [LORA, LocalSgd(k_steps=3)],
}


def run_split(base, folder):
    return {name: resumed_and_whole(base, folder / name, blocks) for name, blocks in SPLIT.items()}


@pytest.mark.long
def test_on_two_ranks_files_and_folders_leave_the_base_out(base, tmp_path):
    for name, results in on_ranks(2, run_split, base, tmp_path)[0].items():
        check_run(base, tmp_path / name, SPLIT[name], results)
    replica = peek(tmp_path / "localsgd" / "end.ckpt")["chain"]["replicas"][1]
    assert all(".lora_" in name for name in replica["weights"])


def test_one_changed_value_of_the_base_is_refused_and_a_moved_base_is_not(base, tmp_path):
    trained = train(pretrained(base), tmp_path / "run.ckpt")
    model = pretrained(base)
    model.save_pretrained(tmp_path / "moved", max_shard_size="100KB")
    moved = export(Tuning(pretrained(tmp_path / "moved")), [LORA], tmp_path / "run.ckpt")
    torch.testing.assert_close(logits(moved.model), trained.validated)
    model.model.layers[1].mlp.up_proj.weight.data[17, 5] += 1e-4
    model.save_pretrained(tmp_path / "changed")
    with pytest.raises(Refused, match=f"The base model has changed.*{base.name}.*changed"):
        train(pretrained(tmp_path / "changed"), tmp_path / "no.ckpt", ckpt_path=tmp_path / "run.ckpt")


@pytest.mark.parametrize("changed", [{"rank": 3}, {"alpha": 8}, {"targets": ["q_proj"]}], ids=str)
def test_an_export_with_other_settings_is_refused(base, tmp_path, changed):
    train(pretrained(base), tmp_path / "run.ckpt")
    with pytest.raises(Refused, match=rf"Lora\({min(changed)}=...\) cannot change"):
        export(Tuning(pretrained(base)), [Lora(**{"rank": 2} | changed)], tmp_path / "run.ckpt")


def test_a_base_that_is_not_pretrained_is_held(base, tmp_path):
    model = pretrained(base)
    torch.manual_seed(1)
    model = type(model)(model.config)
    task = train(model, tmp_path / "run.ckpt")
    assert model.name_or_path == str(base)
    assert peek(tmp_path / "run.ckpt")["state_dict"].keys() == task.state_dict().keys()
    # The pretrained model takes those weights, and must then hold them too.
    train(pretrained(base), tmp_path / "next.ckpt", epochs=2, ckpt_path=tmp_path / "run.ckpt")
    assert held(tmp_path / "next.ckpt") == held(tmp_path / "run.ckpt")


def test_a_plain_module_can_name_its_file(tmp_path):
    def build():
        model = mlp()
        model.name_or_path = tmp_path / "mlp.safetensors"
        return Task(model)

    save_file(mlp().state_dict(), tmp_path / "mlp.safetensors")
    task = build()
    fit(task, regression_batches(2), [LORA]).save_checkpoint(tmp_path / "run.ckpt")
    assert held(tmp_path / "run.ckpt") == set()
    x = torch.randn(3, 8)
    torch.testing.assert_close(export(build(), [LORA], tmp_path / "run.ckpt").model(x), task.model(x))


def test_what_was_edited_or_has_thawed_is_held(base, tmp_path):
    class ThawsForOneStep(pl.Callback):
        def on_train_batch_start(self, trainer, task, batch, index):
            task.model.model.embed_tokens.requires_grad_(index == 0)

    model = pretrained(base)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1
    task = train(model, tmp_path / "run.ckpt", callbacks=[ThawsForOneStep()])
    names = {"model.layers.0.mlp.up_proj.base_layer", "model.embed_tokens", "lm_head"}
    assert held(tmp_path / "run.ckpt") == {f"model.{name}.weight" for name in names}
    merged = export(Tuning(pretrained(base)), [LORA], tmp_path / "run.ckpt").model
    torch.testing.assert_close(logits(merged), task.validated)


def test_stacked_experts_another_type_and_added_tokens_are_still_the_base(tmp_path):
    tiny("mixtral").bfloat16().save_pretrained(tmp_path / "base")

    def build(dtype):
        model = pretrained(tmp_path / "base", dtype=dtype)
        model.resize_token_embeddings(52, mean_resizing=False)
        model.trained_token_ids = [50, 51]
        return model

    train(build(torch.bfloat16), tmp_path / "run.ckpt")
    assert {name.rpartition(".")[2] for name in held(tmp_path / "run.ckpt")} == {"rows"}
    export(Tuning(build(torch.float32)), [LORA], tmp_path / "run.ckpt")


def test_the_fingerprint_of_given_weights_never_changes(tmp_path):
    model = tiny("gpt2")
    for param in model.parameters():
        param.data.copy_(torch.arange(param.numel()).view_as(param) % 7 / 8)
    model.save_pretrained(tmp_path)
    train(pretrained(tmp_path), tmp_path / "run.ckpt")
    assert peek(tmp_path / "run.ckpt")["chain"]["base"]["fingerprint"][:16] == "9afd37ede9f0b06e"
