"""asp and qat on a GPU: the exports compute what was validated there, and sparse kernels take the weights."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, adamw
from tests.device.training import WIDTH, loader, trainer_on
from tests.gpu.device import DEVICE, ON_GPU
from trainer import export
from trainer.blocks import Asp, Ema, Qat

PROBE = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(2))


class Probed(Task):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)), adamw())

    def validation_step(self, batch, index):
        self.validated = self.model(PROBE.to(self.device)).cpu()


def shipped(block, folder, record_property):
    blocks, task = [block, Ema(decay=0.5)], Probed()
    trainer = trainer_on([DEVICE], blocks, validate_every_n_steps=3)
    trainer.fit(task, loader(64), loader(8))
    trainer.save_checkpoint(folder / "end.ckpt")
    model = export(Probed(), blocks, folder / "end.ckpt").model.requires_grad_(False)
    difference = ((model(PROBE) - task.validated).norm() / task.validated.norm()).item()
    record_property("export against validation", f"{difference:.1e}")
    assert difference < 1e-2
    return model


def test_a_sparse_export_is_what_was_validated(tmp_path, record_property):
    weight = shipped(Asp(begin_step=2), tmp_path, record_property)[0].weight
    assert (weight != 0).view(-1, 4).sum(1).eq(2).all()
    if ON_GPU and torch.cuda.get_device_capability() >= (8, 0):
        dense, x = weight.to(DEVICE, torch.half), PROBE.to(DEVICE, torch.half)
        got = nn.functional.linear(x, torch.sparse.to_sparse_semi_structured(dense))
        torch.testing.assert_close(got, nn.functional.linear(x, dense), atol=1e-2, rtol=1e-2)


def test_a_quantized_export_is_what_was_validated(tmp_path, record_property):
    pytest.importorskip("torchao")
    weight = shipped(Qat(weight_bits=4, group_size=32, begin_step=2), tmp_path, record_property)[0].weight
    assert weight.qdata.unique().numel() == 16
