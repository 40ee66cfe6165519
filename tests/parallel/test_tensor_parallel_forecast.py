"""The forecast of tensor parallelism against what real ranks send and hold."""

from functools import partial

import pytest
import torch

from tasks.language_model import LanguageModel
from tests.parallel import odd_models as odd
from tests.parallel.harness import BATCH, train
from tests.parallel.models import build, gpt, rows
from tests.parallel.passes import loss_of
from tests.processes import on_ranks
from trainer.blocks import Amp, GradientMerge, Recompute, TensorParallel
from trainer.blocks.recompute.estimating import fake_tensors
from trainer.chain import Phase, resolve
from trainer.chain.costs import Costs

AUTO, SEQUENCE = TensorParallel(), TensorParallel(sequence=True)


def chunked():
    return LanguageModel(gpt().model, chunked_head=True)


QUICK = [("gpt", [AUTO]), ("own", [SEQUENCE, Recompute()])]
LONG = [
    ("gpt", [SEQUENCE, GradientMerge(k_steps=2)]),
    ("llama", [AUTO, Recompute(), Amp(dtype="bf16")]),
    ("gpt2", [AUTO]),
    (chunked, [AUTO]),
    (odd.own(odd.WidthFromInput), [AUTO]),
    *((odd.MORE_THAT_STAY_SPLIT[name], [AUTO]) for name in ("gpt_neox", "mixtral", "one key-value head")),
]


def forecast(model, blocks):
    with fake_tensors():
        task = build(model)
    params = list(task.parameters())
    sizes = [(param.numel(), 4) for param in params]
    forward = torch.autocast("cpu", enabled=any(isinstance(b, Amp) for b in blocks))(partial(loss_of, task))
    costs = Costs(1, sizes, sum(p.nbytes for p in params), 1, module=task, batch=rows(BATCH).tensors)
    costs.forward = forward
    for block in sorted(resolve(blocks).blocks, key=lambda block: Phase.MODULE in block.phases()):
        block.forecast(costs)
    return costs


def counted(cases):
    """The bytes of the second step, and those of the weights and their momentum."""
    found = []
    for model, blocks in cases:
        run = train(model, blocks, steps=2)
        found.append((run["sent_by_step"][1], sum(run["held"].values())))
    return found


@pytest.mark.parametrize("cases", [QUICK, pytest.param(LONG, marks=pytest.mark.long)], ids=["quick", "long"])
def test_the_forecast_is_what_rank_zero_sends_and_holds(cases):
    forecasts = [forecast(*case) for case in cases]
    sent, held = zip(*on_ranks(2, counted, cases)[0], strict=True)
    assert [costs.sent_by_axis["tp"] for costs in forecasts] == pytest.approx(sent, rel=0.05)
    assert [costs.weights + costs.optimizer_state for costs in forecasts] == pytest.approx(held, rel=0.01)


def test_sequence_parallelism_keeps_fewer_activations_but_checkpoints_stay_whole():
    chains = [SEQUENCE], [AUTO], [AUTO, Recompute()]
    shares = [forecast(partial(gpt, layers=12), blocks).activation_share for blocks in chains]
    assert 0.5 <= shares[0] < shares[1] < shares[2] < 1
