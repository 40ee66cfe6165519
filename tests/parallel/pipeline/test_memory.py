"""The activations that a stage keeps, and how layers and batches are divided."""

import gc
import random
from itertools import combinations, pairwise

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests.lightning.package import pl
from tests.parallel.pipeline import tasks
from tests.parallel.pipeline.running import Cases, fit
from trainer.blocks import Pipeline
from trainer.blocks.pipeline.balance import balance, run_costs
from trainer.blocks.pipeline.micro_batches import row_ranges

LENGTH = 101


class LiveActivations(TorchDispatchMode, pl.Callback):
    """The most bytes of hidden states that exist at once in the second batch, whoever holds them."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.shape[-2:] == (LENGTH, tasks.WIDTH):
            self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
            self.live[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        return result

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 1:
            # A reference cycle must not hold activations.
            gc.disable()
            self.__enter__()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == 1:
            self.__exit__(None, None, None)
            gc.enable()


def peak(case):
    """Every micro-batch has one row."""
    schedule, count = case
    watch, data = LiveActivations(), [tuple(torch.ones(2, count, LENGTH).long())] * 2
    fit(tasks.Plain, [Pipeline(schedule=schedule, micro_batches=count)], data, callbacks=[watch])
    return watch.peak


CASES = [("1f1b", 4), ("1f1b", 16), ("gpipe", 4), ("gpipe", 16), ("interleaved", 16), ("interleaved", 32)]
PEAKS = Cases(2, peak, CASES, quick=CASES[:2])


def test_under_1f1b_activations_do_not_grow_with_the_number_of_micro_batches():
    assert PEAKS["1f1b", 16] == PEAKS["1f1b", 4] and min(PEAKS["1f1b", 4]) > 0


@pytest.mark.long
def test_they_grow_under_gpipe_and_not_when_interleaved():
    assert all(many > 2 * few for few, many in zip(PEAKS["gpipe", 4], PEAKS["gpipe", 16], strict=True))
    assert PEAKS["interleaved", 32] == PEAKS["interleaved", 16]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_cuts_within_the_limit_on_weights_have_a_faster_slowest_stage(seed):
    chance = random.Random(seed)
    parts = chance.randint(2, 4)
    count = parts * chance.randint(1, 4)
    costs = [chance.uniform(1, 10) for _ in range(count + 2)]
    bounds = balance(costs, [1] * count, parts)

    def longest(bounds):
        return max(stop - start for start, stop in pairwise(bounds))

    others = ([0, *inner, count] for inner in combinations(range(1, count), parts - 1))
    best = min(max(run_costs(costs, other)) for other in others if longest(other) <= 1.2 * count / parts)
    assert max(run_costs(costs, bounds)) <= best + 1e-9
    assert longest(balance([1, *[1] * count, 100], [1] * count, parts)) <= 1.2 * count / parts


def test_micro_batches_take_every_row_once_and_differ_by_at_most_one_row():
    for count, rows in combinations(range(1, 20), 2):
        ranges = row_ranges(rows, count)
        assert [row for part in ranges for row in part] == list(range(rows)) and len(ranges) == count
        assert max(map(len, ranges)) - min(map(len, ranges)) <= 1
