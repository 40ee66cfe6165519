"""Endless training loops over the same model and data: the command line's, and its peers'."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import WeightAveraging
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmarks.peers.contest import Baton, PassBaton
from benchmarks.peers.figures import peer_module
from benchmarks.peers.setting import Gpt, Setting
from tasks.data.text import Text
from tasks.models.gpt import GPT
from trainer.app.cli import main

_ENDLESS = 1_000_000
_RATE = 3e-4


def command_line(setting: Setting, gpt: Gpt, extra: Sequence[str] = (), text: Path | None = None) -> None:
    main(
        [
            *setting.command(gpt, text),
            f"optimizer.lr={_RATE}",
            "scheduler.warmup=0",
            f"trainer.max_steps={_ENDLESS}",
            f"trainer.val_check_interval={_ENDLESS}",
            f"callbacks=[{{_target_:{PassBaton.__module__}.{PassBaton.__name__}}}]",
            *extra,
        ]
    )


def _model(gpt: Gpt) -> GPT:
    return GPT(gpt.vocabulary, gpt.context, gpt.layers, gpt.width, gpt.heads)


def _loader(setting: Setting, gpt: Gpt) -> DataLoader:
    data = Text(setting.text(), gpt.context, gpt.batch, cache_dir=setting.scratch / "cache")
    data.setup("fit")
    return DataLoader(data.parts["train"], gpt.batch, shuffle=True, pin_memory=setting.device == "cuda")


def _loss(model: nn.Module, inputs: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


def bare(setting: Setting, gpt: Gpt) -> None:
    model, loader = _model(gpt).to(setting.device), _loader(setting, gpt)
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, fused=True)
    while True:
        for batch in loader:
            Baton.held.before_step()
            optimizer.zero_grad()
            _loss(model, *(part.to(setting.device, non_blocking=True) for part in batch)).backward()
            optimizer.step()


class _Module(pl.LightningModule):
    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__()
        self.model, self.build = model, optimizer

    def training_step(self, batch: Any, index: int) -> Tensor:
        loss = _loss(self.model, *batch)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return self.build(self.parameters(), _RATE)


def _fit(module: _Module, setting: Setting, gpt: Gpt, *callbacks: pl.Callback, **options: Any) -> None:
    pl.Trainer(
        accelerator=setting.device,
        devices=1,
        max_steps=_ENDLESS,
        callbacks=[*callbacks, PassBaton()],
        enable_checkpointing=False,
        # Otherwise Lightning probes for MPI, which raises where mpi4py is installed without its library.
        plugins=[LightningEnvironment()],
        **options,
    ).fit(module, _loader(setting, gpt))


def stock_lightning(setting: Setting, gpt: Gpt) -> None:
    _fit(_Module(_model(gpt), partial(torch.optim.AdamW, fused=True)), setting, gpt)


class _Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        return checkpoint(self.inner, x, use_reentrant=False)


def wired_by_hand(setting: Setting, gpt: Gpt, compiled: bool = False) -> None:
    model = _model(gpt)
    model.blocks = nn.ModuleList(map(_Checkpointed, model.blocks))
    if compiled:
        model.compile()
    lamb = partial(peer_module("timm.optim").Lamb, weight_decay=0.01, max_grad_norm=None)
    average = WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.999))
    _fit(_Module(model, lamb), setting, gpt, average, precision="bf16-mixed")
