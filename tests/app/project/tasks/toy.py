"""A user's project. Its folder is called tasks on purpose: that must not collide with the built-in one."""

import os
import random
import resource
import signal
import subprocess
import threading
import time

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from trainer.chain import Block, Phase, Runtime
from trainer.engine.checkpoint.async_writer import THREAD_NAME


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size, seed, noise):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.noise = torch.randn(size, 8, generator=generator), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        jitter = torch.randn(8) + random.random() + float(np.random.rand())
        return self.x[index] + self.noise * jitter, self.x[index].sum().sin()


class Data(pl.LightningDataModule):
    def __init__(self, size, batch_size, num_workers, noise, shuffle):
        super().__init__()
        self.size, self.noise = size, noise
        self.options = {"batch_size": batch_size, "num_workers": num_workers, "shuffle": shuffle}

    def setup(self, stage):
        self.features = 8

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Noisy(self.size, 1, self.noise), **self.options)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(Noisy(7, 2, 0.0), batch_size=4)


class Net(nn.Module):
    def __init__(self, features, width, dropout):
        super().__init__()
        self.first = nn.Linear(features, width)
        layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.layers = nn.Sequential(*layers)
        self.last = nn.Linear(width, 1)

    def forward(self, x):
        return self.last(self.layers(self.first(x))).squeeze(-1)


class Task(pl.LightningModule):
    """TOY_EVENT="STEP RANK ACTION" makes something happen during that step."""

    def __init__(self, model, fail_on_rank=None, nan_from=None, weight=None):
        super().__init__()
        self.register_buffer("weight", weight and torch.tensor(weight))
        self.model, self.fail_on_rank, self.nan_from = model, fail_on_rank, nan_from

    def training_step(self, batch, index):
        step, rank, action = os.environ.get("TOY_EVENT", "0 0 -").split(maxsplit=2)
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        if (self.global_step + 1, self.global_rank) == (int(step), int(rank)) and not restarted:
            del os.environ["TOY_EVENT"]
            _act(action)
        if self.global_rank == self.fail_on_rank and self.global_step == 2:
            raise KeyError("the toy task broke")
        loss = (self.model(batch[0]).float() - batch[1]).square().mean()
        if self.nan_from is not None and self.global_step + 1 >= self.nan_from:
            loss = loss * float("nan")
        self.log("train_loss", loss, on_epoch=True, batch_size=len(batch[1]))
        return loss

    def validation_step(self, batch, index, dataloader_idx=0):
        loss = (self.model(batch[0]).float() - batch[1]).square().mean()
        self.log("val_loss", loss, batch_size=len(batch[1]))
        self.log("val_step", float(self.global_step), batch_size=len(batch[1]))


class TaskWithOptimizer(Task):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.5)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]


def _act(action):
    # So that a test knows which checkpoint the event finds on disk.
    for thread in threading.enumerate():
        if thread.name == THREAD_NAME:
            thread.join()
    if action == "fill-disk":
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        return
    target, *names = action.split()
    pid = {"self": os.getpid(), "launcher": os.getpgid(0), "group": -os.getpgid(0)}[target]
    for name in names:
        if name == "hang":
            while True:
                signal.pause()
        subprocess.run(f"kill -s {name[3:]} -- {pid}", shell=True, start_new_session=True, check=True)
        # The signal must have arrived, by way of any launcher, before the step goes on.
        time.sleep(0.3)


class Zeroing(Block):
    claims = (Phase.GRADIENT,)
    factor: float = 0.0

    def start(self, site):
        factor = self.factor

        class Scaling(Runtime):
            def transform(self, step):
                torch._foreach_mul_(step.grads, factor)

        return Scaling()


class SplitData(Data):
    """As in Lightning's own docs: an unseeded split, and a validation set that only the fit stage makes."""

    def setup(self, stage):
        self.features = 8
        parts = torch.utils.data.random_split(Noisy(self.size + 8, 1, 0.0), [self.size, 4, 4])
        if stage == "fit":
            self.train, self.val, self.other = parts

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.train, **self.options)

    def val_dataloader(self):
        return [torch.utils.data.DataLoader(part, batch_size=4) for part in (self.val, self.other)]


class LateTask(Task):
    """Adds a layer of its own once it knows the data, and lowers its rate on a plateau."""

    def setup(self, stage):
        if not hasattr(self, "gate"):
            self.gate = nn.Linear(self.trainer.datamodule.features, 8)

    def training_step(self, batch, index):
        return super().training_step([self.gate(batch[0]), batch[1]], index)

    def validation_step(self, batch, index, dataloader_idx=0):
        super().validation_step([self.gate(batch[0]), batch[1]], index)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}


class StalledDisk(pl.Callback):
    """From the save of step 2 until step 4 has been trained, nothing can be synced to the disk."""

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == 2:
            self.moving, sync = threading.Event(), os.fsync
            os.fsync = lambda file: sync(file) if self.moving.wait(20) else os._exit(9)
        if trainer.global_step == 4:
            assert not os.path.exists(f"{trainer.default_root_dir}/checkpoints/last.ckpt")
            trainer.strategy.barrier()
            self.moving.set()
