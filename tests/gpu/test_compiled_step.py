"""The compiled loss and update on the device, at sizes that take the fused kernels, against the eager run."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.blocks.harness import Batches, Task, adamw, sgd
from tests.device.training import flat, trainer_on
from tests.gpu.device import DEVICE, ON_GPU
from tests.processes import on_ranks
from trainer.blocks import Clip, Compile, Ema, Lamb, Lars, Muon

WIDTH = 2048 if ON_GPU else 512
# The blocks, the optimizer, and the number of graphs for the loss and the update.
RULES = {
    "lamb, clip and ema": ([Lamb(), Clip(max=0.1), Ema(decay=0.5)], adamw(eps=1e-4), 5),
    "lars": ([Lars(coeff=0.1)], sgd(), 3),
    "muon": ([Muon(dtype="fp32")], adamw(eps=1e-4), 3),
}


class Classifying(Task):
    def training_step(self, batch, index):
        return functional.cross_entropy(self.model(batch[0]), batch[1])


def change_of_weights(blocks, optimizer):
    torch.manual_seed(0)
    task = Classifying(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 10)), optimizer)
    before = flat(task.parameters()).clone()
    batches = [(torch.randn(32, WIDTH), torch.randint(10, (32,))) for _ in range(3)]
    trainer = trainer_on([DEVICE], blocks, max_steps=3, limit_val_batches=0)
    trainer.fit(task, Batches(batches))
    return flat(task.parameters()) - before, trainer.strategy.chain.runtimes


def compiled_and_eager(rule):
    blocks, optimizer, _ = RULES[rule]
    # Without a GPU, tests/blocks has run inductor's kernels already.
    compile_block = Compile(backend="inductor" if ON_GPU else "eager")
    found, runtimes = change_of_weights([compile_block, *blocks], optimizer)
    expected, _ = change_of_weights(blocks, optimizer)
    return float((found - expected).norm() / expected.norm()), runtimes["compile"].other_graphs


@pytest.mark.parametrize("rule", RULES if ON_GPU else ["lars"])
def test_the_compiled_loss_and_update_give_the_eager_result(rule, record_property):
    ((difference, graphs),) = on_ranks(1, compiled_and_eager, rule)
    record_property("difference from eager", f"{difference:.1e}")
    assert difference < 1e-3 and graphs == RULES[rule][2]
