"""RReLU's noise is drawn again however a checkpointed layer calls it."""

from contextlib import closing

import pytest
import torch
from torch import nn

from trainer.blocks import Recompute
from trainer.chain import Site
from trainer.chain.distributed.group import Ranks


def randomized(x):
    return nn.functional.rrelu(x, training=True)


def side_output(layer, x):
    output = x.tanh()
    layer.penalty = randomized(x).sum()
    return output


ENDINGS = {
    "in a helper": lambda layer, x: randomized(x),
    "in place": lambda layer, x: torch.rrelu_(x, training=True),
    "before a sum": lambda layer, x: randomized(x) + x,
    "only in later steps": lambda layer, x: randomized(x) if layer.step else x,
    "in a side output": side_output,
}


class Layer(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.linear, self.ending, self.penalty, self.step = nn.Linear(8, 8), ending, 0, 0

    def forward(self, x):
        return self.ending(self, self.linear(x))


def gradients(model):
    for step in range(3):
        for layer in model:
            layer.step = step
        loss = model(torch.randn(4, 8)).sum() + sum(layer.penalty for layer in model)
        loss.backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_gradients_are_those_of_plain_torch(ending):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(Layer(ENDINGS[ending]) for _ in range(3)))

    expected, model = gradients(build()), build()
    site = Site(model, torch.device("cpu"), Ranks(), {})
    with closing(Recompute(checkpoints=["0", "1", "2"]).start(site)):
        torch.testing.assert_close(gradients(model), expected, rtol=0, atol=0)
