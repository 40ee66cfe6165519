"""Resuming needs no more memory than training did."""

import ctypes
import re
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from tests.engine.kit import make_trainer
from tests.lightning.package import pl
from tests.processes import on_ranks
from trainer import ChainStrategy
from trainer.blocks import Dgc, Ema

LAYERS, LAYER_BYTES = 8, 8 << 20


class Heavy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(LAYER_BYTES // 4) for _ in range(LAYERS))

    def training_step(self, batch, batch_idx):
        return sum(weight[:4].square().sum() for weight in self.weights)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def peak_bytes(blocks, path, resume):
    # With a fixed threshold, malloc gives every large block back at once.
    ctypes.CDLL(None).mallopt(-3, 1 << 20)
    trainer = make_trainer(ChainStrategy(blocks, exact_resume=True), max_steps=4 if resume else 2)
    trainer.fit(Heavy(), DataLoader(range(9)), ckpt_path=path if resume else None)
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    if not resume:
        trainer.save_checkpoint(path)
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("blocks", [[Ema()], [Dgc()]], ids=["ema", "dgc"])
def test_the_peak_of_a_resumed_run(blocks, tmp_path):
    [training] = on_ranks(1, peak_bytes, blocks, tmp_path / "last.ckpt", False)
    [resuming] = on_ranks(1, peak_bytes, blocks, tmp_path / "last.ckpt", True)
    (tmp_path / "last.ckpt").unlink()
    # One more copy of the weights would be four times this margin.
    assert resuming < training + 2 * LAYER_BYTES
