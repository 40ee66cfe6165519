"""The forecast of traffic for pairs of splits, against the bytes that four real ranks send."""

from functools import partial

import pytest

from tests.parallel.harness import BATCH, train
from tests.parallel.models import build, gpt, rows
from tests.parallel.passes import loss_of
from tests.processes import on_ranks
from trainer.blocks import Amp, Pipeline, Recompute, Sharding, TensorParallel
from trainer.blocks.recompute.estimating import fake_tensors
from trainer.chain import Phase, resolve
from trainer.chain.costs import Costs

RANKS = 4
CASES = [
    ("llama", [Sharding()]),
    ("gpt", [Sharding(degree=2), Amp(master_weights=True)]),
    ("gpt", [TensorParallel(), Sharding()]),
    ("llama", [TensorParallel(), Recompute()]),
    ("gpt", [Pipeline()]),
    ("llama", [Pipeline(), Sharding()]),
    ("own", [Pipeline(schedule="gpipe"), Sharding(stage=2)]),
    (partial(gpt, layers=4), [Pipeline(schedule="interleaved"), Sharding()]),
    ("llama", [TensorParallel(), Pipeline()]),
]


def forecast(model, blocks):
    with fake_tensors():
        task = build(model)
    plan, params = resolve(blocks), list(task.parameters())
    replicas = RANKS // plan.model_parallel_size
    costs = Costs(replicas, [(p.numel(), 4) for p in params], sum(p.nbytes for p in params), 1, module=task)
    costs.batch, costs.forward = rows(BATCH // replicas).tensors, partial(loss_of, task)
    for block in sorted(plan.blocks, key=lambda block: Phase.MODULE in block.phases()):
        block.forecast(costs)
    return costs.sent_per_step


def second_steps(cases):
    return [train(model, blocks, steps=2)["sent_by_step"][1] for model, blocks in cases]


@pytest.mark.long
@pytest.mark.parametrize("cases", [CASES[:-2], CASES[-2:]], ids=["data axes", "several runs or splits"])
def test_the_forecast_is_within_a_tenth_of_what_the_busiest_rank_sends(cases):
    counted = map(max, zip(*on_ranks(RANKS, second_steps, cases), strict=True))
    ratios = [forecast(*case) / sent for case, sent in zip(cases, counted, strict=True)]
    assert ratios == pytest.approx([1] * len(cases), abs=0.1)
