"""The lora block, against plain peft, bitsandbytes and torch."""

import copy
import logging

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, assert_same, fit, regression_batches, sgd, snapshot
from tests.blocks.lora_models import PROBE, Tuning, logits, randomize_trained, tiny, token_batches
from trainer import Refused
from trainer.blocks import Amp, Lora, Recompute
from trainer.chain import deferred
from trainer.chain.conversion import convert, export

peft = pytest.importorskip("peft")


def converted(model, **settings):
    task = Tuning(model)
    convert(task, [Lora(**settings)])
    return task


def adapted(task):
    return {name.partition(".lora_")[0] for name, _ in task.model.named_parameters() if ".lora_" in name}


def trained_in_full(task):
    return {name for name, p in task.model.named_parameters() if p.requires_grad and ".lora_" not in name}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("others", [[], [Recompute()]], ids=["alone", "with recompute"])
def test_it_trains_as_plain_peft_does(family, others):
    block, task = Lora(rank=4, alpha=12), Tuning(tiny(family), sgd(lr=0.5))
    convert(task, [block])
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear")
    plain = peft.inject_adapter_in_model(config, tiny(family))
    start = snapshot(task.model)
    plain.load_state_dict(start)
    optimizer = sgd(lr=0.5)(plain)
    for tokens in token_batches(3):
        optimizer.zero_grad()
        plain(tokens, labels=tokens).loss.backward()
        optimizer.step()
    fit(task, token_batches(3), [block, *others])
    torch.testing.assert_close(snapshot(task.model), snapshot(plain))
    assert all(torch.equal(start[k], v) != (".lora_" in k) for k, v in snapshot(task.model).items())


def test_under_autocast_an_adapter_keeps_no_copy_of_its_input():
    layer = converted(nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 8)).bfloat16(), rank=2).model[0]
    x, kept = torch.randn(5, 32).bfloat16().requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t)
    with torch.autocast("cpu", torch.bfloat16), hooks:
        layer(x)
    assert {t.data_ptr() for t in kept if t.shape == x.shape} == {x.data_ptr()}


@pytest.mark.parametrize("others", [[], [Amp()], [Amp(master_weights=True)]], ids=["alone", "amp", "masters"])
def test_what_is_trained_in_a_16_bit_model_is_fp32(others):
    block, task = Lora(train=["norm", "embed_tokens"]), Tuning(tiny().bfloat16())
    fit(task, token_batches(2), [block, *others])
    assert {(p.requires_grad, p.dtype) for p in task.parameters()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }
    before = logits(task.model)
    export(task, [block])
    assert {param.dtype for param in task.parameters()} == {torch.bfloat16}
    torch.testing.assert_close(logits(task.model), before, atol=0.05, rtol=0.05)


def test_patterns_choose_the_layers():
    task = converted(tiny(), targets=["layers.0.mlp", "layers.1.*.q_proj"], train=["layers.0.mlp.up_proj"])
    names = {"0.mlp.gate_proj", "0.mlp.down_proj", "1.self_attn.q_proj"}
    assert adapted(task) == {f"model.layers.{name}" for name in names}
    assert trained_in_full(task) == {"model.layers.0.mlp.up_proj.weight"}


def test_a_classifiers_head_is_trained_in_full():
    from tasks.models.gpt import GPTClassifier

    for model in (tiny("bert", "AutoModelForSequenceClassification"), GPTClassifier(10, 8, 3, width=16)):
        task = converted(model)
        assert trained_in_full(task) == {"classifier.weight", "classifier.bias"}
        assert "classifier" not in adapted(task)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["q_prj"]}, r"Lora\(targets=...\): 'q_prj' matches no module.*q_proj"),
        ({"targets": ["norm"]}, r"a LlamaRMSNorm, which cannot have an adapter.*Lora\(train="),
        ({"train": ["layers"]}, "no layer is left"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(settings, message):
    with pytest.raises(Refused, match=message):
        converted(tiny(), **settings)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(8, 8)), torch.randn(2, 3, 8)


def convolutions():
    layers = [nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1, groups=2), nn.Flatten(), nn.Linear(4, 2)]
    return nn.Sequential(*layers), torch.randn(2, 2, 3, 3)


def shared_layer():
    layer = nn.Linear(8, 8)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(8, 8)), torch.randn(2, 8)


@pytest.mark.parametrize("build", [encoder, convolutions, shared_layer])
def test_any_model_evaluates_with_its_adapters_and_merges_them(build):
    model, x = build()
    original = copy.deepcopy(model)
    task = converted(model, rank=2)
    randomize_trained(task)
    params = list(task.parameters())
    training = model(x)
    training.square().sum().backward()
    assert all(param.grad.any() for param in params if param.requires_grad)
    assert list(map(id, task.parameters())) == list(map(id, params))
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x), training)
        assert not torch.allclose(original(x), training, atol=1e-3)
        export(task, [Lora()])
        original.load_state_dict(model.state_dict())
        assert all(param.requires_grad for param in model.parameters())
        torch.testing.assert_close(original.eval()(x), training)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"quantize": "nf4"}),
        ("llama", {"quantize": "nf4", "targets": ["q_proj"]}),
        ("llama", {"targets": ["lm_head", "q_proj"]}),
        ("llama", {"targets": ["embed_tokens"]}),
    ],
)
def test_the_merged_model_loads_in_plain_transformers(tmp_path, family, settings):
    task = converted(tiny(family), **settings)
    randomize_trained(task)
    want = logits(task.model)
    export(task, [Lora(**settings)])
    task.model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(type(task.model).from_pretrained(tmp_path)), want)


def test_nf4_computes_as_bitsandbytes_does_and_keeps_no_dense_weight():
    bnb = pytest.importorskip("bitsandbytes")
    model = nn.Sequential(nn.Linear(128, 24), nn.Linear(24, 8))
    reference = bnb.nn.LinearNF4(128, 24, compress_statistics=False)
    reference.load_state_dict(model[0].state_dict())
    layer = converted(model, quantize="nf4").model[0].base_layer
    x, kept = torch.randn(5, 128, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t):
        got = layer(x)
    want = reference.to("cpu")(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))
    assert kept == [128 * 24 * 4.5 / 8]


def test_nf4_leaves_a_weight_without_memory_and_converts_only_the_rows_that_are_read():
    nf4 = pytest.importorskip("trainer.blocks.lora.nf4")
    weight, reads = torch.randn(10, 70), []
    stored = deferred.stored(
        weight.shape, weight.dtype, lambda a, b: reads.append(b - a) or weight.flatten()[a:b].clone()
    )
    packed = nf4.pack(stored)
    restored = nf4.unpack(packed, 70, torch.float32)
    assert not reads
    assert_same(deferred.read(packed[3:5]), nf4.pack(weight)[3:5])
    assert_same(deferred.read(restored[4:6, 9:]), nf4.unpack(nf4.pack(weight), 70, torch.float32)[4:6, 9:])
    assert reads == [140, 140]


@pytest.mark.parametrize("tied", [True, False])
def test_only_the_rows_of_added_tokens_are_trained(tied):
    model = tiny(tie_word_embeddings=tied)
    model.trained_token_ids = PROBE[0, :2].tolist()
    start, task = snapshot(model), Tuning(model)
    fit(task, [PROBE] * 2, [Lora()])
    want = logits(model)
    export(task, [Lora()])
    torch.testing.assert_close(logits(model), want)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        changed = (model.get_parameter(name) != start[name]).any(1).nonzero().flatten()
        assert_same(changed, PROBE[0, :2].unique())


def test_an_adapter_that_the_model_bypasses_is_reported(caplog):
    class Bypassing(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](x @ self[0].weight))

    with caplog.at_level(logging.WARNING, "trainer"):
        fit(Task(Bypassing(*(nn.Linear(8, 8) for _ in range(3)))), regression_batches(1), [Lora()])
    assert "the adapter of model.0 had no gradient" in caplog.text


@pytest.mark.parametrize(
    ("family", "targets"), [("t5gemma", []), ("t5", ["lm_head"]), ("bart", ["lm_head"])], ids=str
)
def test_a_merged_encoder_decoder_loads_with_the_ties_that_still_hold(tmp_path, family, targets):
    import transformers

    from tests.tasks.test_seq2seq import BART, T5, TOKENS

    side = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4, **TOKENS}
    sizes = {"t5": T5, "bart": BART, "t5gemma": {"encoder": side, "decoder": side}}[family]
    auto = transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.AutoConfig.for_model(family, **TOKENS, **sizes))
    task = converted(model, targets=targets)
    randomize_trained(task)
    want = model.eval()(PROBE, decoder_input_ids=PROBE).logits
    export(task, [Lora(targets=targets)])
    model.save_pretrained(tmp_path)
    found = auto.from_pretrained(tmp_path)(PROBE, decoder_input_ids=PROBE).logits
    torch.testing.assert_close(found, want, rtol=1e-4, atol=1e-4)


def test_an_adapted_layer_shows_the_settings_of_its_base():
    model = nn.Sequential(nn.Embedding(5, 4, padding_idx=2), nn.Conv2d(4, 4, 3, stride=2), nn.Linear(4, 2))
    converted(model, targets=["0", "1"])
    assert isinstance(model[1], peft.tuners.lora.Conv2d)
    assert (model[0].padding_idx, model[1].stride) == (2, (2, 2))
    assert copy.deepcopy(model)[1].kernel_size == (3, 3) and not hasattr(model[1], "strides")
