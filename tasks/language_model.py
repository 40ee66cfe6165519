"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from .batches import IGNORED, call_options, check_purpose, logits_of


class LanguageModel(pl.LightningModule):
    """The loss is in nats per token; a target of -100 does not count.

    A batch is (inputs, targets), or a mapping as transformers takes it, whose ``labels`` are not shifted.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        check_purpose(model, "language_model")
        self.model = model
        self._options = call_options(model)

    def forward(self, inputs: Any) -> Tensor:
        return logits_of(self.model, inputs, self._options)

    def _loss(self, batch: Any) -> tuple[Tensor, int]:
        inputs, targets = _shifted(batch) if isinstance(batch, Mapping) else batch
        logits = self(inputs)
        if logits.shape[:-1] != targets.shape:
            raise ValueError(
                f"task: the model gave logits of shape {tuple(logits.shape)} for targets of shape "
                f"{tuple(targets.shape)}. A language model needs a target and a row of logits for each token."
            )
        tokens = int((targets != IGNORED).sum())
        total = functional.cross_entropy(
            logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )
        return total / max(1, tokens), tokens

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        loss, tokens = self._loss(batch)
        self.log("train_loss", loss, batch_size=tokens)
        return {"loss": loss, "weight": tokens}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        loss, tokens = self._loss(batch)
        self.log("val_loss", loss, batch_size=tokens, sync_dist=True)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        loss, tokens = self._loss(batch)
        self.log("test_loss", loss, batch_size=tokens, sync_dist=True)

    @torch.no_grad()
    def generate(self, tokens: list[int], count: int, temperature: float, context: int) -> list[int]:
        """The next ``count`` tokens, each from the ``context`` before it. Temperature 0 is greedy."""
        if not tokens:
            raise ValueError("predict.prompt: it holds no token. Give some text to continue.")
        modes = {module: module.training for module in self.modules()}
        self.eval()
        text = list(tokens)
        try:
            for _ in range(count):
                logits = self(torch.tensor([text[-context:]], device=self.device))[0, -1].cpu().double()
                if temperature > 0:
                    text.append(int(((logits - logits.max()) / temperature).softmax(-1).multinomial(1)))
                else:
                    text.append(int(logits.argmax()))
        finally:
            for module, training in modes.items():
                module.training = training
        return text[len(tokens) :]


def _shifted(batch: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor]:
    inputs = dict(batch)
    labels = inputs.pop("labels", None)
    if labels is None:
        labels = inputs["input_ids"]
        if "attention_mask" in inputs:
            labels = labels.masked_fill(inputs["attention_mask"] == 0, IGNORED)
    return inputs, functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
