"""What plan and auto make of blocks that convert the model, declare a mesh axis or estimate the pass."""

import json

import pytest

from tests.app.running import TOY

ADAPTER = "+strategy.adapter._target_=own.Adapter"
HALVES = "+strategy.halves._target_=own.Halves"

BLOCKS = '''
import torch
from torch import nn

from trainer.chain import Block, Phase, Refused
from trainer.chain.costs import Estimate


class Adapter(Block):
    """Freezes the model, and adds one parameter."""

    claims = (Phase.MODULE,)
    size: int = 1000

    def convert(self, module):
        if not self.size:
            raise Refused("adapter needs a size")
        module.requires_grad_(False)
        module.added = nn.Parameter(torch.randn(self.size))


class Halves(Block):
    """Splits the model in two."""

    claims = (Phase.MODULE, Phase.EXCHANGE)

    def mesh_axes(self):
        return {"tp": 2}

    def exchange_axis(self):
        return "tp"

    def start(self, site):
        raise Refused(f"started with {site.mesh['tp'].size} rank")


class Frugal(Block):
    claims = (Phase.MODULE,)

    def estimate_pass(self, training_pass):
        weights = sum(weight.numel() for weight in training_pass.module.parameters())
        return Estimate(weights, 2 * weights, 0.5, "keeps a byte for each weight")
'''


@pytest.fixture
def plan(project):
    project.write("own.py", BLOCKS)

    def run(*arguments, code=0):
        text = project.run("command=plan", "hydra.run.dir=plan", *TOY, *arguments, code=code).text
        figures = None if code else json.loads((project.path / "plan/plan.json").read_text())
        return figures, text

    return run


def test_added_and_frozen_parameters_count(plan):
    plain, _ = plan()
    adapted, text = plan(ADAPTER)
    assert adapted["weight_bytes"] == plain["weight_bytes"] + 4000
    assert (adapted["gradient_bytes"], adapted["optimizer_state_bytes"]) == (4000, 8000)
    assert adapted["checkpoint_bytes"] == plain["checkpoint_bytes"] - plain["optimizer_state_bytes"] + 12_000
    assert "Freezes the model" in text and "allocated" not in text
    assert "needs a size" in plan(ADAPTER, "+strategy.adapter.size=0", code=2)[1]


def test_auto_counts_the_converted_model(plan):
    large = ["+strategy=auto", ADAPTER, "+strategy.adapter.size=1000000", "trainer.devices=8"]
    figures, _ = plan(*large, "strategy.auto.memory=14MB")
    assert set(figures["chain"]) == {"sharding", "adapter"}


def test_costs_use_the_data_parallel_size(plan):
    figures, text = plan(HALVES, "trainer.devices=8")
    assert (figures["world_size"], figures["data_parallel_size"]) == (8, 4)
    assert figures["bytes_sent_per_step"] == 2 * figures["gradient_bytes"] * 3 / 4
    assert "Splits the model in two. (tp=2)" in text
    assert "multiple of 2" in plan(HALVES, "trainer.devices=1", code=2)[1]


def test_auto_does_not_compress_for_a_single_replica(plan):
    auto = ["strategy.auto.allow=[fp16_allreduce]", "strategy.auto.memory=1GiB"]
    figures, text = plan("+strategy=auto", HALVES, *auto, "trainer.devices=2")
    assert figures["bytes_sent_per_step"] == 0 and "a single replica" in text


def test_a_block_supplies_the_estimate_of_the_pass(plan):
    figures, _ = plan("+strategy.frugal._target_=own.Frugal")
    assert figures["peak_activation_bytes"] == figures["gradient_bytes"] / 4
    assert (figures["extra_flops"], figures["actions"]) == (0.5, {"frugal": "keeps a byte for each weight"})
