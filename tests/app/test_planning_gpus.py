"""What plan and auto say of a GPU run on a machine without one, and of a checkpoint's size."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.app.running import TOY
from tests.app.test_planning import planned
from tests.blocks.memory import Peak
from trainer.app.commands.plan import machine
from trainer.app.commands.plan.auto import Choice, Chooser
from trainer.app.commands.plan.gpu_kernels import gpu_kernels
from trainer.blocks import Auto, Recompute, Sharding
from trainer.blocks.recompute.estimating import estimate
from trainer.chain import Context, resolve
from trainer.chain.distributed.group import Ranks

LENGTH = 256
MATRIX_BYTES = 2 * 4 * LENGTH * LENGTH * 4


@pytest.mark.long
def test_a_plan_for_absent_gpus_counts_fused_attention(project):
    model = ["model.layers=2", "model.width=64", "model.heads=8", "data.context=512", "data.batch_size=1"]
    gpu = ["trainer.accelerator=cuda", "model.dropout=0.1"]
    without, on_cpu, on_gpu, offloaded = (
        planned(project, *model, *more)[0]["peak_activation_bytes"]
        for more in (
            ["trainer.accelerator=cpu", "model.dropout=0"],
            ["trainer.accelerator=cpu", "model.dropout=0.1"],
            gpu,
            [*gpu, "+strategy=recompute", "strategy.recompute.offload=host"],
        )
    )
    assert on_cpu > 5 * without
    assert offloaded < without < on_gpu < 1.1 * without


def encoder(dropout):
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(32, 4, 32, dropout, batch_first=True), 2, enable_nested_tensor=False
    )
    x = torch.randn(2, LENGTH, 32)
    return model, lambda: model(x).sum()


def bert(dropout):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=8, attention_probs_dropout_prob=dropout, **sizes)
    model, tokens = transformers.BertForMaskedLM(config).train(), torch.zeros(2, LENGTH, dtype=torch.long)
    mask = torch.arange(LENGTH) < torch.tensor([[200], [LENGTH]])
    return model, lambda: model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


@pytest.mark.parametrize(("build", "settings"), [(encoder, None), (encoder, Recompute()), (bert, None)])
def test_attention_dropout_costs_a_gpu_little_and_a_cpu_what_it_really_takes(build, settings):
    model, forward = build(0.1)
    with gpu_kernels():
        on_gpu = estimate(model, forward, settings)
    assert on_gpu.peak_bytes < 1.15 * estimate(*build(0.0), settings).peak_bytes
    if settings is None:
        profile = Peak().start()
        forward().backward()
        real = profile.stop()
        assert estimate(model, forward).peak_bytes == pytest.approx(real, rel=0.05)
        assert real > 3 * on_gpu.peak_bytes


@pytest.mark.parametrize(
    ("case", "fused"),
    [
        ({}, True),
        ({"value_head": 16}, True),
        ({"bias": True}, True),
        ({"key_heads": 2, "dtype": torch.bfloat16}, True),
        ({"key_heads": 2}, False),
        ({"head": 6, "value_head": 6}, False),
        ({"dtype": torch.float64}, False),
    ],
)
def test_the_matrix_is_kept_only_where_cuda_has_no_fused_kernel(case, fused):
    case = SimpleNamespace(
        **{"head": 8, "value_head": 8, "key_heads": 4, "dtype": None, "bias": False} | case
    )
    query, key, value = (
        torch.ones(2, heads, LENGTH, size, dtype=case.dtype, requires_grad=True)
        for heads, size in ((4, case.head), (case.key_heads, case.head), (case.key_heads, case.value_head))
    )
    bias, kept = torch.zeros(1, LENGTH, LENGTH, requires_grad=True) if case.bias else None, []
    with gpu_kernels(), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        output = functional.scaled_dot_product_attention(
            query, key, value, bias, dropout_p=0.1, enable_gqa=case.key_heads != 4
        )
    assert output.shape == (2, 4, LENGTH, case.value_head)
    assert (max(tensor.untyped_storage().nbytes() for tensor in kept) < MATRIX_BYTES) == fused
    output.sum().backward()
    assert all(tensor.grad is not None for tensor in (query, key, value, bias) if tensor is not None)


ISLANDS = "[diloco,sharding] strategy.diloco.island_size=2 trainer.devices=4"


@pytest.mark.parametrize("chain", ["[recompute,lamb,dgc,ema,amp]", "[localsgd]", "[sharding]", ISLANDS])
@pytest.mark.long
def test_the_planned_checkpoint_is_the_size_of_the_real_one(project, chain):
    config = [*TOY, "model.width=512", "trainer.devices=2", "trainer.max_steps=1"]
    config += f"+strategy={chain}".split()
    plan, text = planned(project, *config)
    project.run(*config, "hydra.run.dir=run")
    saved = project.path / "run/checkpoints/last.ckpt"
    size = sum(file.stat().st_size for file in (saved.iterdir() if saved.is_dir() else [saved]))
    assert plan["checkpoint_bytes"] == pytest.approx(size, rel=0.05)
    assert "A checkpoint takes" in text


@pytest.mark.parametrize(
    ("device", "bytes_per_second", "sizes"),
    [("meta", 1e11, [2, 16, 128]), ("meta", 1e7, [2]), ("cpu", 1e11, [2])],
)
def test_a_probe_grows_on_a_fast_device_only(monkeypatch, device, bytes_per_second, sizes):
    messages, launch, flops = [], 50e-6, 4e14

    def seconds(work, _):
        tensor = work.args[0]
        if tensor.ndim == 2:
            return launch + 2 * len(tensor) ** 3 / flops
        messages.append(tensor.nbytes >> 20)
        return launch + tensor.nbytes / bytes_per_second

    monkeypatch.setattr(machine, "_best_time", seconds)
    ranks = SimpleNamespace(
        size=2, all_reduce_=Ranks().all_reduce_, all_reduce_numbers=Ranks().all_reduce_numbers
    )
    speeds = machine.probe_speeds(torch.device(device), ranks)
    assert messages == sizes
    if device != "cpu":
        assert speeds == pytest.approx((bytes_per_second, flops), rel=0.05)


@pytest.mark.parametrize(("stage", "reason"), [(1, "fp16_allreduce: allowed"), (3, "sharding synchronizes")])
def test_auto_considers_compression_beside_a_sharding_that_leaves_the_gradients_to_ddp(stage, reason):
    forecast = SimpleNamespace(
        costs=SimpleNamespace(sent_per_step=1e9), training_pass=SimpleNamespace(flops=1)
    )
    forecaster = SimpleNamespace(
        world_size=2,
        forecast=lambda *_: forecast,
        problems=lambda blocks: resolve(blocks, Context((), True, 2)).problems,
    )
    slow_link = machine.Machine(torch.device("cpu"), 1 << 30, 1e6, 1e9)
    chooser = Chooser(forecaster, slow_link, Auto(allow=["fp16_allreduce"]))
    choice = chooser._with_compression(Choice([Sharding(stage=stage)]))
    assert reason in choice.reasons[0]
    assert bool(choice.has("fp16_allreduce")) == (stage == 1)
