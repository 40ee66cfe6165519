"""Blocks that synchronize gradients, beside a block that splits the model along a mesh axis."""

import torch

from tests.engine.kit import run_on
from tests.engine.test_mesh import SplitMlp, fit
from trainer.blocks import Fp16Allreduce, Sharding


def beside_tensor_parallelism():
    return [fit([SplitMlp(), block], 2)["weights"] for block in (Sharding(stage=1), Fp16Allreduce())]


def test_sharded_state_and_fp16_allreduce_work_on_the_shards_of_a_users_block():
    exact = fit([], 1)["weights"]
    for sharded, halved in run_on(4, beside_tensor_parallelism):
        torch.testing.assert_close(sharded, exact, rtol=0, atol=1e-5)
        torch.testing.assert_close(halved, exact, rtol=0, atol=1e-3)
