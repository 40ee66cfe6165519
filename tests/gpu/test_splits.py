"""A transformer under tensor_parallel and pipeline, against one process on the same device.

Ranks that share a GPU talk over gloo. With a GPU for each rank they use NCCL.
"""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.device.training import flat, regroup, trainer_on
from tests.engine.kit import notices, rank
from tests.gpu.device import DEVICE, GPUS, ON_GPU, devices_and_backend, needs_a_gpu
from tests.parallel.models import build, rows
from tests.processes import on_ranks
from trainer.blocks import Amp, Clip, Pipeline, Recompute, Sharding, TensorParallel
from trainer.chain import resolve

TENSOR, PIPELINE = TensorParallel(sequence=True), Pipeline(micro_batches=4)
OTHERS, BF16 = [Recompute(), Clip(max=0.2)], Amp(dtype="bf16")


def train(devices, blocks, dropout=0.0, ckpt_path=None, **options):
    """Returns how far three steps moved the weights, and what the run said."""
    task = build("gpt", layers=4, dropout=dropout)
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), lr=0.05, momentum=0.9)
    start, replicas = flat(task.parameters()), len(devices) // resolve(blocks).model_parallel_size
    trainer = trainer_on(devices, blocks, max_steps=3, deterministic=True, **options)
    with notices() as said:
        trainer.fit(task, *(DataLoader(rows(count), 8 // replicas) for count in (24, 8)), ckpt_path=ckpt_path)
    return flat(task.parameters()) - start, said


def whole(blocks):
    return train([DEVICE], blocks)[0]


def split(size, blocks, folder):
    devices, backend = devices_and_backend(size)
    if ON_GPU:
        torch.cuda.set_device(devices[rank()])
    regroup(backend, folder)
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=2)
    unbroken, _ = train(devices, blocks, 0.2, callbacks=[saving])
    assert train(devices, blocks, 0.2, folder / "step=2.ckpt")[0].equal(unbroken)
    return train(devices, blocks)


def check(size, splits, others, folder, record_property):
    (expected,) = on_ranks(1, whole, others)
    (found, said), *rest = on_ranks(size, split, size, [*splits, *others], folder)
    difference = float((found - expected).norm() / expected.norm())
    record_property("difference from one process", f"{difference:.1e}")
    record_property("backend", devices_and_backend(size)[1])
    assert difference < (0.05 if BF16 in others else 1e-3)
    assert all(other.equal(found) for other, _ in rest)
    # A check that failed on the device's kernels would keep the result right by gathering.
    assert not [line for line in said if line.startswith("tensor_parallel:")]


@pytest.mark.parametrize(
    ("size", "splits", "others"),
    [
        pytest.param(4, [TENSOR, PIPELINE], OTHERS, id="both"),
        pytest.param(2, [TensorParallel()], [BF16], id="tensor_parallel-bf16", marks=needs_a_gpu),
        pytest.param(2, [Pipeline(schedule="interleaved")], [BF16], id="interleaved-bf16", marks=needs_a_gpu),
    ],
)
def test_a_split_model_trains_as_the_whole_one_and_resumes(size, splits, others, tmp_path, record_property):
    check(size, splits, others, tmp_path, record_property)


@pytest.mark.skipif(GPUS < 4, reason="needs four GPUs, to overlap the axes' NCCL groups")
@pytest.mark.parametrize("block", [TENSOR, PIPELINE], ids=lambda block: block.name)
def test_a_split_beside_sharding_over_nccl(block, tmp_path, record_property):
    check(4, [block, Sharding()], OTHERS, tmp_path, record_property)
