"""The numbers that hooks and optimizers read from split weights and gradients, against an unsplit run."""

import pytest
import torch

from tests.parallel.harness import train
from tests.parallel.models import OwnTask
from tests.processes import on_ranks
from trainer.blocks import Sharding, TensorParallel

READS = [
    lambda t: t.norm().item(),
    lambda t: float(t.abs().mean()),
    lambda t: t.max().item(),
    lambda t: int((t > t.mean()).sum()),
    lambda t: bool((t == t.max()).any()),
    lambda t: t.square().sum().tolist(),
    lambda t: float(t.abs().sum().numpy()),
    lambda t: float(f"{t.norm():.6f}"),
    lambda t: torch.equal(t, torch.zeros(t.shape)),
]
CHAINS = [[Sharding(stage=2)], [Sharding(stage=3)], [TensorParallel()]]


def reading(blocks):
    found = []

    class Reading(OwnTask):
        def on_before_optimizer_step(self, optimizer):
            for weight in (self.layers[0].wq.weight, self.layers[0].wo.weight):
                found.extend(read(tensor) for tensor in (weight.detach(), weight.grad) for read in READS)
                # Lightning's fine-tuning callbacks compare parameters in this way.
                found.append(torch.equal(weight, self.embed.weight))

    weights = train(Reading, blocks, "adafactor", steps=2)["weights"]
    return [float(number) for number in found], weights


def reading_under_each():
    return [reading(blocks) for blocks in CHAINS]


def test_every_rank_reads_the_whole_tensors_numbers_and_so_does_adafactor():
    numbers, weights = reading([])
    for of_rank in on_ranks(2, reading_under_each):
        for split_numbers, split_weights in of_rank:
            assert split_numbers == pytest.approx(numbers, rel=1e-3)
            torch.testing.assert_close(split_weights, weights, rtol=0, atol=1e-5)
