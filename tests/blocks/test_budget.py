"""Plans against torch's profiler, and their results against the plain pass."""

import random
import re
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tasks.models.gpt import GPT
from tests.blocks import memory
from tests.blocks.harness import assert_same
from tests.blocks.memory import CPU, planner_for, run_pass
from trainer.blocks import Recompute
from trainer.blocks.recompute.estimating import estimate
from trainer.blocks.recompute.planner.stores import Disk
from trainer.blocks.recompute.planner.tape import Tape
from trainer.blocks.recompute.planner.timeline import Action, Timeline
from trainer.blocks.recompute.planner.torch_internals import FakeTensorMode
from trainer.blocks.recompute.runtime import Recomputing
from trainer.chain import Refused, Site
from trainer.chain.distributed.group import Ranks


@cache
def prepared(name):
    model, forward = getattr(memory, name)()
    return model, forward, planner_for(model, forward), run_pass(model, forward)


def check(model, forward, plan, plain_results):
    tape = Tape(model, plan, CPU, Disk(None))
    peak, results = run_pass(model, forward, tape)
    assert peak <= plan.peak <= 1.02 * peak
    assert tape.kept == plan.kept
    assert_same(results, plain_results)


@pytest.mark.parametrize("budget", [0.7, 0.5, 0.3])
@pytest.mark.parametrize("name", ["gpt", "resnet", "bert"])
@pytest.mark.long
def test_the_measured_peak_is_within_the_budget_and_the_bits_are_the_same(name, budget):
    model, forward, planner, (plain_peak, results) = prepared(name)
    assert not planner.trace.real
    assert planner.plain_peak == pytest.approx(plain_peak, rel=0.001)
    plan = planner.plan(budget * plain_peak)
    assert plan.peak <= budget * plain_peak
    check(model, forward, plan, results)


@pytest.mark.parametrize("seed", range(6))
def test_any_choice_at_all_is_foretold_and_changes_no_bit(seed):
    model, forward, planner, (_, results) = prepared(("gpt", "resnet")[seed % 2])
    line, chance = Timeline(planner.trace), random.Random(seed)
    jobs = [number for number, operation in enumerate(line.operations) if operation.repeatable]
    jobs += [~number for number, value in enumerate(line.values) if value.producer >= 0 and value.movable]
    for job in chance.choices(jobs, k=3 * len(jobs)):
        line.change([(job, chance.choice(list(Action)[: 3 if job >= 0 else 2]))])
    plan = planner.plan_of(line)
    assert plan.repeats and plan.offload
    check(model, forward, plan, results)


@pytest.mark.parametrize("cache_enabled", [False, True])
def test_autocast(cache_enabled):
    model, inner = memory.gpt(layers=3)
    forward = torch.autocast("cpu", torch.bfloat16, cache_enabled=cache_enabled)(inner)
    planner = planner_for(model, forward)
    plan = planner.plan(0.6 * planner.plain_peak)
    assert plan.peak <= 0.6 * planner.plain_peak
    check(model, forward, plan, run_pass(model, forward)[1])


def test_a_kernel_whose_fake_version_hides_its_workspace():
    model, x = nn.ModuleList(nn.LSTM(16, 16) for _ in range(4)), torch.randn(20, 16, 16)

    def forward():
        hidden = x
        for layer in model:
            hidden = layer(hidden)[0]
        return hidden.square().mean()

    peak, results = run_pass(model, forward)
    plan = planner_for(model, forward).plan(0.7 * peak)
    assert plan.peak <= 0.7 * peak
    check(model, forward, plan, results)


def test_cheap_operations_go_first_and_products_cost_less_than_whole_layers():
    model, forward, planner, (plain_peak, _) = prepared("gpt")
    assert planner.plan(0.7 * plain_peak).extra_flops == 0
    for count in (3, 5):
        layers = estimate(model, forward, Recompute(checkpoints=f"blocks.[0-{count - 1}]"))
        plan = planner.plan(layers.peak_bytes)
        assert plan.peak <= layers.peak_bytes
        assert 0 < plan.extra_flops < layers.extra_flops


def test_the_extra_flops_are_those_that_the_profiler_counts():
    model, forward, planner, (plain_peak, _) = prepared("gpt")
    plan = planner.plan(0.3 * plain_peak)

    def products(run):
        with torch.profiler.profile(with_flops=True) as profiler:
            result = run()
        return result, sum(event.flops for event in profiler.events() if event.name.endswith("mm"))

    loss, first = products(forward)
    second = products(loss.backward)[1]
    with Tape(model, plan, CPU).recording():
        loss = forward()
    extra = products(loss.backward)[1] - second
    assert 0 < plan.extra_flops == pytest.approx(extra / (first + second))


def test_a_refusal_names_the_smallest_budget():
    model, forward = memory.gpt(layers=2)
    with pytest.raises(Refused, match="cannot be met") as refusal:
        estimate(model, forward, Recompute(budget=0.01))
    size, fraction = re.search(r"is (\S+), or (\S+) of", str(refusal.value)).groups()
    smallest = estimate(model, forward, Recompute(budget=size)).peak_bytes
    assert estimate(model, forward, Recompute(budget=float(fraction))).peak_bytes <= 1.01 * smallest
    with pytest.raises(Refused, match="cannot be met"):
        estimate(model, forward, Recompute(budget=int(0.99 * smallest)))


def test_named_checkpoints_confine_the_planner():
    model, forward = memory.gpt(layers=3)
    planner = planner_for(model, forward, checkpoints="mlp", budget=0.9)
    plan = planner.plan(0.9 * planner.plain_peak)
    assert plan.redo and all(".mlp" in place for place in plan.redo)


def test_the_estimate_of_whole_layers_is_what_the_profiler_measures():
    model, forward, _, (plain_peak, _) = prepared("gpt")
    result = estimate(model, forward, Recompute())
    runtime = Recomputing(Recompute(), Site(model, CPU, Ranks(), {}))
    peak = [run_pass(model, forward)[0] for _ in range(2)][-1]
    runtime.close()
    assert result.peak_bytes == pytest.approx(peak, rel=0.05)
    assert result.plain_peak_bytes == pytest.approx(plain_peak, rel=0.001)
    assert "blocks.0" in result.description
    assert estimate(model, forward).peak_bytes == result.plain_peak_bytes


@pytest.mark.parametrize("settings", [None, Recompute(), Recompute(budget=0.7)])
def test_a_fake_model_has_the_estimate_of_the_real_one(settings):
    def estimate_of(model, tokens):
        def forward():
            loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten(), reduction="sum")
            return loss / int((tokens >= 0).sum())

        return estimate(model, forward, settings)

    tokens = torch.zeros(8, 32, dtype=torch.long)
    real = estimate_of(GPT(32, 32, 2, 32), tokens)
    with FakeTensorMode():
        model = GPT(32, 32, 2, 32)
        inside = estimate_of(model, torch.zeros(8, 32, dtype=torch.long))
    assert estimate_of(model, tokens) == real
    assert (inside.peak_bytes, inside.extra_flops) == (real.peak_bytes, real.extra_flops)
    assert "assuming 1" in inside.description


def test_models_that_cannot_be_planned_are_refused_with_the_reason():
    model, x = memory.residual_stack(), torch.randn(16, 8, requires_grad=True)
    with pytest.raises(Refused, match="use_reentrant=False"):
        estimate(model, lambda: checkpoint(model, x, use_reentrant=True).sum(), Recompute(budget=0.9))
    with pytest.raises(Refused, match=r"torch\.func"):
        estimate(model, lambda: torch.func.grad(lambda y: y.sin().sum())(x).sum(), Recompute(budget=0.9))
    with pytest.raises(Refused, match="lazy"):
        estimate(nn.LazyLinear(2), lambda: None, Recompute(budget=0.9))
    compiled = torch.compile(lambda y: y.sin(), backend="eager")
    with pytest.raises(Refused, match="calls a compiled function"):
        estimate(model, lambda: compiled(model(x)).sum(), Recompute(budget=0.9))
    model[1] = torch.compile(model[1], backend="eager")
    with pytest.raises(Refused, match=r"compilation hides in 1\."):
        estimate(model, lambda: model(x).sum(), Recompute(budget=0.9))


@pytest.mark.parametrize(
    ("budget", "limit"),
    [("2GiB", 2 << 30), ("1.5 MB", 1_500_000), ("512kib", 1 << 19), (0.25, 250), (1, 1000), (4096, 4096)],
)
def test_spellings_of_a_budget(budget, limit):
    assert Recompute(budget=budget).limit(1000) == limit


@pytest.mark.parametrize(
    "budget", [0, -0.5, 1.5, 40, True, "2G", "lots", "0GiB", float("nan"), float("inf"), []]
)
def test_a_budget_that_means_nothing_is_refused(budget):
    with pytest.raises(Refused, match=r"Recompute\(budget=.*2GiB"):
        Recompute(budget=budget)
