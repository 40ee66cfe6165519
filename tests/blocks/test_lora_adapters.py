"""Adapter folders, exchanged with plain peft in both directions."""

import copy
import json

import pytest
import torch
import transformers
from torch import nn

from tests.blocks.lora_models import Tuning, logits, pretrained, randomize_trained, tiny
from trainer import Refused
from trainer.blocks import Lora
from trainer.blocks.lora.adapter import is_adapter, load_adapter, save_adapter
from trainer.chain.conversion import convert

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def with_tokens(**changes):
    model = tiny(**changes)
    model.trained_token_ids = list(range(0, 50, 2))
    return model


CASES = {
    "llama": (tiny, {}),
    "gpt2": (lambda: tiny("gpt2"), {}),
    "mixtral": (lambda: tiny("mixtral"), {}),
    "some layers": (tiny, {"targets": ["layers.1"], "train": ["norm", "embed_tokens"]}),
    "embedding": (lambda: tiny(tie_word_embeddings=False), {"targets": ["embed_tokens", "lm_head"]}),
    "biases": (lambda: tiny("gpt2"), {"train": ["bias"]}),
    "tied tokens": (with_tokens, {}),
    "untied tokens": (lambda: with_tokens(tie_word_embeddings=False), {}),
    "bert": (lambda: tiny("bert", "AutoModelForSequenceClassification"), {}),
    "llama classifier": (lambda: tiny("llama", "AutoModelForSequenceClassification", pad_token_id=0), {}),
}


def started_from(folder, model, blocks):
    task = Tuning(model)
    load_adapter(task, model, folder, blocks, seed=0)
    convert(task, blocks)
    return model


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_loads_in_plain_peft_and_starts_a_run(tmp_path, case):
    build, settings = CASES[case]
    block, task = Lora(rank=3, alpha=5, **settings), Tuning(build())
    convert(task, [block])
    randomize_trained(task)
    want = logits(task.model)
    save_adapter(task, None, tmp_path)
    assert is_adapter(tmp_path)
    assert not torch.allclose(logits(build()), want, atol=1e-3)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(build(), tmp_path)), want)
    for blocks in ([], [block], [Lora(rank=3, alpha=7, **settings)], [Lora(rank=4)]):
        torch.testing.assert_close(logits(started_from(tmp_path, build(), blocks)), want)


def with_new_pooler(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def with_longer_bias(folder):
    model = pretrained(folder)
    model.resize_token_embeddings(52, mean_resizing=False)
    nn.init.normal_(model.lm_head.bias[50:])
    model.trained_token_ids = [50, 51]
    return model


@pytest.mark.parametrize(
    ("family", "kind", "build"),
    [("bert", "AutoModelForMaskedLM", with_new_pooler), ("phi", "AutoModelForCausalLM", with_longer_bias)],
)
def test_an_adapter_holds_the_frozen_weights_that_its_base_lacks(tmp_path, caplog, family, kind, build):
    tiny(family, kind).save_pretrained(tmp_path / "base")
    task = Tuning(build(tmp_path / "base"))
    convert(task, [Lora(rank=2)])
    randomize_trained(task)
    save_adapter(task, None, tmp_path)
    want = logits(task.model)
    torch.testing.assert_close(
        logits(peft.PeftModel.from_pretrained(build(tmp_path / "base"), tmp_path)), want
    )
    torch.testing.assert_close(logits(started_from(tmp_path, build(tmp_path / "base"), [Lora(rank=2)])), want)
    assert "The adapter fits only" not in caplog.text
    assert (tmp_path / "adapter_model.safetensors").stat().st_size < 50_000


def test_the_same_block_continues_the_adapter_itself(tmp_path):
    block, task = Lora(rank=3), Tuning(tiny())
    convert(task, [block])
    randomize_trained(task)
    save_adapter(task, None, tmp_path)
    got = started_from(tmp_path, tiny(), [block]).state_dict()
    torch.testing.assert_close(got, task.model.state_dict(), rtol=0, atol=0)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["task_type"], len(config["target_modules"])) == ("CAUSAL_LM", 7)


def test_a_plain_models_adapter_carries_its_statistics_and_attention(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.attention = nn.BatchNorm1d(3), nn.MultiheadAttention(8, 2)
            self.classifier = nn.Linear(8, 2)

        def forward(self, x):
            return self.classifier(self.attention(*[self.norm(x)] * 3)[0])

    original, x = Model().eval(), torch.randn(4, 3, 8)
    task = Tuning(copy.deepcopy(original))
    convert(task, [Lora()])
    randomize_trained(task)
    task.model.train()(x + 3)
    save_adapter(task, None, tmp_path)
    want = task.model.eval()(x)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(copy.deepcopy(original), tmp_path)(x), want)
    for blocks in ([], [Lora()]):
        torch.testing.assert_close(started_from(tmp_path, copy.deepcopy(original), blocks).eval()(x), want)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"modules_to_save": ["norm"], "trainable_token_indices": list(range(20))},
    ],
    ids=["scalings", "modules and tokens"],
)
def test_an_adapter_that_peft_wrote_starts_a_run(tmp_path, options):
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=4, **options))
    randomize_trained(model)
    model.save_pretrained(tmp_path)
    for blocks in ([], [Lora(rank=4)]):
        torch.testing.assert_close(logits(started_from(tmp_path, tiny(), blocks)), logits(model))


def test_adapters_that_cannot_be_used_are_refused(tmp_path):
    peft.get_peft_model(tiny(), peft.LoraConfig(use_dora=True)).save_pretrained(tmp_path / "dora")
    peft.get_peft_model(tiny(hidden_size=32), peft.LoraConfig()).save_pretrained(tmp_path / "narrow")
    peft.LoraConfig().save_pretrained(tmp_path / "empty")
    for name, message in {
        "dora": "not plain LoRA",
        "narrow": "does not fit",
        "empty": "cannot be read",
    }.items():
        with pytest.raises(Refused, match=f"init_from: .*{name}.* {message}"):
            started_from(tmp_path / name, tiny(), [])
    with pytest.raises(Refused, match=r"export\.adapter: the run was trained without lora"):
        save_adapter(Tuning(tiny()), None, tmp_path / "none")
