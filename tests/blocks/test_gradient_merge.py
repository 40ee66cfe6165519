import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.blocks.harness import Task, adamw, assert_same, fit, mlp, rank, regression_batches, sgd
from tests.processes import on_ranks
from trainer.blocks import Amp, Clip, Dgc, Ema, GradientMerge, Lamb, Lars


def joined(batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def windows(batches, k):
    return [joined(batches[start : start + k]) for start in range(0, len(batches), k)]


@pytest.mark.parametrize(
    ("others", "build"),
    [
        ([], sgd()),
        ([Clip(max=0.1), Ema(decay=0.5)], adamw()),
        # Adam's first direction is all ties, among which rounding would choose.
        ([Lamb(), Dgc(min_numel=64, sparsity=0.8, rampup_begin_step=2)], adamw()),
        ([Lars(coeff=0.5)], sgd()),
    ],
    ids=["alone", "clip and ema", "lamb and dgc", "lars"],
)
@pytest.mark.parametrize("count", [6, 7, 8, 2], ids=["even", "one over", "two over", "a single short window"])
def test_merged_batches_equal_one_large_batch(others, build, count):
    batches, merged, large = regression_batches(count), Task(mlp(), build), Task(mlp(), build)
    steps = fit(merged, batches, [GradientMerge(k_steps=3), *others], [0], max_epochs=2).global_step
    assert steps == fit(large, windows(batches, 3), others, [0], max_epochs=2).global_step
    torch.testing.assert_close(merged.history[-1], large.history[-1])
    torch.testing.assert_close(merged.evaluated, large.evaluated)


def test_a_sum_is_the_average_times_the_real_count():
    class Summing(Task):
        def training_step(self, batch, index):
            return super().training_step(batch, index) * len(batch[0]) / 4

    batches, merged, large = regression_batches(5), Task(mlp()), Summing(mlp())
    fit(merged, batches, [GradientMerge(k_steps=3, avg=False)])
    fit(large, windows(batches, 3))
    torch.testing.assert_close(merged.history[-1], large.history[-1])


def test_a_batch_without_a_loss_does_not_count():
    class Skipping(Task):
        def training_step(self, batch, index):
            return None if index in (0, 5) else super().training_step(batch, index)

    batches, merged, large = regression_batches(6), Skipping(mlp()), Task(mlp())
    fit(merged, batches, [GradientMerge(k_steps=3)])
    fit(large, windows(batches[1:5], 2))
    torch.testing.assert_close(merged.history[-1], large.history[-1])


def test_beside_another_block_lightnings_spelling_gives_the_same_bits():
    tasks = [Task(mlp()), Task(mlp())]
    fit(tasks[0], regression_batches(5), [Ema(), GradientMerge(k_steps=4)])
    fit(tasks[1], regression_batches(5), [Ema()], accumulate_grad_batches=4)
    assert_same(tasks[1].history, tasks[0].history)


class Weighted(Task):
    def training_step(self, batch, index):
        inputs, targets = batch
        return {
            "loss": (self.model(inputs).float() - targets).square().sum() / max(1, targets.numel()),
            "weight": len(inputs),
        }


SIZES = [[0, 5, 2, 7, 1], [3, 1, 9, 0, 4]]


def uneven(of_rank):
    return [regression_batches(1, size, seed=10 * of_rank + at)[0] for at, size in enumerate(SIZES[of_rank])]


VARIANTS = {
    "ddp": ([], 1e-6),
    "dgc's dense exchange": ([Dgc(rampup_begin_step=99)], 1e-6),
    "fp16": ([Amp(dtype="fp16", init_loss_scaling=64)], 2e-4),
    "master weights": ([Amp(dtype="fp16", init_loss_scaling=64, master_weights=True)], 2e-4),
}


def weighted_on_ranks():
    results = {}
    for name, (others, _) in VARIANTS.items():
        for k in (1, 3):
            task = Weighted(mlp())
            fit(task, uneven(rank()), [GradientMerge(k_steps=k), *others])
            results[name, k] = task.history[-1]
    return results


def test_weights_make_batches_and_ranks_one_large_batch():
    first, second = on_ranks(2, weighted_on_ranks)
    assert_same(second, first)
    for (name, k), got in first.items():
        large = Task(mlp())
        fit(large, windows([joined(pair) for pair in zip(uneven(0), uneven(1), strict=True)], k))
        torch.testing.assert_close(got, large.history[-1], rtol=0, atol=VARIANTS[name][1])


def batches_that_exchange():
    class Counting(Task):
        def on_train_start(self):
            self.trainer.strategy.model.register_comm_hook(None, self.exchange)

        def exchange(self, state, bucket):
            self.evaluated.append(len(self.history))
            return allreduce_hook(state, bucket)

    task = Counting(mlp())
    fit(task, regression_batches(7), [GradientMerge(k_steps=3)])
    return task.evaluated


def test_there_is_one_exchange_for_each_update():
    assert on_ranks(2, batches_that_exchange) == [[2, 5, 6]] * 2
