import math
import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.blocks.dgc_reference import BETA1, BETA2, EPSILON, Reference
from tests.blocks.harness import (
    CountedCollectives,
    Scripted,
    Task,
    adamw,
    assert_same,
    fit,
    random_tensors,
    rank,
    regression_batches,
    sgd,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Clip, Dgc, Ema, GradientMerge, Lamb
from trainer.blocks.dgc.selection import top_k_indices

SHAPES = {"big": (20, 30), "edge": (200,), "below": (199,), "bias": (5,)}
STEPS = 9


@dataclass(frozen=True)
class Case:
    rule: str = "sgd"
    momentum: float = 0.9
    nesterov: bool = False
    decay: float = 0.0
    l1: float = 0.0
    clip: str | None = None
    limit: float = 1.0
    excluded: tuple = ()
    gaps: bool = False
    begin: int = 2
    rampup: int = 4
    sparsity: tuple = (0.5, 0.9, 0.98)
    min_numel: int = 200


CASES = {
    "momentum": Case(),
    "no momentum": Case(momentum=0.0, begin=0),
    "nesterov": Case(nesterov=True, decay=0.1),
    "decay and l1": Case(decay=0.1, l1=0.05),
    "one value a step": Case(sparsity=(1.0,), begin=0),
    "clip norm": Case(clip="norm", limit=2.0, decay=0.1),
    "clip global norm": Case(clip="global_norm", limit=2.0),
    # The decay breaks ties between clipped values.
    "clip value": Case(clip="value", limit=2.0, decay=0.1),
    "missing gradients": Case(gaps=True, decay=0.1, l1=0.05, clip="global_norm"),
    "adam": Case("adam", decay=0.1),
    "adamw": Case("adamw", decay=0.1, clip="global_norm"),
    "adamw from the start": Case("adamw", begin=0, gaps=True),
    "lamb": Case("lamb", decay=0.1, excluded=("edge", "bias")),
    "lamb without decay": Case("lamb", begin=0, gaps=True),
}


def gradients(case, of_rank, step):
    grads = random_tensors(SHAPES, 1000 * of_rank + step + 1, dtype=torch.float64)
    if case.gaps and (step == 4 or (step + of_rank) % 3 == 0):
        del grads["big"], grads["bias"]
    return grads


def rate(step):
    return 0.1 / (1 + step)


def train(case):
    def build(model):
        groups = [{"params": model.parameters(), "l1": case.l1}]
        common = {"lr": 1.0, "weight_decay": 0.0 if case.rule == "lamb" else case.decay}
        if case.rule == "sgd":
            optimizer = torch.optim.SGD(groups, momentum=case.momentum, nesterov=case.nesterov, **common)
        else:
            cls = torch.optim.AdamW if case.rule == "adamw" else torch.optim.Adam
            optimizer = cls(groups, betas=(BETA1, BETA2), eps=EPSILON, **common)
        return [optimizer], [
            {"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, rate), "interval": "step"}
        ]

    blocks = [
        Dgc(sparsity=case.sparsity, rampup_begin_step=case.begin, rampup_step=case.rampup, min_numel=200)
    ]
    if case.rule == "lamb":
        blocks.append(Lamb(weight_decay=case.decay, exclude_from_weight_decay=case.excluded))
    if case.clip:
        blocks.append(Clip(by=case.clip, max=case.limit))
    task = Scripted(random_tensors(SHAPES, 0, dtype=torch.float64), build)
    fit(task, [gradients(case, rank(), step) for step in range(STEPS)], blocks)
    return task.history


def train_all():
    return {name: train(case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def three_ranks():
    return on_ranks(3, train_all)


def assert_follows_formulas(history, case, size):
    reference = Reference(random_tensors(SHAPES, 0, dtype=torch.float64), size, case)
    assert len(history) == STEPS
    for step, weights in enumerate(history):
        reference.step([gradients(case, of_rank, step) for of_rank in range(size)], rate(step))
        for name, weight in weights.items():
            torch.testing.assert_close(
                weight.view(-1), torch.from_numpy(reference.w[name]), rtol=0, atol=1e-9
            )


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_follow_the_formulas(three_ranks, name):
    assert_follows_formulas(three_ranks[0][name], CASES[name], 3)
    for other in three_ranks[1:]:
        assert_same(other[name], three_ranks[0][name])


@pytest.mark.parametrize("name", ["nesterov", "clip global norm", "lamb"])
def test_one_process_follows_the_same_formulas(name):
    assert_follows_formulas(train(CASES[name]), CASES[name], 1)


class Counting(Scripted):
    def on_train_batch_start(self, *_):
        self.counter.calls, self.before = [], self.trainer.strategy.ranks.bytes_sent

    def on_train_batch_end(self, *_):
        self.history.append((list(self.counter.calls), self.trainer.strategy.ranks.bytes_sent - self.before))


def traffic():
    shapes = {"a": (200, 200), "b": (100, 200), "c": (30000,), "bias": (10,)}
    task = Counting(random_tensors(shapes, 0))
    with CountedCollectives() as task.counter:
        batches = [random_tensors(shapes, 10 * rank() + step) for step in range(4)]
        fit(task, batches, [Dgc(rampup_begin_step=1), GradientMerge(k_steps=2)])
    return task.history


def test_an_update_is_two_small_collectives_and_a_merged_batch_is_none():
    # Four bytes for each dense value and for each tensor's flag; eight for each value that is selected.
    dense, small, sparse = 4 * (90010 + 4), 4 * (10 + 4), 8 * (40 + 20 + 30)
    for batches in on_ranks(2, traffic):
        assert batches == [
            ([], 0),
            ([("all_reduce", dense)], dense),
            ([], 0),
            ([("all_reduce", small), ("all_gather", sparse)], small + sparse),
        ]


def transports():
    task = Counting(random_tensors({"a": (600,)}, 0))
    with CountedCollectives() as task.counter:
        batches = [random_tensors({"a": (600,)}, 10 * rank() + step) for step in range(2)]
        fit(task, batches, [Dgc(sparsity=[0.6, 0.7], rampup_step=2, min_numel=200)])
    return [calls[-1] for calls, _ in task.history]


def test_a_step_goes_densely_where_that_is_less():
    # On three ranks the two cost the same at k = 200. The formulas above cover both, at 0.5 and 0.9.
    assert on_ranks(3, transports) == [[("all_reduce", 4 * 600), ("all_gather", 8 * 180)]] * 3


def test_top_k_is_exact():
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    for trial in range(300):
        size = chance.choice([1, 7, 129, 1000, 4099, 50001])
        k = max(1, round(size * chance.choice([1, 0.5, 0.25, 0.06, 0.01, 0.001, 0])))
        values = torch.randn(size, generator=generator)
        values = [
            values,
            values.round(),
            values.sort().values,
            -values.abs().sort().values,
            values * (torch.rand(size, generator=generator) < 0.0005),
            torch.zeros(size),
        ][trial % 6]
        indices = top_k_indices(values, k)
        assert len(indices.unique()) == len(indices) == k
        assert_same(values[indices].abs().sort().values, values.abs().sort().values[-k:])


def test_top_k_searches_a_small_part_of_a_large_tensor(monkeypatch):
    searched, real = [], torch.Tensor.topk
    monkeypatch.setattr(
        torch.Tensor, "topk", lambda t, *a, **k: searched.append(t.numel()) or real(t, *a, **k)
    )
    top_k_indices(torch.randn(1_000_000), 1000)
    assert 0 < sum(searched) < 100_000


def with_and_without_overflows():
    results = []
    for build, extra in ((sgd(), []), (adamw(), []), (adamw(), [Lamb()])):
        clean = [random_tensors(SHAPES, 10 * rank() + step) for step in range(6)]
        spoiled = {name: grad.clone() for name, grad in clean[0].items()}
        if rank() == 1:
            spoiled["big"][3, 3] = math.inf
        runs = []
        for batches in (clean, [spoiled, *clean[:3], spoiled, spoiled, *clean[3:]]):
            task = Scripted(random_tensors(SHAPES, 0), build)
            dgc = Dgc(sparsity=[0.5, 0.9], rampup_begin_step=1, rampup_step=4, min_numel=200)
            blocks = [dgc, Amp(dtype="fp16", decr_ratio=0.5), Ema(decay=0.5), Clip(), *extra]
            chain = fit(task, batches, blocks, [{}]).strategy.chain
            state = (task.history[-1], task.evaluated[-1], chain.runtimes["dgc"].rank_state_dict())
            runs.append((state, chain.metrics()["skipped_steps"], chain.metrics()["loss_scale"]))
        results.append(runs)
    return results


def test_an_overflow_on_one_rank_poisons_nothing():
    for results in on_ranks(2, with_and_without_overflows):
        for (clean, *clean_health), (spoiled, *spoiled_health) in results:
            assert_same(spoiled, clean)
            assert (clean_health, spoiled_health) == ([0, 32768], [3, 16384])


def stopped_and_not(folder):
    def run(**options):
        task = Scripted(random_tensors(SHAPES, 0), adamw())
        batches = [random_tensors(SHAPES, 10 * rank() + step) for step in range(3)]
        dgc = Dgc(sparsity=[0.5, 0.9], rampup_begin_step=1, rampup_step=6, min_numel=200)
        return fit(task, batches, [dgc], **options), task.history[-1]

    run()[0].save_checkpoint(folder / "half.ckpt")
    return run(max_epochs=2, ckpt_path=folder / "half.ckpt")[1], run(max_epochs=2)[1]


def test_each_rank_resumes_its_own_residuals(tmp_path):
    for resumed, whole in on_ranks(3, stopped_and_not, tmp_path):
        assert_same(resumed, whole)


def layouts():
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        shapes = {"kernel": (8, 6, 3, 3), "other": (300,)}
        task = Scripted(random_tensors(shapes, 0), sgd(weight_decay=0.1)).to(memory_format=layout)
        task.model.other.data = task.model.other.data.double()
        batches = [random_tensors(shapes, 10 * rank() + step) for step in range(4)]
        fit(task, batches, [Dgc(sparsity=0.9, rampup_begin_step=1, min_numel=200)])
        results.append(task.history[-1])
    return results


def test_memory_layout_and_mixed_types_change_nothing():
    for contiguous, channels_last in on_ranks(2, layouts):
        torch.testing.assert_close(channels_last, contiguous)


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda model: torch.optim.RMSprop(model.parameters()), "RMSprop"),
        (adamw(amsgrad=True), "amsgrad"),
        (sgd(dampening=0.5), "dampening"),
        (sgd(maximize=True), "maximize"),
    ],
)
def test_a_rule_that_it_cannot_follow_is_refused(build, named):
    with pytest.raises(Refused, match=f"dgc.*{named}"):
        fit(Scripted(random_tensors(SHAPES, 0), build), [{}], [Dgc()])


def test_it_says_so_when_no_tensor_is_large_enough(caplog):
    fit(Scripted(random_tensors(SHAPES, 0)), [random_tensors(SHAPES, 1)], [Dgc()])
    assert "largest trainable tensor has 600 values" in caplog.text


def test_a_lazy_module_is_refused_by_name():
    with pytest.raises(Refused, match=r"dgc needs the shape of model\.weight"):
        fit(Task(nn.LazyLinear(8)), regression_batches(1), [Dgc()])
