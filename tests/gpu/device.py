"""Training on the GPU if there is one. Otherwise the same code runs on the CPU."""

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.blocks.harness import Task, adamw, quick, sgd
from trainer import ChainStrategy
from trainer.blocks import BLOCKS

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# A square layer of this width is large enough to be compressed by default.
WIDTH = 128


def block(name, device):
    return BLOCKS[name]() if device.type == "cuda" else quick(name)


def task_for(names, dropout=0.0):
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
    return Task(nn.Sequential(*layers), adamw(lr=1e-3) if "lamb" in names else sgd())


def loader():
    samples = torch.randn(2, 64, WIDTH, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(*samples), 4, shuffle=True)


def trainer_on(devices, blocks, **options):
    backend = dist.get_backend() if dist.is_initialized() else None
    return pl.Trainer(
        accelerator=devices[0].type,
        strategy=ChainStrategy(
            blocks, exact_resume=True, parallel_devices=devices, process_group_backend=backend
        ),
        logger=False,
        enable_checkpointing="callbacks" in options,
        enable_progress_bar=False,
        enable_model_summary=False,
        limit_val_batches=0,
        **{"max_steps": 6, **options},
    )


def flat(module):
    return torch.cat([param.detach().cpu().flatten() for param in module.parameters()])
