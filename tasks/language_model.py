"""Next-token prediction."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn import functional

IGNORED = -100


class LanguageModel(pl.LightningModule):
    """Takes batches of (inputs, targets). The loss is in nats per token; a target of -100 does not count."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def _loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, int]:
        inputs, targets = batch
        logits = self.model(inputs).flatten(0, -2).float()
        tokens = int((targets != IGNORED).sum())
        total = functional.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="sum")
        return total / max(1, tokens), tokens

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> dict[str, Any]:
        loss, tokens = self._loss(batch)
        self.log("train_loss", loss, batch_size=tokens)
        return {"loss": loss, "weight": tokens}

    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        loss, tokens = self._loss(batch)
        self.log("val_loss", loss, batch_size=tokens, sync_dist=True)
