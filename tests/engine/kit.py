"""A small module with everything a resume must keep, and the comparison with a run that never stopped."""

import copy
import logging
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanMetric

from tests.lightning.package import pl
from tests.processes import on_ranks, rank, world_size
from trainer import ChainStrategy
from trainer.engine.boundary import BoundaryCallback

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def run_on(size, function, *args, **kwargs):
    return [function(*args, **kwargs)] if size == 1 else on_ranks(size, function, *args, **kwargs)


def make_trainer(strategy, **options):
    defaults = {"accelerator": "cpu", "devices": world_size(), "logger": False, "log_every_n_steps": 1}
    checkpoints = any(isinstance(c, pl.callbacks.ModelCheckpoint) for c in options.get("callbacks", ()))
    return pl.Trainer(strategy=strategy, **QUIET | defaults | {"enable_checkpointing": checkpoints} | options)


def sample(index, noise=0.0):
    x = torch.sin(torch.arange(1.0, 5.0) * (index + 1)) + noise
    return x, x.sum().cos()[None], index


def noise():
    return 0.1 * (torch.rand(()).item() + random.random() + np.random.rand())


class Points(Dataset):
    def __init__(self, size=14, augment=True):
        self.size, self.augment = size, augment

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index, noise() if self.augment else 0.0)


def shuffled(**options):
    return DataLoader(Points(), **{"batch_size": 4 if world_size() == 1 else 2, "shuffle": True} | options)


def each_step(optimizer):
    return {"scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12), "interval": "step"}


def each_epoch(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def on_plateau(optimizer):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
    return {"scheduler": scheduler, "monitor": "val_loss"}


def adam(params):
    return torch.optim.AdamW(params, 0.02)


class Net(pl.LightningModule):
    def __init__(self, optimizer=adam, schedule=each_step):
        super().__init__()
        self.build_optimizer, self.build_schedule = optimizer, schedule
        torch.manual_seed(1)
        self.first = nn.Linear(4, 8)
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(0.2)) for _ in "ab")
        )
        self.norm = nn.BatchNorm1d(2)
        self.last = nn.Linear(8, 1)
        self.train_mean, self.val_mean = MeanMetric(), MeanMetric()
        self.seen = []

    def forward(self, x):
        return self.last(self.norm(self.layers(self.first(x)).view(-1, 2, 4)).flatten(1))

    def loss(self, batch):
        return (self(batch[0]).float() - batch[1]).square().mean()

    def training_step(self, batch, batch_idx):
        parts = [part for part in batch.values() if part is not None] if isinstance(batch, dict) else [batch]
        self.seen.append([index for part in parts for index in part[2].tolist()])
        loss = sum(map(self.loss, parts)) * (1 + noise())
        self.train_mean.update(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(self.seen[-1]))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx=max)
        self.log("train_mean", self.train_mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch) * (1 + noise())
        self.val_mean.update(loss)
        self.log("val_loss", loss, sync_dist=True)
        self.log("val_step", loss, on_step=True, on_epoch=False)
        self.log("val_mean", self.val_mean)

    def configure_optimizers(self):
        optimizer = self.build_optimizer(self.parameters())
        if self.build_schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.build_schedule(optimizer)}


class History(pl.loggers.Logger):
    name, version = "history", 0
    is_reproducible = True

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))


@contextmanager
def notices():
    """What the strategy tells the user."""
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("trainer").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("trainer").removeHandler(handler)


def assert_same(actual, expected, where=""):
    """Bit for bit, through any containers."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{where}: {list(actual)} != {list(expected)}"
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=False)):
            assert_same(*pair, f"{where}[{index}]")
        assert len(actual) == len(expected), f"{where}: {actual} != {expected}"
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{where}: {m}"
        )
    else:
        assert actual == expected or (actual != actual and expected != expected), (
            f"{where}: {actual} != {expected}"
        )


class SaveAtBoundaries(BoundaryCallback):
    def __init__(self, folder):
        self.folder = Path(folder)

    def on_boundary(self, trainer):
        trainer.save_checkpoint(self.folder / f"{trainer.global_step}.ckpt")


class SaveAtStep(BoundaryCallback):
    def __init__(self, step, path):
        self.step, self.path = step, path

    def on_boundary(self, trainer):
        if trainer.global_step == self.step:
            trainer.save_checkpoint(self.path)


class _Noting(ChainStrategy):
    """Notes how much had been logged and seen when each file was last written."""

    def save_checkpoint(self, checkpoint, filepath, storage_options=None):
        module = self.lightning_module
        self.saves[str(filepath)] = len(module.logger.rows), len(module.seen)
        super().save_checkpoint(checkpoint, filepath, storage_options)


@dataclass
class Outcome:
    trainer: pl.Trainer
    module: pl.LightningModule
    said: list
    saves: dict

    @property
    def rows(self):
        return self.trainer.logger.rows

    def state(self):
        trainer = self.trainer
        return {
            "step": trainer.global_step,
            # The other ranks' buffers count only through what they do to the training and the metrics.
            "weights": {n: p.detach() for n, p in self.module.named_parameters()}
            if rank()
            else self.module.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
            # Shared state is rank 0's: evaluation takes its buffers, and so their averages.
            "blocks": [
                (None if rank() else r.state_dict(), r.rank_state_dict())
                for r in trainer.strategy.chain.runtimes.values()
            ],
            "metrics": dict(trainer.callback_metrics),
            "callbacks": [
                c.state_dict()
                for c in trainer.callbacks
                if c.state_dict() and not isinstance(c, pl.callbacks.Checkpoint)
            ],
        }


@dataclass
class Run:
    """How to build a run. Functions, so that each fit gets new objects, as a new process would."""

    blocks: Any = ()
    module: Any = Net
    data: Any = shuffled
    validation: Any = lambda: DataLoader(Points(5), batch_size=2)
    callbacks: Any = list
    trainer: dict = field(default_factory=dict)
    strategy: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    def fit(self, ckpt_path=None, callbacks=(), **options):
        strategy = _Noting(self.blocks, **{"exact_resume": True} | self.strategy)
        strategy.saves = {}
        options = {"max_epochs": 2} | self.trainer | options
        trainer = make_trainer(
            strategy, logger=History(), callbacks=[*self.callbacks(), *callbacks], **options
        )
        module, data = self.module(), self.data and self.data()
        if isinstance(data, pl.LightningDataModule):
            loaders = {"datamodule": data}
        else:
            loaders = {"train_dataloaders": data, "val_dataloaders": self.validation and self.validation()}
        # A resumed process starts from other random states.
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(2 if ckpt_path is None else 3)
        with notices() as said, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trainer.fit(module, **loaders, ckpt_path=ckpt_path)
        return Outcome(trainer, module, said, strategy.saves)


def assert_continues(run, whole, path, rows, seen):
    resumed = run.fit(path)
    where = f"from {Path(path).name}"
    assert_same(resumed.module.seen, whole.module.seen[seen:], f"{where}: samples")
    assert_same(resumed.rows, whole.rows[rows:], f"{where}: history")
    expected = whole.state()
    assert_same(resumed.state(), expected, where)
    assert [line for line in resumed.said if line not in whole.said and "Left over" not in line] == [], where


def check_every_resume(run, folder, savers=None, every=1):
    """Resumes from each checkpoint of a whole run. Returns that run's final state and its notices."""
    whole = run.fit(callbacks=[SaveAtBoundaries(folder)] if savers is None else savers)
    assert whole.saves
    for path, (rows, seen) in list(whole.saves.items())[::every]:
        assert_continues(run, whole, path, rows, seen)
    return copy.deepcopy(whole.state()), whole.said
