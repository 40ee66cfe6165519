"""Trains a case on any device, and checks it against the CPU and across a resume."""

import os
from typing import NamedTuple

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.blocks.harness import QUICK_SETTINGS, QUIET, Task, adamw, assert_same, sgd
from tests.device import stand_in
from trainer import ChainStrategy
from trainer.chain import Pace
from trainer.chain.conversion import convert

CPU = torch.device("cpu")
# A square layer of this width is large enough to be compressed by default.
WIDTH = 128
STEPS, SAVED_STEP = 6, 3


def start_group(backend, folder, rank, size):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def regroup(backend, folder):
    """Replaces the ranks' gloo group with one of the device's backend."""
    if dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
        # No rank may leave the old group while another still reads from it.
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()
        start_group(backend, folder, rank, size)


def trainer_on(devices, blocks, **options):
    """A quiet Trainer with one rank on each of ``devices``."""
    strategy = ChainStrategy(
        blocks,
        exact_resume=True,
        validate_every_n_steps=options.pop("validate_every_n_steps", None),
        parallel_devices=devices,
        cluster_environment=LightningEnvironment(),
        process_group_backend=dist.get_backend() if dist.is_initialized() else None,
    )
    accelerator = devices[0].type
    if accelerator == stand_in.NAME:
        accelerator = stand_in.StandInAccelerator()
        # Given a device's index, Lightning builds DDP in a CUDA stream.
        strategy.determine_ddp_device_ids = lambda: None
    saves = any(isinstance(callback, ModelCheckpoint) for callback in options.get("callbacks", ()))
    options = QUIET | {"enable_checkpointing": saves, "max_steps": STEPS} | options
    return pl.Trainer(accelerator=accelerator, strategy=strategy, **options)


class Recorded(Task):
    def training_step(self, batch, index):
        self.trained_on = batch[0].device.type
        return super().training_step(batch, index)


def task_for(case, dropout):
    torch.manual_seed(0)
    layers = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.BatchNorm1d(WIDTH), nn.Dropout(dropout))
        for _ in range(2)
    ]
    model = nn.Sequential(*layers)
    if case.early_optimizer:
        # Adagrad makes its state when it is built.
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
        return Recorded(model, lambda _: optimizer)
    rules = [block.requirements().rules for block in case.blocks()]
    takes_sgd = all(not allowed or "sgd" in allowed for allowed in rules)
    # The large epsilon keeps Adam from blowing up the rounding of gradients that are nearly zero.
    return Recorded(model, sgd() if takes_sgd else adamw(eps=1e-3))


def loader(rows):
    samples = torch.randn(2, rows, WIDTH, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(*samples), 8)


def flat(tensors):
    return torch.cat([tensor.detach().cpu().float().flatten() for tensor in tensors])


def train(case, devices, dropout=0.0, ckpt_path=None, **options):
    """How far a run moved the weights, the buffers, and the weights that its last validation saw."""
    task = task_for(case, dropout)
    convert(task, case.blocks())
    weights = [name for name, _ in task.model.named_parameters()]
    buffers = [name for name, buffer in task.model.named_buffers() if buffer.is_floating_point()]
    start = {name: value.clone() for name, value in task.model.state_dict().items()}
    # On a GPU, compile gets its real backend.
    defaults = QUICK_SETTINGS | {"compile": {}} if devices[0].type == "cuda" else QUICK_SETTINGS
    trainer = trainer_on(devices, case.blocks(defaults), validate_every_n_steps=SAVED_STEP, **options)
    trainer.fit(task, loader(256), loader(8 * case.ranks), ckpt_path=ckpt_path)
    assert trainer.global_step == STEPS and task.trained_on == devices[0].type

    def change(state, names):
        return flat(state[name] for name in names) - flat(start[name] for name in names)

    return {
        "weights": change(task.history[-1], weights),
        "buffers": change(task.history[-1], buffers),
        "validated weights": change(task.evaluated[-1], weights),
        "validated buffers": change(task.evaluated[-1], buffers),
        "batches": len(task.history),
    }


def unbroken_and_resumed(case, devices, folder, dropout=0.0):
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED_STEP, save_top_k=-1)
    unbroken = train(case, devices, dropout, callbacks=[saving])
    resumed = train(case, devices, dropout, folder / f"step={SAVED_STEP}.ckpt")
    assert 0 < resumed.pop("batches") < unbroken.pop("batches")
    return unbroken, resumed


class Checked(NamedTuple):
    difference: float
    """The largest difference from the CPU's result, as a share of what training changed."""
    validated_weights: torch.Tensor


def check_case(case, devices, backend, folder, tolerance):
    """Runs on each rank. ``tolerance`` bounds ``Checked.difference``."""
    cpus = [CPU] * case.ranks
    # Workers that go at their own pace do not resume bit for bit, so their resumed runs are compared.
    exact = all(block.pace is not Pace.FREE for block in case.blocks())
    expected = train(case, cpus) if exact else unbroken_and_resumed(case, cpus, folder / "cpu")[1]
    regroup(backend, folder)
    found = train(case, devices) if exact else unbroken_and_resumed(case, devices, folder / "device")[1]
    differences = {
        name: float((found[name] - expected[name]).norm() / expected[name].norm())
        for name in expected.keys() - {"batches"}
    }
    assert all(value < tolerance for value in differences.values()), f"differs from the CPU: {differences}"
    if exact:
        # Only this comparison has dropout, because a GPU's generator draws other masks than the CPU's.
        assert_same(*unbroken_and_resumed(case, devices, folder / "device", dropout=0.2))
    return Checked(max(differences.values()), found["validated weights"])


def assert_one_model(checked_by_rank):
    for checked in checked_by_rank[1:]:
        assert_same(checked.validated_weights, checked_by_rank[0].validated_weights)
