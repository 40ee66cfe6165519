import math

import pytest
import torch
from torch import nn

from tests.blocks.harness import (
    Batches,
    Scripted,
    Task,
    assert_same,
    differs,
    fit,
    mlp,
    random_tensors,
    regression_batches,
    sgd,
    snapshot,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Dgc, Ema, GradientMerge

ONE = [0]


def average(states, name, decay, start=None):
    """The textbook form: from zero and then corrected, or from ``start``."""
    shadow = 0.0 if start is None else start[name].double()
    for state in states:
        shadow = decay * shadow + (1 - decay) * state[name].double()
    return shadow / (1 - decay ** len(states)) if start is None else shadow


def assert_averaged(seen, states, decay, start=None):
    for name, value in seen.items():
        want = average(states, name, decay, start) if value.is_floating_point() else states[-1][name]
        torch.testing.assert_close(value, want.to(value.dtype))


def with_buffers():
    model = mlp(norm=nn.BatchNorm1d)
    model.register_buffer("table", torch.arange(1000) + 2**40)
    return model


def test_evaluation_sees_the_average_and_training_is_untouched():
    plain, task = Task(with_buffers()), Task(with_buffers())
    fit(plain, regression_batches(6))
    trainer = fit(task, regression_batches(6), [Ema(decay=0.9)], ONE, val_check_interval=2)
    assert_same(task.history, plain.history)
    trainer.test(task, Batches(ONE), verbose=False)
    trainer.predict(task, Batches(ONE))
    for seen, steps in zip(task.evaluated, (2, 4, 6, 6, 6), strict=True):
        assert_averaged(seen, task.history[:steps], 0.9)
    assert_same(snapshot(task.model), plain.history[-1])


def test_without_debiasing_it_starts_from_the_weights():
    task = Task(mlp())
    start = snapshot(task.model)
    fit(task, regression_batches(4), [Ema(decay=0.9, zero_debias=False)], ONE)
    assert_averaged(task.evaluated[-1], task.history, 0.9, start)


def test_the_live_weights_serve_until_it_begins():
    task = Task(mlp())
    start = snapshot(task.model)
    fit(
        task,
        regression_batches(5),
        [Ema(decay=0.5, begin_step=2)],
        ONE,
        val_check_interval=1,
        num_sanity_val_steps=1,
    )
    assert_same(task.evaluated[:3], [start, *task.history[:2]])
    assert_averaged(task.evaluated[-1], task.history[2:], 0.5)


def test_it_follows_real_updates_only():
    shapes = {"w": (5,)}
    batches = [random_tensors(shapes, seed) for seed in range(1, 9)]
    batches[2]["w"][0] = math.inf
    task = Scripted(random_tensors(shapes, 0))
    fit(task, batches, [Ema(decay=0.5), GradientMerge(), Amp(dtype="fp16")], [{}])
    assert_averaged(task.evaluated[-1], [task.history[index] for index in (1, 5, 7)], 0.5)


def test_it_starts_before_a_sparse_update_moves_the_weights():
    task = Task(mlp())
    start = snapshot(task.model)
    fit(
        task, regression_batches(3), [Ema(decay=0.9, zero_debias=False), Dgc(min_numel=64, sparsity=0.5)], ONE
    )
    assert_averaged(task.evaluated[-1], task.history, 0.9, start)


def test_a_16_bit_model_has_an_fp32_average():
    task = Scripted({"w": torch.ones(4, dtype=torch.bfloat16)}, sgd(lr=1.0, momentum=0))
    batches = [{"w": torch.full((4,), -1.0 if step == 0 else 0.0)} for step in range(20)]
    chain = fit(task, batches, [Ema(zero_debias=False)]).strategy.chain
    # Each update adds a thousandth, which bf16 cannot add to 1.
    torch.testing.assert_close(chain.runtimes["ema"].averages["model.w"], torch.full((4,), 2 - 0.999**20))


def test_complex_weights_are_averaged():
    shapes = {"w": (5,)}
    task = Scripted(random_tensors(shapes, 0, dtype=torch.complex64))
    fit(task, [random_tensors(shapes, s, dtype=torch.complex64) for s in (1, 2)], [Ema(decay=0.5)], [{}])
    torch.testing.assert_close(task.evaluated[-1]["w"], (task.history[0]["w"] + 2 * task.history[1]["w"]) / 3)


def test_excluded_tensors_stay_live():
    task = Task(with_buffers())
    fit(task, regression_batches(4), [Ema(decay=0.9, exclude=["BatchNorm1d", "0.bias"])], ONE)
    live = {name for name, value in task.evaluated[-1].items() if torch.equal(value, task.history[-1][name])}
    assert set(task.history[-1]) - live == {"0.weight", "3.weight", "3.bias"}
    with pytest.raises(Refused, match="leaves nothing to average"):
        fit(Task(mlp()), regression_batches(1), [Ema(exclude="*")])


class OddBuffers(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("lowest", torch.tensor(math.inf))
        self.register_buffer("replaced", torch.zeros(8))
        self.register_buffer("mask", torch.tensor([0, -math.inf]))

    def forward(self, x):
        self.lowest = torch.minimum(self.lowest, x.min() - self.replaced[0].abs())
        self.replaced = self.replaced + x.mean(0)
        return super().forward(x)


@pytest.mark.parametrize("others", [[], [Amp()]], ids=["alone", "amp"])
def test_buffers_that_are_replaced_resized_or_infinite(others):
    model = OddBuffers()
    model.register_buffer("growing", torch.zeros(1))
    model.register_forward_pre_hook(lambda m, _: setattr(m, "growing", torch.cat([m.growing, torch.ones(1)])))
    task = Task(model)
    fit(task, regression_batches(4), [Ema(decay=0.5), *others], ONE)
    seen, live = task.evaluated[-1], task.history[-1]
    assert_averaged({"replaced": seen["replaced"]}, task.history, 0.5)
    for name in ("lowest", "mask", "growing"):
        assert_same(seen[name], live[name])


@pytest.mark.parametrize("build", [with_buffers, OddBuffers])
def test_a_checkpoint_holds_live_weights_and_the_average_resumes(tmp_path, build):
    def run(blocks, **options):
        torch.manual_seed(0)
        task = Task(build())
        return task, fit(task, regression_batches(3), blocks, ONE, **options)

    blocks, path = [Ema(decay=0.9, thres_steps=True)], tmp_path / "half.ckpt"
    run(blocks)[1].save_checkpoint(path)
    whole = run(blocks, max_epochs=3)[0]
    assert_same(run(blocks, max_epochs=3, ckpt_path=path)[0].evaluated[-1], whole.evaluated[-1])
    assert_same(run([], max_epochs=3, ckpt_path=path)[0].history[-1], whole.history[-1])
    assert differs(whole.evaluated[-1], whole.history[-1])


def test_a_failed_validation_puts_the_live_weights_back():
    class Failing(Task):
        def validation_step(self, batch, index):
            raise KeyError("broken metric")

    task = Failing(mlp())
    with pytest.raises(KeyError):
        fit(task, regression_batches(3), [Ema(decay=0.9)], ONE)
    assert_same(snapshot(task.model), task.history[-1])


def evaluated_on_ranks():
    task = Task(with_buffers())
    fit(task, regression_batches(4), [Ema(decay=0.5)], ONE)
    return task.evaluated[-1], task.history


def test_all_ranks_evaluate_the_first_ones_average():
    (first, history), (second, _) = on_ranks(2, evaluated_on_ranks)
    assert_same(second, first)
    assert_averaged(first, history, 0.5)
