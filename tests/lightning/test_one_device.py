"""One device is a run of its own in each task of a larger job, as in plain Lightning."""

import os

import pytest
import torch

from tests.engine.kit import Net, shuffled
from tests.lightning.package import pl
from trainer import ChainStrategy
from trainer.blocks import Ema

LAUNCHERS = {
    "srun": {
        "SLURM_NTASKS": "4",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_JOB_NAME": "job",
        "SLURM_PROCID": "3",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "1",
        "SLURM_NODELIST": "127.0.0.1",
    },
    "torchrun": {
        "TORCHELASTIC_RUN_ID": "job",
        "MASTER_ADDR": "127.0.0.1",
        "WORLD_SIZE": "4",
        "LOCAL_WORLD_SIZE": "2",
        "RANK": "3",
        "LOCAL_RANK": "1",
        "GROUP_RANK": "1",
    },
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_device_trains_and_saves_alone_inside_a_job_of_four_tasks(launcher, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ | LAUNCHERS[launcher])
    # Building a Trainer sets this for the whole process.
    monkeypatch.setattr(pl.utilities.rank_zero_only, "rank", 0)
    options = {"logger": False, "enable_checkpointing": False, "max_steps": 3, "limit_val_batches": 0}
    stock, trainer = (
        pl.Trainer(accelerator="cpu", devices=1, strategy=strategy, **options)
        for strategy in ("auto", ChainStrategy([Ema()]))
    )
    for name in ("world_size", "global_rank", "local_rank", "is_global_zero"):
        assert getattr(trainer, name) == getattr(stock, name)
    trainer.fit(Net(), shuffled())
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert torch.load(tmp_path / "own.ckpt")["global_step"] == 3
