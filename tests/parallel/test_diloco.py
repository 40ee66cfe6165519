"""diloco over replicas that are split by tensor or pipeline parallelism."""

import pytest
import torch

from tests.parallel.harness import train
from tests.parallel.layouts import train_and_resume
from tests.processes import on_ranks
from trainer.blocks import DiLoCo, Pipeline, TensorParallel

STREAMING = DiLoCo(k_steps=2, fragments=2)


def split_runs(folder):
    splits = (TensorParallel(), Pipeline())
    return [train_and_resume("gpt", [STREAMING, split], "sgd", folder / split.name) for split in splits]


@pytest.mark.long
def test_split_islands_equal_whole_ones_and_resume(tmp_path):
    whole = on_ranks(2, train, "gpt", [STREAMING])[0]
    for split in on_ranks(4, split_runs, tmp_path)[0]:
        torch.testing.assert_close(split["weights"], whole["weights"], atol=1e-5, rtol=0)
