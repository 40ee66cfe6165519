"""After an overflow, a resumed run restores the same running statistics as the run that never stopped."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.blocks.harness import Task, assert_same, mlp, trainer_for
from tests.engine.kit import run_on, world_size
from trainer.blocks import Amp, GradientMerge, LocalSgd, Sharding

BATCHES, ROWS = 6, 4


class Saving(Task):
    folder = None

    def on_train_batch_end(self, outputs, batch, index):
        super().on_train_batch_end()
        if self.folder:
            self.trainer.save_checkpoint(self.folder / f"{index}.ckpt")


def final_state(blocks, overflowing, folder=None, ckpt_path=None):
    rows = ROWS * world_size()
    inputs, targets = torch.randn(2, BATCHES * rows, 8, generator=torch.Generator().manual_seed(0))
    inputs[overflowing * rows] = torch.inf
    task = Saving(mlp(norm=nn.BatchNorm1d))
    task.folder = folder
    trainer = trainer_for([Amp(), *blocks], exact_resume=True, limit_val_batches=0)
    trainer.fit(task, DataLoader(TensorDataset(inputs, targets), ROWS), ckpt_path=ckpt_path)
    assert trainer.strategy.chain.metrics()["skipped_steps"] == 1
    return task.history[-1]


def resume_around_an_overflow(blocks, folder):
    for overflowing in (2, 3):
        whole = final_state(blocks, overflowing, folder)
        assert all(value.isfinite().all() for value in whole.values())
        for index in (1, 2):
            assert_same(final_state(blocks, overflowing, ckpt_path=folder / f"{index}.ckpt"), whole)


@pytest.mark.parametrize(
    ("ranks", "blocks"),
    [
        (1, [GradientMerge(k_steps=2)]),
        (2, [GradientMerge(k_steps=2), Sharding()]),
        (2, [LocalSgd(k_steps=2, begin_step=0)]),
    ],
    ids=["between accumulated batches", "sharded", "after an averaging"],
)
def test_the_statistics_come_back_bit_for_bit(ranks, blocks, tmp_path):
    run_on(ranks, resume_around_an_overflow, blocks, tmp_path)
