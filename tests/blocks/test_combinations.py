"""Every pair of registered blocks, and random larger sets, on two real processes. Names no block."""

import random
import re
from functools import cache
from itertools import combinations
from unittest import mock

import pytest
import torch
from torch import nn

from tests.blocks.harness import (
    Task,
    adamw,
    assert_same,
    differs,
    fit,
    quick,
    regression_batches,
    replica,
    sgd,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import BLOCKS
from trainer.chain import Context, Pace, Phase, Runtime, resolve
from trainer.chain.chain import HOOKS
from trainer.chain.resolve import OptimizerFacts

# The first test waits for all the runs.
pytestmark = pytest.mark.timeout(900)

OPTIMIZERS = {"adamw": adamw(lr=1e-3), "sgd": sgd(lr=1e-3)}
# A square layer of this width is large enough to be compressed by default.
WIDTH = 128


def problems(names, rule, world_size=2):
    return resolve(
        [BLOCKS[name]() for name in names], Context((OptimizerFacts(rule),), world_size=world_size)
    ).problems


def rule_for(names):
    return min(OPTIMIZERS, key=lambda rule: len(problems(names, rule)))


def allowed(names):
    return not problems(names, rule_for(names))


def larger_sets():
    """Random sets, and for each a set grown in the same order for as long as it is allowed."""
    chance = random.Random(0)
    for _ in range(6):
        order, grown = chance.sample(sorted(BLOCKS), len(BLOCKS)), []
        for name in order:
            if allowed([*grown, name]):
                grown.append(name)
        yield tuple(sorted(order[: chance.randint(3, 5)]))
        yield tuple(sorted(grown))


def are_neighbours(names):
    """Whether a pair is among those that CI has time for. They give each block four partners."""
    first, second = map(sorted(BLOCKS).index, names)
    return min(second - first, first + len(BLOCKS) - second) <= 2


PAIRS = tuple(combinations(sorted(BLOCKS), 2))
QUICK_PAIRS = tuple(filter(are_neighbours, PAIRS))
OTHER_PAIRS = tuple(names for names in PAIRS if names not in QUICK_PAIRS)
LARGER_SETS = tuple(dict.fromkeys(names for names in larger_sets() if len(names) > 2))


class Layer(nn.Module):
    eager_calls = 0
    compiled_calls = torch.zeros(())
    """A compiler would take each value of an int for a new case."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Tanh(), nn.Dropout(0.1))

    def forward(self, x):
        if torch.compiler.is_compiling():
            Layer.compiled_calls.add_(1)
        else:
            Layer.eager_calls += 1
        return x + self.inner(x)


class Steep(Task):
    def training_step(self, batch, index):
        # Large and uneven, so that a limit on the gradient matters even to Adam.
        return super().training_step(batch, index) * 10 * (1 + index % 3)


def spying(cls, idle):
    """Patches a block so that ``idle`` holds the hooks of its phases that it defines and that never ran."""
    real = cls.start

    def start(block, site):
        runtime = real(block, site)
        for hook in (hook for phase in cls.claims for hook in HOOKS.get(phase, ())):
            if getattr(type(runtime), hook) is not getattr(Runtime, hook):
                key, method = f"{cls.name}.{hook}", getattr(runtime, hook)
                idle.add(key)
                setattr(runtime, hook, lambda *a, key=key, method=method: idle.discard(key) or method(*a))
        return runtime

    return mock.patch.object(cls, "start", start)


@cache
def run(names, rule):
    torch.manual_seed(0)
    task, idle = Steep(nn.Sequential(Layer(), Layer()), OPTIMIZERS[rule]), set()
    Layer.eager_calls = 0
    Layer.compiled_calls.zero_()
    patches = [spying(BLOCKS[name], idle) for name in names]
    for patch in patches:
        patch.start()
    blocks = [quick(name) for name in names]
    try:
        trainer = fit(task, regression_batches(8, width=WIDTH, seed=100 + replica(blocks)), blocks, [0])
    except Refused as refusal:
        return {"refusal": refusal.problems, "batches": len(task.history)}
    finally:
        mock.patch.stopall()
    return {
        "weights": {name: param.detach() for name, param in task.model.named_parameters()},
        "evaluated": task.evaluated[-1],
        # How often a waiting worker asks for its turn varies.
        "bytes": trainer.strategy.chain.pace is not Pace.FREE and trainer.strategy.ranks.bytes_sent,
        "calls": [Layer.eager_calls, Layer.compiled_calls.item()],
        "idle": idle,
        "chain": trainer.strategy.chain.plan.names,
    }


def examine(names):
    rule = rule_for(names)
    result = dict(run(names, rule))
    if "refusal" in result:
        return result
    result["reversed"] = run(names[::-1], rule)
    result["effects"] = {}
    for name in names:
        without = run(tuple(other for other in names if other != name), rule)
        # If the others need this block, its hooks are the evidence.
        result["effects"][name] = "refusal" in without or (
            any(differs(result[key], without[key]) for key in ("weights", "evaluated"))
            or any(result[key] != without[key] for key in ("bytes", "calls"))
        )
    return result


def examine_all(sets):
    return {names: examine(names) for names in sets}


@pytest.fixture(scope="module")
def pairs():
    return on_ranks(2, examine_all, QUICK_PAIRS)


@pytest.fixture(scope="module")
def other_pairs():
    return on_ranks(2, examine_all, OTHER_PAIRS)


@pytest.fixture(scope="module")
def larger():
    return on_ranks(2, examine_all, LARGER_SETS)


@pytest.mark.parametrize("names", QUICK_PAIRS, ids="+".join)
def test_a_pair_trains_with_both_blocks_acting_or_is_refused_by_name(pairs, names):
    assert_trained_or_refused(pairs, names)


@pytest.mark.long
@pytest.mark.parametrize("names", OTHER_PAIRS, ids="+".join)
def test_every_other_pair_trains_with_both_blocks_acting_or_is_refused_by_name(other_pairs, names):
    assert_trained_or_refused(other_pairs, names)


@pytest.mark.long
@pytest.mark.parametrize("names", LARGER_SETS, ids="+".join)
def test_a_larger_set_trains_with_every_block_acting_or_is_refused_by_name(larger, names):
    assert_trained_or_refused(larger, names)


def assert_trained_or_refused(results, names):
    first, second = (of_rank[names] for of_rank in results)
    clashes = [pair for pair in combinations(names, 2) if not allowed(pair)]
    if clashes:
        assert first == second
        assert first["batches"] == 0
        for one, other in clashes:
            # A block that splits the model takes both ranks. tests/parallel has more for such pairs.
            lacks_ranks = not problems((one, other), rule_for((one, other)), world_size=None)
            words = {"processes"} if lacks_ranks else {one, other}
            assert any(words <= set(re.findall(r"\w+", problem)) for problem in first["refusal"])
        return
    assert sorted(first["chain"]) == list(names)
    assert first["idle"] == set()
    # A block that splits the model leaves one replica here, so an exchange has nothing to act on.
    one_replica = resolve([BLOCKS[name]() for name in names]).model_parallel_size > 1
    acting = [name for name in names if not (one_replica and Phase.EXCHANGE in BLOCKS[name].claims)]
    assert [name for name in acting if not first["effects"][name]] == []
    assert all(weight.isfinite().all() for weight in first["weights"].values())
    for key in ("weights", "evaluated"):
        assert_same(second[key], first[key])
        assert_same(first["reversed"][key], first[key])
