"""A budget in real runs: with other blocks, on several ranks, across a resume, and as batches change."""

import logging
import random
from functools import lru_cache

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import LambdaCallback
from torch import nn
from torch.utils.data import DataLoader

from tests.blocks.harness import Task, assert_same, fit, rank, regression_batches, snapshot, trainer_for
from tests.blocks.memory import Peak, residual_stack
from tests.processes import on_ranks
from trainer.blocks import Amp, Ema, GradientMerge, Recompute
from trainer.blocks.recompute.planner.recorder import TraceRecorder
from trainer.blocks.recompute.planner.shapes import Shape
from trainer.chain import Refused

ROWS = 256


class Measured(Task):
    """Records each pass's peak, from the start of ``training_step`` to the end of backward."""

    def __init__(self, model):
        super().__init__(model)
        self.peaks, self.calls = [], 0

    def on_train_batch_start(self, batch, index):
        self.zero_grad()
        self.peak = None

    def training_step(self, batch, index):
        self.calls += 1
        # A dry run gets here too, but what it sets is undone.
        if self.measuring():
            self.peak = Peak().start()
        loss = super().training_step(batch, index)
        self.log("loss", loss)
        return {"loss": loss, "wide": batch[0].repeat(1, 16)}

    def measuring(self):
        return not isinstance(torch.utils._python_dispatch._get_current_dispatch_mode(), TraceRecorder)

    def on_after_backward(self):
        self.peaks.append(self.peak.stop())


def runtime_of(trainer):
    return trainer.strategy.chain.runtimes["recompute"]


def outcome(blocks, batches, model=residual_stack, kind=Task, **options):
    task = kind(model())
    random.seed(0)
    trainer = fit(task, batches, blocks, **options)
    return task, trainer, [task.history, torch.rand(1), random.random()]


def batches_of(*rows):
    return [regression_batches(1, size, seed=rank() + 10 * index)[0] for index, size in enumerate(rows)]


@pytest.mark.parametrize(
    "others",
    [[], [Amp(dtype="bf16"), GradientMerge(k_steps=2), Ema()], [Amp(dtype="fp16", master_weights=True)]],
    ids=["alone", "bf16-merge-ema", "fp16-masters"],
)
def test_a_run_has_the_bits_of_the_plain_run(others):
    batches = batches_of(*[ROWS] * 4)
    task, trainer, results = outcome([Recompute(budget=0.7), *others], batches)
    assert_same(results, outcome(others, batches)[2])
    assert runtime_of(trainer).current.redo and "training_step" not in vars(task)


def test_each_step_is_within_the_budget_as_batches_grow(caplog):
    batches = batches_of(ROWS // 2, ROWS, ROWS // 2, ROWS + 64)
    plain, _, expected = outcome([], batches, kind=Measured)
    limit = int(0.7 * plain.peaks[1])
    with caplog.at_level(logging.WARNING, "trainer"):
        task, trainer, results = outcome([Recompute(budget=limit)], batches, kind=Measured)
    assert max(task.peaks) <= limit
    assert runtime_of(trainer).current.peak == pytest.approx(task.peaks[-1], rel=0.02)
    assert caplog.text.count("recompute peaks at") == 3
    assert task.calls == len(batches)
    assert_same(results, expected)


def test_a_budget_that_cannot_be_met_is_refused_before_the_first_step():
    task = Task(residual_stack())
    before = snapshot(task.model)
    with pytest.raises(Refused, match=r"budget=1KiB\) cannot be met: the smallest budget .* is [\d.]+KiB"):
        fit(task, batches_of(ROWS), [Recompute(budget="1KiB")])
    assert_same(snapshot(task.model), before)


def test_a_later_batch_that_cannot_fit_is_refused_before_it_runs():
    task = Task(residual_stack())
    with pytest.raises(Refused, match="unlike the earlier ones"):
        fit(task, batches_of(16, 16, 16 * ROWS), [Recompute(budget="100KiB")])
    assert len(task.history) == 2


class Routed(nn.Module):
    """Works only on the rows that start with a positive number, so fake tensors cannot run it."""

    def __init__(self):
        super().__init__()
        self.gate, self.stack, self.seen = nn.Linear(8, 1), residual_stack(), []

    def forward(self, x):
        rows = (x[:, 0] + 0 * self.gate(x)[:, 0] > 0).nonzero()[:, 0]
        self.seen.append(len(rows) + random.random())
        return x.index_add(0, rows, self.stack(x[rows]))


def routed():
    torch.manual_seed(0)
    return Routed()


def test_a_model_that_fake_tensors_cannot_run_is_measured_without_a_trace():
    batches = batches_of(ROWS, ROWS // 2)
    task, trainer, results = outcome([Recompute(budget=0.7)], batches, routed)
    plain, _, expected = outcome([], batches, routed)
    assert runtime_of(trainer).current.real and runtime_of(trainer).current.redo
    assert_same([results, task.model.seen], [expected, plain.model.seen])


def test_memory_that_grows_with_the_data_is_reported_and_then_planned_for(caplog):
    (half, targets), *_ = batches_of(2 * ROWS)
    more = torch.cat([half[:64].abs(), half[64:]])
    batches = [(half, targets), (more, targets), (more, targets)]
    limit = int(0.8 * outcome([], batches[:1], routed, Measured)[0].peaks[0])
    with caplog.at_level(logging.WARNING, "trainer"):
        task = outcome([Recompute(budget=limit)], batches, routed, Measured)[0]
    assert task.peaks[0] <= limit < task.peaks[1] and task.peaks[2] <= limit
    assert caplog.text.count("may exceed Recompute(budget=") == 1


def test_thawed_weights_get_a_new_plan():
    class Thawing(Measured):
        def on_train_batch_start(self, batch, index):
            super().on_train_batch_start(batch, index)
            self.model[:3].requires_grad_(index > 0)

    batches = batches_of(ROWS, ROWS)
    limit = int(0.7 * outcome([], batches, kind=Thawing)[0].peaks[1])
    assert max(outcome([Recompute(budget=limit)], batches, kind=Thawing)[0].peaks) <= limit


def test_manual_optimization_is_refused():
    task = Task(residual_stack())
    task.automatic_optimization = False
    with pytest.raises(Refused, match="automatic"):
        fit(task, batches_of(ROWS), [Recompute(budget=0.7)])


def test_a_resumed_run_keeps_its_plan_unless_the_budget_changed(tmp_path):
    path, batches = tmp_path / "stop.ckpt", batches_of(ROWS, ROWS // 2, ROWS // 2)

    def run(budget, callbacks=None, ckpt_path=None):
        task = Task(residual_stack())
        trainer = trainer_for([Recompute(budget=budget)], exact_resume=True, callbacks=callbacks)
        trainer.fit(task, DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
        return task.history[-1], runtime_of(trainer).current

    def save_after_the_first(trainer, task, output, batch, index):
        if index == 0:
            trainer.save_checkpoint(path)

    weights, plan = run(0.7, [LambdaCallback(on_train_batch_end=save_after_the_first)])
    resumed_weights, resumed_plan = run(0.7, ckpt_path=path)
    assert resumed_plan == plan
    assert_same(resumed_weights, weights)
    assert run(0.9, ckpt_path=path)[1].plain_peak < plan.plain_peak


class Centred(nn.Module):
    """Talks to the other ranks in its forward pass, in place."""

    def __init__(self):
        super().__init__()
        self.stack = residual_stack()
        self.register_buffer("total", torch.ones(8))

    def forward(self, x):
        mean = x.mean(0)
        x = x - mean
        dist.all_reduce(mean)
        dist.all_reduce(self.total)
        return self.stack(x + mean / self.total)


def on_one_rank():
    batches = batches_of(ROWS + 32 * rank(), ROWS, ROWS + 64 * (1 - rank()), ROWS)
    plans = []
    for model in (residual_stack, Centred):
        _, trainer, results = outcome([Recompute(budget=0.7), GradientMerge(k_steps=2)], batches, model)
        assert_same(results, outcome([GradientMerge(k_steps=2)], batches, model)[2])
        plans.append(runtime_of(trainer).plans)
    with pytest.raises(Refused) as refusal:
        outcome([Recompute(budget="100KiB")], batches_of(16 * ROWS if rank() else 16))
    return plans, str(refusal.value)


def test_ranks_with_unlike_batches_share_their_plans_and_their_refusal():
    first, second = on_ranks(2, on_one_rank)
    assert first == second
    assert all(plans[0][1].redo for plans in first[0])


def test_which_batches_a_plan_covers():
    def shape(*boxes, text="abc"):
        return Shape.of(nn.Identity(), {"boxes": [torch.ones(count, 4) for count in boxes], "text": text})

    assert shape(5, 2).covers(shape(1, 5, text="a"))
    assert not any(map(shape(5, 2).covers, [shape(5, 5), shape(6), shape(1, 1, 1), shape(1, text="abcd")]))


@lru_cache
def ramp(width):
    # The dry run makes tensors of up to 64 MiB for real.
    return torch.ones(4200, 4096).tril_().mean(0)[:width]


class Ramp(nn.Module):
    def forward(self, x):
        return x * ramp(x.size(-1))


def test_a_table_that_the_model_caches_for_the_process_is_not_the_dry_runs():
    def model():
        ramp.cache_clear()
        return nn.Sequential(Ramp(), residual_stack())

    batches = regression_batches(2, ROWS)
    assert_same(outcome([Recompute(budget="1GiB")], batches, model)[2], outcome([], batches, model)[2])
