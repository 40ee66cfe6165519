"""Causal language modelling: predicting the next token."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .base import Task, mean_over_targets
from .batches import IGNORED, call_options, check_purpose, logits_of
from .padding import move_padding


class LanguageModel(Task):
    """Trains a causal language model with cross-entropy, and logs its loss in nats per token.

    A batch is ``(inputs, targets)``, or a mapping as transformers takes it: ``input_ids``, and optionally
    ``attention_mask`` and unshifted ``labels``. A target of -100 is ignored.

    Args:
        model: Maps token ids of shape (batch, tokens) to logits of shape (batch, tokens, vocabulary).
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        check_purpose(model, "language_model")
        self.model = model
        self._options = call_options(model)

    def forward(self, inputs: Any) -> Tensor:
        """Returns the logits for token ids, or for a mapping of the model's keyword arguments."""
        return logits_of(self.model, inputs, self._options)

    def targets_of(self, batch: Any) -> Tensor | None:
        return self._inputs_and_targets(batch)[1]

    def _inputs_and_targets(self, batch: Any) -> tuple[Any, Tensor]:
        if not isinstance(batch, Mapping):
            inputs, targets = batch
            return inputs, targets
        inputs = dict(batch)
        if hasattr(self.model, "config"):
            # Left padding would shift the positions, and have the first token predicted from padding.
            inputs = move_padding(inputs, "right")
        labels = inputs.pop("labels", None)
        if labels is None:
            labels = inputs["input_ids"]
            if "attention_mask" in inputs:
                labels = labels.masked_fill(inputs["attention_mask"] == 0, IGNORED)
        return inputs, functional.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def _loss(self, batch: Any) -> tuple[Tensor, int]:
        """The mean loss, and the number of tokens that it is a mean over."""
        inputs, targets = self._inputs_and_targets(batch)
        logits = self(inputs)
        if logits.shape[:-1] != targets.shape:
            raise ValueError(
                f"task: the model gave logits of shape {tuple(logits.shape)} for targets of shape "
                f"{tuple(targets.shape)}. A language model needs a target and a row of logits for each token."
            )
        tokens = self.count_targets(batch, targets)
        total = functional.cross_entropy(
            logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
        )
        return mean_over_targets(total, targets, tokens), tokens

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of target tokens as ``weight``."""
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
        """Continues a text by sampling.

        Args:
            tokens: The prompt's token ids.
            count: How many tokens to generate.
            temperature: Divides the logits. 0 is greedy decoding.
            context: How many of the latest tokens the model sees.

        Returns:
            The new token ids, without the prompt.
        """
        if not tokens:
            raise ValueError("predict.prompt: the prompt has no tokens. Give some text to continue.")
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
