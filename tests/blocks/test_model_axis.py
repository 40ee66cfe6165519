"""Blocks that synchronize gradients, beside a block that splits the model along a mesh axis."""

import pytest
import torch

from tests.engine.kit import run_on
from tests.engine.test_mesh import SplitMlp, fit
from trainer import Refused
from trainer.blocks import Dgc, Fp16Allreduce, Sharding


def beside_tensor_parallelism():
    for block, reason in ((Dgc(min_numel=32), "cannot compress up.weight"), (Sharding(stage=1), "DTensors")):
        with pytest.raises(Refused, match=reason):
            fit([SplitMlp(), block], 2)
    return fit([SplitMlp(), Fp16Allreduce()], 2)["weights"]


def test_fp16_allreduce_averages_shards_and_blocks_that_cannot_are_refused():
    exact = fit([], 1)["weights"]
    for weights in run_on(4, beside_tensor_parallelism):
        torch.testing.assert_close(weights, exact, rtol=0, atol=1e-3)
