"""The GPU if there is one. Otherwise the same code runs on the CPU."""

import pytest
import torch

GPUS = torch.cuda.device_count() if torch.cuda.is_available() else 0
ON_GPU = GPUS > 0
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")

needs_a_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def devices_and_backend(ranks):
    """NCCL needs a GPU for each rank, so ranks that share one talk over gloo."""
    if ranks > GPUS:
        return [DEVICE] * ranks, "gloo"
    return [torch.device("cuda", index) for index in range(ranks)], "nccl"
