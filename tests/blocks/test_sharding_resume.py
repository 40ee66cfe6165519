"""Sharded checkpoints through the Python API, against the run that never stopped."""

from unittest import mock

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from tests.blocks.harness import Task, adamw, assert_same, snapshot, trainer_for
from tests.blocks.test_sharding import WIDTH, Layer, Net
from tests.processes import on_ranks
from trainer.blocks import Amp, Ema, GradientMerge, Recompute, Sharding
from trainer.engine.checkpoint.sharded import folder_format


class Noisy(Layer):
    def __init__(self):
        super().__init__()
        self.noise = nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))

    def forward(self, x):
        return self.noise(super().forward(x))


class Saving(Task):
    def on_train_batch_end(self, outputs, batch, index):
        # The third batch is in the middle of a merge window.
        if self.folder and index == 2:
            with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError("gathered")):
                self.trainer.save_checkpoint(self.folder / "third.ckpt")

    def test_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def validation_step(self, batch, index):
        pass


def run(stage, folder=None, resume=None):
    pl.seed_everything(0, verbose=False)
    task = Saving(Net(Noisy), adamw())
    task.folder = folder
    data = torch.utils.data.TensorDataset(*torch.randn(2, 72, WIDTH))
    loader = torch.utils.data.DataLoader(data, batch_size=4, shuffle=True)
    blocks = [Sharding(stage=stage), Ema(decay=0.5), GradientMerge(), Recompute(), Amp(master_weights=True)]
    trainer = trainer_for(blocks, exact_resume=True, limit_val_batches=0)
    trainer.fit(task, loader, ckpt_path=resume)
    # The average comes along to the next call.
    return snapshot(task), trainer.test(task, torch.utils.data.DataLoader(data, batch_size=24), verbose=False)


def stop_and_go_on(folder):
    results = {}
    for stage in (1, 3):
        whole = run(stage, folder / str(stage))
        with mock.patch.object(folder_format, "read_tensors", wraps=folder_format.read_tensors) as read:
            resumed = run(stage, resume=folder / str(stage) / "third.ckpt")
        targets = {key: target for call in read.call_args_list for key, target in call.args[0].items()}
        results[stage] = whole, resumed, {key: isinstance(target, DTensor) for key, target in targets.items()}
    return results


def test_three_ranks_resume_inside_a_merge_window_and_read_only_their_parts(tmp_path):
    results = on_ranks(3, stop_and_go_on, tmp_path)
    for of_rank in results:
        for whole, resumed, _ in of_rank.values():
            assert_same(resumed, whole)
        large = {
            key: split for key, split in of_rank[3][2].items() if key.endswith(("mix.weight", "exp_avg"))
        }
        assert len(large) > 20
        assert all(large.values())
    moments = [key for of_rank in results for key in of_rank[1][2] if key.endswith("exp_avg")]
    assert len(moments) == len(set(moments)) == sum(key.endswith("exp_avg") for key in results[0][3][2])
