"""muon on a GPU, at GPT-2's shapes: its update against torch's."""

import torch
from torch import nn

from tests.gpu.device import DEVICE, ON_GPU
from trainer.blocks import Muon
from trainer.chain import Site
from trainer.chain.distributed.group import Ranks

WIDTH = 768 if ON_GPU else 128


def test_the_update_is_within_two_percent_of_torchs(record_property):
    torch.manual_seed(0)
    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)] * 2
    ours, theirs = (nn.ParameterList(torch.zeros(shape, device=DEVICE) for shape in shapes) for _ in range(2))
    runtime = Muon(lr_scale=1).start(Site(ours, DEVICE, Ranks(), dict(ours.named_parameters())))
    optimizers = [
        runtime.replace_optimizer(torch.optim.AdamW(ours, 0.01, weight_decay=0.1)),
        torch.optim.Muon(theirs, 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    worst = max(((one - other).norm() / other.norm()).item() for one, other in zip(ours, theirs, strict=True))
    record_property("difference from torch.optim.Muon", f"{worst:.2%}")
    assert worst < 0.02
