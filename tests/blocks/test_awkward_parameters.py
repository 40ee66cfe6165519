"""Frozen, tied, idle and sparse parameters under every registered block, on two ranks and on one."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, adamw, assert_same, fit, quick, replica, sgd, snapshot
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import BLOCKS, Amp, Clip, Dgc, GradientMerge, Lamb, Recompute
from trainer.chain import Context, Pace, resolve
from trainer.chain.audience import for_reader
from trainer.chain.conversion import convert
from trainer.chain.resolve import OptimizerFacts

SPARSE = Dgc(min_numel=64, sparsity=0.5, rampup_begin_step=1)
MASTERS = Amp(dtype="fp16", master_weights=True, init_loss_scaling=64)
# This model skips layers, for which one stage of a pipeline stops the run.
CHAINS = {name: [quick(name)] for name in BLOCKS if name != "pipeline"} | {
    "dgc compressing": [SPARSE],
    "fp16": [Amp(dtype="fp16", init_loss_scaling=64)],
    "master weights": [MASTERS],
    "clip by value": [Clip(by="value", max=0.01)],
    "many": [SPARSE, MASTERS, Lamb(), Clip(max=0.1), GradientMerge(), Recompute()],
}
OPTIMIZERS = {"adamw": adamw(), "sgd": sgd()}
CASES = [
    (name, rule)
    for name, blocks in CHAINS.items()
    for rule in OPTIMIZERS
    if not resolve(blocks, Context((OptimizerFacts(rule),))).problems
]


class Awkward(nn.Module):
    def __init__(self, sparse, replica):
        super().__init__()
        self.replica = replica
        self.table, self.words = nn.Embedding(16, 8, sparse=sparse), nn.Embedding(8, 8)
        names = ("frozen", "always", "never", "one_rank", "early")
        self.layers = nn.ModuleDict({name: nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for name in names})
        self.layers.frozen.requires_grad_(False)
        self.head = nn.Linear(8, 8)
        self.head.weight = self.words.weight

    def forward(self, batch):
        tokens, index = batch
        x = self.layers.always(self.layers.frozen(self.table(tokens) + self.words(tokens % 8)))
        if self.replica == 0:
            x = self.layers.one_rank(x)
        return self.head(self.layers.early(x) if index in (0, 2) else x)


def train(name, rule, sparse):
    torch.manual_seed(0)
    task = Task(Awkward(sparse, replica(CHAINS[name])), OPTIMIZERS[rule])
    convert(task, CHAINS[name] if any(block.converts() for block in CHAINS[name]) else [])
    start, generator = snapshot(task.model), torch.Generator().manual_seed(task.model.replica)
    batches = [
        ((torch.randint(16, (12,), generator=generator), index), torch.randn(12, 8, generator=generator))
        for index in range(8)
    ]
    try:
        fit(task, batches, CHAINS[name], [0])
    except Refused as refusal:
        return str(refusal), len(task.history)
    assert task.model.head.weight is task.model.words.weight
    return start, task.history[3], snapshot(task.model), task.evaluated[-1]


def train_all():
    return {case: (train(*case, sparse=False), train(*case, sparse=True)) for case in CASES}


@pytest.fixture(
    scope="module", params=[1, pytest.param(2, marks=pytest.mark.long)], ids=["one rank", "two ranks"]
)
def results(request):
    return on_ranks(request.param, train_all)


def lacks_ranks(results, case):
    problems = resolve(CHAINS[case[0]], Context(world_size=len(results))).problems
    assert not problems or results[0][case] == ((for_reader(problems[0]), 0),) * 2
    return bool(problems)


@pytest.mark.parametrize("case", CASES, ids=" over ".join)
def test_frozen_tied_and_idle_parameters(results, case):
    if lacks_ranks(results, case):
        return
    start, halfway, end, evaluated = results[0][case][0]
    assert_same(results[-1][case][0][2:], (end, evaluated))
    for name in start:
        still = "frozen" in name or "never" in name or (case[0] == "lora" and ".lora_" not in name)
        # asp prunes a trainable weight once, whether it has a gradient or not.
        untouched = still and (case[0], name) != ("asp", "layers.never.0.weight")
        assert torch.equal(end[name], start[name]) == untouched, name
        assert torch.equal(evaluated[name], start[name]) == untouched, name
        assert torch.equal(end[name], halfway[name]) == (still or "early" in name), name
    assert_same(evaluated["head.weight"], evaluated["words.weight"])


@pytest.mark.parametrize("case", CASES, ids=" over ".join)
def test_sparse_gradients_act_as_dense_ones_or_are_refused_by_name(results, case):
    if lacks_ranks(results, case):
        return
    dense, sparse = results[0][case]
    if isinstance(sparse[0], str):
        assert "model.table.weight has sparse gradients" in sparse[0]
        assert (case[1], sparse[1]) == ("adamw", 0)
        return
    assert_same(results[-1][case][1][2:], sparse[2:])
    rounding = 1e-3 if MASTERS in CHAINS[case[0]] else 1e-5
    # A worker at its own pace holds only the rows that it has looked up, until the workers synchronize.
    first = 2 if resolve(CHAINS[case[0]]).pace is Pace.FREE else 0
    torch.testing.assert_close(sparse[first:], dense[first:], rtol=0, atol=rounding)
