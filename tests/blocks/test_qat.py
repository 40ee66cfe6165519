"""qat in one process, against torchao's own quantization and its fake-quantized layers."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, assert_same, fit, regression_batches, sgd, snapshot
from tests.blocks.test_asp import PROBE, Mixed, Probed, most_kept, network
from trainer import Refused, export
from trainer.blocks import Asp, Ema, Lora, Qat

ao = pytest.importorskip("torchao.quantization")


def scheme(bits, activation_bits, group_size):
    kind = ao.Int8DynamicActivationIntxWeightConfig if activation_bits else ao.IntxWeightOnlyConfig
    granularity = ao.PerGroup(group_size) if group_size else ao.PerAxis(0)
    return kind(getattr(torch, f"int{bits}"), granularity, ao.MappingType.SYMMETRIC_NO_CLIPPING_ERR)


@pytest.mark.parametrize("settings", [(8, 8, None), (4, 8, 4), (3, None, 8)], ids=str)
def test_validation_and_the_export_equal_torchaos_quantization_of_the_average(tmp_path, settings):
    bits, activation_bits, group_size = settings
    blocks = [Qat(weight_bits=bits, activation_bits=activation_bits, group_size=group_size), Ema(decay=0.5)]
    task, want = Probed(network()), network()
    fit(task, regression_batches(3), blocks, [0]).save_checkpoint(tmp_path / "end.ckpt")
    want.load_state_dict(task.evaluated[-1])
    ao.quantize_(want, scheme(*settings))
    shipped = export(Probed(network()), blocks, tmp_path / "end.ckpt").model
    with torch.no_grad():
        assert_same([shipped(PROBE), task.validated], [want(PROBE)] * 2)
    assert shipped[0].weight.qdata.dtype == torch.int8
    assert shipped[0].weight.qdata.unique().numel() <= 2**bits


def test_gradients_pass_straight_through_from_begin_step_on():
    batches, task, want = regression_batches(4), Task(network(), sgd()), network()
    fit(task, batches, [Qat(weight_bits=3, activation_bits=None, begin_step=2)])
    optimizer = sgd()(want)
    for step, (inputs, targets) in enumerate(batches):
        rounded = network()
        rounded.load_state_dict(want.state_dict())
        for layer in rounded[::2] if step >= 2 else ():
            scale = torch.maximum(layer.weight.data / 3, layer.weight.data / -4).amax(1, keepdim=True)
            layer.weight.data = (layer.weight.data * (1 / scale)).round().clamp(-4, 3) * scale
        (rounded(inputs) - targets).square().mean().backward()
        for param, other in zip(want.parameters(), rounded.parameters(), strict=True):
            param.grad = other.grad
        optimizer.step()
    torch.testing.assert_close(snapshot(task.model), snapshot(want))


def test_convolutions_are_quantized_and_other_layers_are_named(tmp_path, caplog):
    def build():
        torch.manual_seed(0)
        filters = [nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()]
        return Probed(nn.Sequential(*filters, Mixed()))

    blocks, task = [Qat(weight_bits=4, group_size=16)], build()
    fit(task, regression_batches(2), blocks, [0]).save_checkpoint(tmp_path / "end.ckpt")
    assert "qat skips model.3.first.weight and 3 more: torchao runs only" in caplog.text
    assert "linear1.weight and 2 more: the number of inputs" in caplog.text
    shipped = export(build(), blocks, tmp_path / "end.ckpt").model
    with torch.no_grad():
        torch.testing.assert_close(shipped(PROBE), task.validated)
    assert shipped[1].weight.scale.numel() == 2
    with pytest.raises(Refused, match="would have no effect"):
        fit(Task(network()), regression_batches(1), [Qat(group_size=5)])


@pytest.mark.parametrize(
    "others", [[], [Lora(rank=2), Asp()], [Lora(rank=2, quantize="nf4")]], ids=["alone", "lora_asp", "qlora"]
)
def test_plain_transformers_loads_what_was_validated(tmp_path, others):
    pytest.importorskip("bitsandbytes" if others else "transformers")
    from tests.blocks import lora_models as models

    def build():
        return models.Tuning(models.tiny(tie_word_embeddings=bool(others)))

    blocks, task = [Qat(weight_bits=4, group_size=32, exclude="o_proj"), *others], build()
    fit(task, models.token_batches(3), blocks, [models.PROBE]).save_checkpoint(tmp_path / "end.ckpt")
    export(build(), blocks, tmp_path / "end.ckpt").model.save_pretrained(tmp_path / "model")
    loaded = models.pretrained(tmp_path / "model")
    torch.testing.assert_close(models.logits(loaded), task.validated)
    attention = loaded.model.layers[0].self_attn
    assert attention.q_proj.weight.qdata.abs().max() <= 8 and not hasattr(attention.o_proj.weight, "qdata")
    assert most_kept(attention.q_proj.weight.qdata) == (2 if Asp() in others else 4)
    if others:
        with pytest.raises(Refused, match="which an adapter cannot hold"):
            export(build(), blocks, tmp_path / "end.ckpt", adapter=tmp_path / "adapter")


def test_a_model_with_a_tensor_of_its_own_loads(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    from tests.tasks.test_seq2seq import BART, TOKENS, transformers
    from trainer.blocks.qat.files import flatten

    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**TOKENS, **BART)).eval()
    model.final_logits_bias.normal_()
    Qat().export(Task(model))
    model.save_pretrained(tmp_path)
    tokens = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(type(model).from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)
    state, others = unflatten_tensor_state_dict(*flatten(model.state_dict()))
    assert (state | others).keys() == model.state_dict().keys()


def test_a_layer_with_its_own_forward_stays_in_floating_point(tmp_path, caplog):
    class Transposing(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    def build():
        return Probed(nn.Sequential(Transposing(8, 8, bias=False), network()))

    task = build()
    fit(task, regression_batches(2), [Qat()], [0]).save_checkpoint(tmp_path / "end.ckpt")
    assert "qat skips model.0.weight: their class has a forward" in caplog.text
    with torch.no_grad():
        torch.testing.assert_close(
            export(build(), [Qat()], tmp_path / "end.ckpt").model(PROBE), task.validated
        )
