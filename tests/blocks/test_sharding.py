"""Sharded training against the same training without the block, on real ranks."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from tests.blocks.harness import (
    Task,
    adamw,
    assert_same,
    differs,
    fit,
    rank,
    regression_batches,
    sgd,
    snapshot,
    trainer_for,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Clip, Compile, Dgc, Ema, GradientMerge, Lamb, Lars, Recompute, Sharding
from trainer.chain import Block, Phase, Runtime, resolve
from trainer.chain.distributed.dtensor import local

WIDTH = 10


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        # With two rows, one of three ranks has none.
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2), nn.Linear(2, width)
        self.mix, self.gain = nn.Linear(width, width), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh()) + self.mix(x).tanh()


class Net(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(3))
        self.last.weight = self.first.weight
        self.layers[1].requires_grad_(False)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = layer(x)
        return self.last(x)


class Skipping(Net):
    """The ranks run different layers of equal size, and some of them twice."""

    def forward(self, x):
        for place in [*x[0, :3].argsort()[:2].tolist(), 0][: 1 + rank()]:
            x = self.layers[place](x)
        return self.last(x)


class Reaching(Net):
    def forward(self, x):
        x = super().forward(self.layers[2].mix(x)) @ self.layers[0].mix.weight
        return x + 1e-2 * sum(param.square().sum() for param in self.parameters())


class WithSideLoss(Layer):
    def forward(self, x):
        out = super().forward(x)
        self.side = self.mix(x.sin()).square().mean()
        return out


class SideLosses(Net):
    def __init__(self):
        super().__init__(WithSideLoss)

    def forward(self, x):
        return super().forward(x) + sum(vars(layer).pop("side") for layer in self.layers)


class Penalised(Net):
    def forward(self, x):
        with torch.enable_grad():
            out = super().forward(x := x.requires_grad_())
            return out + torch.autograd.grad(out.sum(), x, create_graph=True)[0]


class Clamping(Layer):
    def forward(self, x):
        self.mix.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Reentrant(Net):
    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True) if self.training else layer(x)
        return self.last(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, WIDTH)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 2, 7, 0.0) for _ in range(2)))
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))
        self.head[0].weight.register_hook(torch.zeros_like)

    def forward(self, x):
        return self.head(self.layers(self.rnn(x[:, None])[0]))[:, 0]


class Weighted(Task):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss, sync_dist=True)
        return {"loss": loss, "weight": (index + 2 * rank()) % 4}

    def validation_step(self, batch, index):
        self.log("val_loss", Task.training_step(self, batch, index), batch_size=len(batch[0]))

    def on_train_batch_end(self, *_):
        pass

    def on_validation_epoch_end(self):
        with self.trainer.precision_plugin.forward_context():
            self.sample = self.model(torch.ones(2, WIDTH)).detach()


class Normalise(Block):
    """A user's block that knows nothing of sharding."""

    claims = (Phase.GRADIENT,)

    def start(self, site):
        class Normalising(Runtime):
            def transform(self, step):
                for grad in step.grads:
                    grad.div_(grad.norm() + 1)

        return Normalising()


def grouped(model):
    params = list(model.parameters())
    groups = [{"params": params[:5], "lr": 0.02, "l1": 0.01}, {"params": params[5:], "weight_decay": 0.1}]
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3, fused=True)


ADAM = adamw(eps=1e-3)
FP16 = Amp(dtype="fp16", init_loss_scaling=2**19, decr_every_n_nan_or_inf=1, decr_ratio=1 / 64)
# The stages, the model, the other blocks, the optimizer and the tolerance.
CASES = {
    "groups": ((1, 2, 3), Net, [], grouped, 1e-5),
    "lamb": ((1, 3), Net, [Lamb(), Clip(max=0.1), GradientMerge(k_steps=3), Ema(decay=0.5)], ADAM, 1e-5),
    "lars": ((1, 3), Net, [Lars(coeff=0.1), Clip(by="norm", max=0.01), Recompute()], sgd(), 1e-5),
    "fp16": ((3,), Net, [FP16], sgd(), 2e-3),
    "masters": ((1, 3), Net, [Amp(master_weights=True), Ema()], sgd(), 5e-3),
    "own block": ((3,), Net, [Normalise()], sgd(), 1e-5),
    "ranks skip layers": ((2, 3), Skipping, [], ADAM, 1e-5),
    "weights used from outside": ((3,), Reaching, [], sgd(), 1e-5),
    "side losses": ((3,), SideLosses, [], sgd(), 1e-5),
    "side losses recomputed": ((3,), SideLosses, [Recompute(checkpoints="layers.*")], sgd(), 1e-5),
    "double backward": ((3,), Penalised, [], sgd(lr=0.01), 1e-5),
    "writes to weights": ((3,), lambda: Net(Clamping), [], sgd(), 1e-5),
    "reentrant checkpoint": ((3,), Reentrant, [], sgd(), 1e-5),
    "recurrent": ((3,), Recurrent, [], sgd(), 1e-5),
    "compiled": ((3,), Net, [Compile(backend="eager"), Recompute()], sgd(), 1e-5),
}


class Averaging(Block):
    """The reference exchange: one that takes any control flow, which DDP does not."""

    claims = (Phase.EXCHANGE,)

    def start(self, site):
        class AllReduce(Runtime):
            def exchange(self, step):
                site.ranks.average_gradients_(list(step.params.values()))

        return AllReduce()


def batches(count, seed=0):
    return regression_batches(count, width=WIDTH, seed=seed + rank())


def outside_view(model):
    return [(type(part), sorted(vars(part)), len(part._forward_pre_hooks)) for part in model.modules()]


def train(case, stage):
    _, build, blocks, optimizer, _ = CASES[case]
    torch.manual_seed(0)
    task = Weighted(build(), optimizer)
    start, params, view = snapshot(task.model), list(task.parameters()), outside_view(task.model)
    if stage:
        blocks = [*blocks, Sharding(stage=stage)]
    elif blocks:
        blocks = [block for block in blocks if block.name != "compile"]
    else:
        # With any block, DDP tolerates unused parameters, and this GradientMerge changes nothing.
        blocks = [Averaging() if build is Reentrant else GradientMerge(k_steps=1)]
    # Each rank has another number of validation batches.
    trainer = fit(task, batches(5), blocks, batches(1 + rank(), seed=7))
    assert differs(snapshot(task.model), start)
    assert all(now is before for now, before in zip(task.parameters(), params, strict=True))
    assert outside_view(task.model) == view
    health = {key: float(value) for key, value in trainer.strategy.chain.metrics().items()}
    assert health.pop("compiled_calls", 1) > 0
    return {
        "weights": snapshot(copy.deepcopy(task.model)),
        "val_loss": trainer.callback_metrics["val_loss"],
        "sample": task.sample.float(),
        "health": health,
    }


def train_all():
    return {(case, stage): train(case, stage) for case in CASES for stage in (0, *CASES[case][0])}


@pytest.fixture(scope="module")
def results():
    return on_ranks(3, train_all)


@pytest.mark.parametrize(("case", "stage"), [(case, stage) for case in CASES for stage in CASES[case][0]])
def test_three_ranks_train_and_validate_as_without_sharding(results, case, stage):
    tolerance = CASES[case][-1]
    for of_rank in results:
        got, want = of_rank[case, stage], of_rank[case, 0]
        torch.testing.assert_close(got, want, rtol=10 * tolerance, atol=10 * tolerance)
        torch.testing.assert_close(got["weights"], want["weights"], rtol=0, atol=tolerance * (stage > 1))
        assert_same(got["weights"], results[0][case, stage]["weights"])
    if case == "fp16":
        assert 0 < got["health"]["skipped_steps"] < 5


class Measured(Task):
    def on_train_batch_end(self, *_):
        pass

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 1:
            self.on_fsdp = any(isinstance(part, FSDPModule) for part in self.modules())
            self.state = sum(
                local(value).nbytes for state in optimizer.state.values() for value in state.values()
            )
            assert all(local(param.grad) is not None for param in self.parameters())
            self.live = live_bytes()


def live_bytes():
    """Of every tensor in the process, so that no whole copy can hide."""
    gc.collect()
    storages = [
        value.untyped_storage() for value in gc.get_objects() if type(value) in (torch.Tensor, nn.Parameter)
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def measure(stage):
    before = live_bytes()
    torch.manual_seed(0)
    task = Measured(nn.Sequential(*(Layer(128) for _ in range(4))), adamw())
    data = [tuple(torch.randn(2, 2, 128, generator=torch.Generator().manual_seed(rank())))] * 2
    trainer = trainer_for([Sharding(stage=stage) if stage else Clip(max=1e9)], limit_val_batches=0)
    sizes, real = [], dist.all_to_all_single

    def scatter(received, sent, **options):
        sizes.append(sent.nbytes)
        return real(received, sent, **options)

    with mock.patch.object(dist, "all_to_all_single", scatter):
        trainer.fit(task, torch.utils.data.DataLoader(data, batch_size=None, sampler=OwnOrder(data)))
    return {
        "live": task.live - before,
        "state": task.state,
        "on_fsdp": task.on_fsdp,
        "scattered": sum(sizes) / 2,
        "sent": trainer.strategy.ranks.bytes_sent,
        "size": sum(param.nbytes for param in task.parameters()),
        "weights": snapshot(task),
    }


class OwnOrder(torch.utils.data.DistributedSampler):
    def __init__(self, data):
        super().__init__(data, num_replicas=1, rank=0, shuffle=False)


def measure_all():
    gc.freeze()
    return [measure(stage) for stage in range(4)]


def test_two_ranks_each_hold_half_and_count_what_they_send():
    for plain, first, second, third in on_ranks(2, measure_all):
        size = plain["size"]
        assert first["state"] <= 0.55 * plain["state"]
        assert_same(first["weights"], plain["weights"])
        for sharded in (second, third):
            assert sharded["on_fsdp"]
            assert sharded["live"] <= 0.55 * 4 * size <= 0.55 * plain["live"]
            assert sharded["scattered"] == pytest.approx(size, rel=0.01)
            torch.testing.assert_close(sharded["weights"], plain["weights"], rtol=0, atol=1e-5)
        # One broadcast at the start, and then two steps.
        per_step = [(run["sent"] - size) / 2 / size for run in (plain, first, second, third)]
        assert per_step == pytest.approx([1, 1.5, 1, 1.5], rel=0.01)


@pytest.mark.parametrize("stage", [1, 3])
def test_one_process_keeps_the_arithmetic(stage):
    def weights(*blocks):
        torch.manual_seed(0)
        fit(task := Task(Net(), ADAM), batches(3), [Lamb(), *blocks])
        return task.history[-1]

    assert_same(weights(Sharding(stage=stage)), weights())


@pytest.mark.parametrize(
    ("stage", "other", "reason"),
    [
        (3, Recompute(budget=0.5), "has freed their weights"),
        (2, Recompute(offload="disk"), "has freed their weights"),
        (1, Recompute(budget=0.5), None),
        (3, Averaging(), "exchange phase"),
        (1, Averaging(), None),
        (1, Dgc(), "nothing to shard"),
    ],
)
def test_what_it_runs_with_follows_from_the_stage(stage, other, reason):
    problems = resolve([Sharding(stage=stage), other]).problems
    assert [reason in problem for problem in problems] == ([True] if reason else [])


def refusals():
    torch.manual_seed(0)
    early, late = Task(Net()), Task(Net())
    optimizer, start = sgd()(early), snapshot(early)
    early.build = lambda _: optimizer
    late.on_fit_start = lambda: late.model.first.weight.register_hook(torch.zeros_like)
    messages = []
    for task, block in ((early, Sharding()), (late, Sharding()), (Task(Net()), Sharding(layers="layerz"))):
        with pytest.raises(Refused) as refusal:
            fit(task, batches(1), [block])
        messages.append(str(refusal.value))
    assert_same(snapshot(early), start)
    return messages


def test_what_would_miss_the_shards_is_refused_and_the_model_is_given_back():
    early, late, pattern = on_ranks(2, refusals)[1]
    assert "Build it in configure_optimizers" in early
    assert "model.first.weight has a gradient hook" in late
    assert "matches no module" in pattern
