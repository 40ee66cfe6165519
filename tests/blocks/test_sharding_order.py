"""How often sharded ranks agree on the host, and that they may still leave an order that they have learnt."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.blocks.harness import Task, fit, rank, regression_batches, sgd, snapshot
from tests.processes import on_ranks
from trainer.blocks import Sharding

ALL = [0, 1, 2, 3]
# For each step, the layers that each rank runs. Three like steps come before each departure.
ROUTES = [
    *[(ALL, ALL)] * 3,
    ([0, 3], [0, 1, 1, 3]),  # No rank uses layer 2, which weight decay would move if it got a gradient.
    *[([0, 1], [0, 1])] * 3,
    ([0, 1], [0, 2, 3, 1]),
]


class Routed(Task):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(Layers(nn.Linear(8, 8) for _ in ALL), sgd(weight_decay=0.1))

    def training_step(self, batch, index):
        self.before = dist.all_gather.call_count
        loss = self.model(batch, ROUTES[index][rank()])
        self.log("loss", loss, sync_dist=True)
        return loss

    def on_after_backward(self):
        self.history.append(dist.all_gather.call_count - self.before)

    def on_train_batch_end(self, *_):
        pass


class Layers(nn.ModuleList):
    def forward(self, batch, route):
        x = batch[0]
        for place in route:
            x = self[place](x).tanh()
        return (x - batch[1]).square().mean()


def train():
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather):
        fit(task := Routed(), regression_batches(len(ROUTES), seed=rank()), [Sharding(layers="model.*")])
    return task.history, snapshot(task.model)


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, train)


def test_the_usual_order_and_a_repeated_one_cost_five_agreements_a_batch(results):
    for counts, _ in results:
        assert counts[:3] == [5, 5, 5]
        # For each layer two all-gathers and a reduce-scatter, and the ends of the call and the two passes.
        assert counts[4:7] == [3 * 2 + 3, 3 * 2 + 3, 5]


def test_ranks_that_leave_the_order_train_as_plain_torch_does(results):
    task = Routed()
    optimizer = task.configure_optimizers()
    data = [regression_batches(len(ROUTES), seed=seed) for seed in range(2)]
    for routes, *batches in zip(ROUTES, *data, strict=True):
        optimizer.zero_grad()
        (sum(map(task.model, batches, routes)) / 2).backward()
        optimizer.step()
    for _, weights in results:
        torch.testing.assert_close(weights, snapshot(task.model))
