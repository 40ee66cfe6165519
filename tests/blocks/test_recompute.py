import copy
import inspect
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from benchmarks.recompute_memory import peaks
from tests.blocks.harness import Task, assert_same, fit, regression_batches
from tests.blocks.tricky_layers import MODELS, Layer, Stack
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Clip, Ema, GradientMerge, Recompute
from trainer.blocks._common.repeated_layers import repeated_layers


class Watching(Task):
    def on_after_backward(self):
        named = self.model.named_parameters()
        self.history.append({name: param.grad.clone() for name, param in named if param.grad is not None})


def train(build, blocks, batches=None):
    """The gradients and state after each batch, the next random numbers, and the number of inner calls."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    task, calls = Watching(build()), []
    for module in task.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.register_forward_pre_hook(lambda *_: calls.append(1))
    # Any block makes DDP tolerate unused parameters, and this one changes nothing.
    fit(task, batches or regression_batches(4), [*blocks, Clip(max=1e30)])
    return (task.history, torch.rand(1), random.random(), np.random.random()), len(calls)


def assert_exact(build, others=(), batches=None, **settings):
    plain, plain_calls = train(build, others, batches)
    recomputed, calls = train(build, [*others, Recompute(**settings)], batches)
    assert_same(recomputed, plain)
    assert calls > plain_calls


@pytest.mark.parametrize("name", MODELS)
def test_the_run_equals_the_plain_one_bit_for_bit(name):
    assert_exact(lambda: Stack(MODELS[name]))


@pytest.mark.parametrize(
    "amp",
    [
        Amp(),
        Amp(dtype="fp16", init_loss_scaling=8),
        Amp(master_weights=True),
        Amp(keep_fp32=["layers.1", "up"]),
    ],
    ids=["bf16", "fp16", "master weights", "keep_fp32"],
)
@pytest.mark.parametrize("name", ["UsedTwice", "SelfAttention", "WritesToItsInput", "Codebook"])
def test_it_is_exact_under_amp(name, amp):
    assert_exact(lambda: Stack(MODELS[name]), [amp])


def exact_on_ranks():
    for name in ("UsedTwice", "SpectralNorm", "LargeBuffers", "WritesToItsInput"):
        for others in ([], [Amp(), GradientMerge(), Ema()]):
            assert_exact(lambda name=name: Stack(MODELS[name]), others)
    return True


def test_it_is_exact_under_ddp():
    assert on_ranks(2, exact_on_ranks) == [True, True]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm, self.relu = nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        out = self.second(self.relu(self.norm(self.first(x))))
        out += self.shortcut(x)
        return self.relu(out)


def resnet():
    stages = [nn.Sequential(Residual(), Residual()) for _ in range(2)]
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True), *stages).to(
        memory_format=torch.channels_last
    )


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2, enable_nested_tensor=False)


def test_real_architectures_are_exact():
    assert_exact(encoder)
    assert_exact(resnet, batches=[tuple(torch.randn(2, 3, 4, 5, 5)) for _ in range(3)])


@pytest.mark.parametrize("checkpoints", ["layers", "layers.[01]", "Layer", ["up", "layers.0"]])
def test_named_modules_are_exact(checkpoints):
    assert_exact(lambda: Stack(MODELS["UsedTwice"]), checkpoints=checkpoints)


class Mixture(nn.Module): ...


class Embeddings(nn.Module): ...


class Level(nn.Module): ...


def holder(cls=nn.Module, **children):
    module = cls()
    for key, child in children.items():
        module.add_module(key, child)
    return module


def listed(count, build=Layer):
    return nn.ModuleList(build() for _ in range(count))


def mixture():
    return holder(Mixture, attention=Layer(), experts=listed(4))


def level():
    return holder(Level, blocks=listed(2), merge=nn.Linear(8, 8))


ARCHITECTURES = {
    "encoder": (encoder, "layers.0 layers.1"),
    "transformer": (
        lambda: nn.Transformer(8, 2, 2, 1, 16, batch_first=True),
        "encoder.layers.0 encoder.layers.1 decoder.layers.0",
    ),
    "resnet": (resnet, "2.0 2.1 3.0 3.1"),
    "hugging face": (
        lambda: holder(
            bert=holder(
                embeddings=holder(Embeddings, words=nn.Embedding(4, 8), positions=nn.Embedding(4, 8)),
                encoder=holder(layer=listed(2, mixture)),
            ),
            classifier=nn.Linear(8, 2),
        ),
        "bert.encoder.layer.0 bert.encoder.layer.1",
    ),
    "levels": (lambda: listed(2, level), "0.blocks.0 0.blocks.1 1.blocks.0 1.blocks.1"),
    "hybrid": (lambda: nn.ModuleList([Layer(), Residual(), Layer()]), "0 1 2"),
    "two towers": (
        lambda: nn.Sequential(Stack(Layer), encoder()),
        "0.layers.0 0.layers.1 0.layers.2 1.layers.0 1.layers.1",
    ),
    "attributes": (lambda: holder(down=Residual(), up=Residual(), head=nn.Linear(8, 8)), "down up"),
    "sequentials": (lambda: listed(2, lambda: nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))), "0 1"),
    "parametrized": (lambda: listed(2, lambda: parametrizations.weight_norm(nn.Linear(8, 8))), "0 1"),
    "mlp": (lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), "0 2"),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_finds_the_repeated_layers(name):
    build, expected = ARCHITECTURES[name]
    assert list(repeated_layers(build())) == expected.split()


def test_names_stay_and_copies_are_independent():
    class Copying(Task):
        def on_train_start(self):
            self.names = [list(dict(self.model.named_parameters())), list(self.model.state_dict())]
            self.signature = inspect.signature(self.model.layers[0].forward)
            self.copies = [copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model))]

    task = Copying(Stack(Layer))
    before, x = copy.deepcopy(task.model), torch.randn(4, 8)
    fit(task, regression_batches(2), [Recompute()])
    assert task.names == [list(dict(before.named_parameters())), list(before.state_dict())]
    assert list(task.signature.parameters) == ["x"]
    assert not any("forward" in vars(module) for module in task.modules())
    for model in (before, *task.copies):
        model(x).sum().backward()
        assert_same(model.layers[0].up.weight.grad, before.layers[0].up.weight.grad)
    assert not torch.equal(task.model(x), before(x))


class Counted(nn.Linear):
    def forward(self, x):
        self.calls += 1
        return super().forward(x).tanh()


def test_a_counter_counts_each_forward_pass_once():
    layers = [Counted(8, 8), Counted(8, 8)]
    for layer in layers:
        layer.calls = 0
    fit(Task(nn.Sequential(*layers)), regression_batches(3), [Recompute()])
    assert [vars(layer)["calls"] for layer in layers] == [3, 3]


@pytest.mark.parametrize("victim", ["input", "weight or buffer"])
def test_a_value_that_is_lost_stops_the_run(victim):
    class Spoiling(Task):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            if index == 1:
                (batch[0] if victim == "input" else self.model.layers[0].up.bias).detach().add_(1)
            return loss

    with pytest.raises(RuntimeError, match=rf"{victim} of model\.layers\.0 was changed in place"):
        fit(Spoiling(Stack(Layer)), regression_batches(2), [Recompute()])


def test_a_weight_written_through_data_before_backward_stops_the_run():
    class Spoiling(Task):
        def on_before_backward(self, loss):
            self.model.layers[2].up.bias.data.mul_(0.5)

    with pytest.raises(RuntimeError, match=r"weight or buffer of model\.layers\.2 was changed"):
        fit(Spoiling(Stack(Layer)), regression_batches(1), [Recompute()])


@pytest.mark.parametrize(
    ("build", "settings", "message"),
    [
        (lambda: nn.Linear(8, 8), {}, r"no repeated layers.*Recompute\(checkpoints="),
        (lambda: Stack(Layer), {"checkpoints": "layer.*"}, r"Did you mean layers\.\*"),
        (lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(8)), {}, r"shape of model\.0\.weight"),
    ],
)
def test_refusals(build, settings, message):
    with pytest.raises(Refused, match=message):
        fit(Task(build()), regression_batches(1), [Recompute(**settings)])


def test_it_says_so_when_the_chosen_modules_never_run(caplog):
    fit(Task(Stack(Layer)), regression_batches(1), [Recompute(checkpoints="norm")])
    assert "recompute has saved nothing" in caplog.text


def test_peak_memory_falls_five_times_from_the_first_step():
    sizes = {"width": 32, "context": 64, "batch": 8, "vocab_size": 32, "steps": 2}
    plain, recomputed = peaks([], **sizes), peaks([Recompute()], **sizes)
    assert len(recomputed) == 2
    assert all(before >= 5 * after > 0 for before, after in zip(plain, recomputed, strict=True))


def test_a_layer_that_ends_in_rrelu_draws_its_noise_again():
    assert_exact(lambda: nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.RReLU()) for _ in range(3))))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("settings", [{"checkpoints": "1"}, {"budget": 0.5}])
def test_a_scripted_layer_is_refused(settings):
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8)))
    with pytest.raises(Refused, match=r"model\.1"):
        fit(Task(model), regression_batches(1), [Recompute(**settings)])
