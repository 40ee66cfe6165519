"""The time of a step under pipeline and tensor_parallel on two cores, against one process on one core.

python -m benchmarks.splits
"""

import os
import statistics
import time

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.engine.kit import make_trainer, rank
from tests.processes import on_ranks
from trainer import ChainStrategy
from trainer.blocks import GradientMerge, Pipeline, TensorParallel

VOCABULARY, CONTEXT, LAYERS, WIDTH, HEADS, BATCH = 256, 128, 8, 256, 4, 32
ROUNDS, WARM_UP_STEPS, TIMED_STEPS = 3, 1, 4
MICRO_BATCHES = Pipeline().micro_batch_count(BATCH)
# The processes, the blocks, and the batches that make one step. Small batches fit the CPU's cache better.
RUNS = {
    "One process": (1, [], 1),
    "One process, accumulating micro-batches": (1, [GradientMerge(k_steps=MICRO_BATCHES)], MICRO_BATCHES),
    "`pipeline`, `1f1b`": (2, [Pipeline()], 1),
    "`pipeline`, `interleaved`": (2, [Pipeline(schedule="interleaved")], 1),
    "`tensor_parallel`": (2, [TensorParallel()], 1),
}


class Clock(pl.Callback):
    def __init__(self):
        self.step_ends = {}

    def on_train_batch_end(self, trainer, *_):
        self.step_ends.setdefault(trainer.global_step, time.perf_counter())


def run(blocks, batches_per_step):
    """Returns the seconds of each timed step, and the final weights."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank()]})
    torch.set_num_threads(1)
    torch.manual_seed(0)
    steps, clock = WARM_UP_STEPS + TIMED_STEPS, Clock()
    task = LanguageModel(GPT(VOCABULARY, CONTEXT, LAYERS, WIDTH, HEADS))
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0.05, momentum=0.9)
    tokens = torch.randint(VOCABULARY, (steps * BATCH, CONTEXT + 1))
    loader = DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), BATCH // batches_per_step)
    trainer = make_trainer(ChainStrategy(blocks), max_steps=steps, limit_val_batches=0, callbacks=[clock])
    trainer.fit(task, loader)
    ends = clock.step_ends
    return [ends[step + 1] - ends[step] for step in range(WARM_UP_STEPS, steps)], task.state_dict()


def main():
    # The runs take turns, so that a slow minute of the machine does not fall on one of them.
    results = {name: ([], None) for name in RUNS}
    for _ in range(ROUNDS):
        for name, (size, *settings) in RUNS.items():
            seconds, weights = on_ranks(size, run, *settings)[0]
            results[name] = results[name][0] + seconds, weights
    baseline = min(statistics.median(results[name][0]) for name, (size, *_) in RUNS.items() if size == 1)
    whole = results["One process"][1]
    print("| Run | Cores | Seconds a step | Range | Speed | Largest difference |")
    print("|---|---|---|---|---|---|")
    for name, (seconds, weights) in results.items():
        median = statistics.median(seconds)
        error = max((weights[key] - whole[key]).abs().max().item() for key in whole)
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(
            f"| {name} | {RUNS[name][0]} | {median:.2f} | {spread} | {baseline / median:.2f} | {error:.1g} |"
        )


if __name__ == "__main__":
    main()
