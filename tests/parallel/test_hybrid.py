"""Hybrid sharding, and exchanges between sharded replicas, on four real processes."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from tests.engine.kit import rank
from tests.parallel.harness import assert_matches, share_of_layers, train, unsplit
from tests.parallel.layouts import SaveOnce, train_and_resume
from tests.parallel.models import WIDTH, OwnTask, build, rows
from tests.processes import on_ranks
from trainer.blocks import ASync, Clip, Dgc, Ema, Fp16Allreduce, LocalSgd, Sharding
from trainer.blocks.sharding import OFFLOAD_BUCKET_BYTES
from trainer.chain import Context, resolve
from trainer.chain.costs import Costs
from trainer.engine.checkpoint.io import SafeCheckpointIO

EXTRAS = (Clip(max=0.1), Ema(decay=0.5))


def hybrid_runs(folder):
    runs = {
        (stage, rule): train_and_resume(
            "own", [Sharding(stage=stage, degree=2), *EXTRAS], rule, folder / f"{stage}.ckpt"
        )
        for stage, rule in [(1, "lamb"), (3, "lars")]
    }
    runs[2, "lars"] = train(
        "own", [Sharding(degree=4, stage=2), *EXTRAS], "lars", ckpt_path=folder / "3.ckpt"
    )
    runs["whole", "lars"] = train("own", [Sharding(degree=1), *EXTRAS], "lars", ckpt_path=folder / "3.ckpt")
    return runs


@pytest.mark.long
def test_hybrid_sharding_equals_one_process_and_resumes_at_any_degree(tmp_path):
    shares = {1: (0.6, 0.7), 2: (0.24, 0.3), 3: (0.49, 0.55), "whole": (1, 1)}
    for runs in on_ranks(4, hybrid_runs, tmp_path):
        for (stage, rule), run in runs.items():
            whole = unsplit("own", rule, EXTRAS)
            assert_matches(run, whole)
            assert shares[stage][0] <= share_of_layers(run, whole) <= shares[stage][1]
    assert_matches(
        train("own", EXTRAS, "lars", ckpt_path=tmp_path / "3.ckpt"), unsplit("own", "lars", EXTRAS)
    )


def forecast(blocks, on_gpu=False, sizes=None):
    sizes = sizes or [(param.numel(), 4) for param in build("own").parameters()]
    costs = Costs(4, sizes, sum(numel * size for numel, size in sizes), 2, on_gpu=on_gpu)
    for block in resolve(blocks).blocks:
        block.forecast(costs)
    return costs


DGC = Dgc(sparsity=0.9, min_numel=1000)
# Whatever the shards, this sends every value. The last layer's single row leaves one rank none.
DENSE_DGC = Dgc(sparsity=0.0, min_numel=30)
LOCAL_SGD = (LocalSgd(k_steps=3, begin_step=0), Ema(decay=0.5))
FORECAST = [
    [Sharding(degree=2)],
    [Sharding(degree=2, stage=1)],
    [Sharding(degree=2), Fp16Allreduce()],
    [Sharding(degree=2, stage=2), DGC],
]


def bytes_per_step():
    """Without what the start, validation and the end send."""
    return [
        (train("own", blocks, steps=3)["bytes_sent"] - train("own", blocks, steps=1)["bytes_sent"]) / 2
        for blocks in FORECAST
    ]


@pytest.mark.long
def test_the_forecast_of_traffic_is_what_is_counted():
    counted = torch.tensor(on_ranks(4, bytes_per_step)).mean(0).tolist()
    assert counted == pytest.approx([forecast(blocks).sent_per_step for blocks in FORECAST], rel=0.05)


def test_the_forecast_of_memory_follows_the_degree_and_offload():
    sizes = [(1 << 20, 4)] * 1000
    whole, hybrid = forecast([], sizes=sizes), forecast([Sharding(degree=2)], sizes=sizes)
    assert (hybrid.weights, hybrid.optimizer_state) == (whole.weights / 2, whole.optimizer_state / 2)
    blocks = [Sharding(degree=2, offload=True)]
    assert forecast(blocks, sizes=sizes).optimizer_state == hybrid.optimizer_state
    assert forecast(blocks, on_gpu=True, sizes=sizes).optimizer_state == 2 * OFFLOAD_BUCKET_BYTES / 2


def sharded_replicas(folder):
    hybrid = Sharding(degree=2)
    runs = {
        "fp16": train("own", [hybrid, Fp16Allreduce()]),
        "dense": train("own", [hybrid, DENSE_DGC], "lamb"),
    }
    runs["dgc"] = train_and_resume("own", [hybrid, DGC], "sgd", folder / "dgc.ckpt")
    train("own", [hybrid, DENSE_DGC], callbacks=[SaveOnce(folder / "dense.ckpt")])
    runs["dense, resumed"] = train("own", [Sharding(degree=4), DENSE_DGC], ckpt_path=folder / "dense.ckpt")
    for stage in (1, 3):
        blocks = [Sharding(degree=2, stage=stage), *LOCAL_SGD]
        runs["localsgd", stage] = train_and_resume("own", blocks, "sgd", folder / f"localsgd-{stage}.ckpt")
    runs["localsgd", "1, then 3"] = train("own", blocks, ckpt_path=folder / "localsgd-1.ckpt")
    return runs


def whole_replicas():
    """Each of two ranks gets the rows that two neighbours among four get."""

    def reordered(count, seed=0):
        order = torch.arange(count).view(-1, 2, 2).transpose(1, 2).flatten()
        return torch.utils.data.Subset(rows(count, seed), order.tolist())

    with mock.patch("tests.parallel.harness.rows", reordered):
        return {
            "localsgd": train("own", LOCAL_SGD),
            "dense": train("own", [DENSE_DGC], "lamb"),
            "dense, resumed": train("own", [DENSE_DGC]),
        }


@pytest.mark.long
def test_exchanges_between_sharded_replicas_equal_those_between_whole_ones(tmp_path):
    runs, whole = on_ranks(4, sharded_replicas, tmp_path)[0], on_ranks(2, whole_replicas)[0]
    close = partial(torch.testing.assert_close, rtol=0, atol=1e-5)
    for stage in (1, 3, "1, then 3"):
        assert_matches(runs["localsgd", stage], whole["localsgd"])
    close(runs["dense"]["weights"], whole["dense"]["weights"], atol=1e-4)
    close(runs["dense, resumed"]["weights"], whole["dense, resumed"]["weights"])
    plain = unsplit("own")["weights"]
    close(runs["fp16"]["weights"], plain, atol=1e-3)
    for name in ("fp16", "dgc"):
        assert not torch.equal(runs[name]["weights"]["layers.0.wq.weight"], plain["layers.0.wq.weight"])
    # The residuals of two sharded replicas, read whole.
    saved = SafeCheckpointIO().load_checkpoint(tmp_path / "dgc.ckpt")["chain"]["ranks"]
    residuals = [state["blocks"]["dgc"]["layers.0.wq.weight"]["residual"] for state in saved]
    assert residuals[0].equal(residuals[1]) and not residuals[0].equal(residuals[2])
    assert (residuals[0] == 0).float().mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(
    ("blocks", "reason"),
    [
        ([Sharding(degree=2), Dgc()], None),
        ([Sharding(degree=2), Fp16Allreduce()], None),
        ([Sharding(degree=2, stage=1), LocalSgd()], None),
        ([Sharding(), Dgc()], "unless strategy.sharding.degree is set"),
        ([Sharding(stage=1), LocalSgd()], "unless strategy.sharding.degree is set"),
        ([Sharding(degree=2, stage=1), Dgc()], "nothing to shard at stage 1"),
        ([Sharding(degree=2), ASync()], "sharding and a_sync cannot run together"),
        ([Sharding(degree=3)], "needs a multiple of 3 processes"),
    ],
)
def test_what_runs_across_replicas(blocks, reason):
    problems = resolve(blocks, Context(world_size=4)).problems
    assert reason in " ".join(problems) if reason else not problems


class PartlyFrozen(OwnTask):
    """Frozen weights in bf16 and in bytes beside trainable ones in fp32, as adapters have them."""

    def __init__(self, skips=False):
        super().__init__()
        self.skips = skips
        for layer in self.layers:
            layer.requires_grad_(False).second_norm.requires_grad_()
            layer.wo = Adapted(WIDTH)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers[: 1 + rank() % 2 if self.skips else None]:
            x = layer(x)
        return self.readout(x).squeeze(-1)


class Adapted(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.base = nn.Parameter(torch.randn(width, width).bfloat16() / width, requires_grad=False)
        self.codes = nn.Parameter(torch.randint(9, (width - 1,), dtype=torch.uint8), requires_grad=False)
        self.adapter = nn.Linear(width, width, bias=False)

    def forward(self, x):
        return x @ self.base.float() * self.codes.float().mean() + self.adapter(x)


def frozen_runs():
    return [train(PartlyFrozen, blocks, skips=True) for blocks in ([Sharding()], [])]


def test_frozen_weights_of_other_dtypes_are_sharded_with_their_layer():
    for sharded, whole in on_ranks(2, frozen_runs):
        assert_matches(sharded, whole)
        assert share_of_layers(sharded, whole) < 0.51 and "stay unsharded" not in sharded["chain"][0]
