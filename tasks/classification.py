"""One label for each input."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pytorch_lightning as pl
import torch
from pydantic import ConfigDict, Field, validate_call
from torch import Tensor, nn
from torch.nn import functional

from .batches import IGNORED, call_options, check_purpose, logits_of


class Classification(pl.LightningModule):
    """A batch is (inputs, targets), or a mapping with ``labels``. A target of -100 does not count."""

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    def __init__(
        self,
        model: nn.Module,
        labels: list[str] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        super().__init__()
        check_purpose(model, "classification")
        self.model, self.labels, self.label_smoothing = model, labels, label_smoothing
        self._options = call_options(model)

    def forward(self, inputs: Any) -> Tensor:
        logits = logits_of(self.model, inputs, self._options).float()
        # With a single logit the loss is always zero.
        if logits.dim() != 2 or logits.shape[1] < 2 or (self.labels and logits.shape[1] != len(self.labels)):
            count = len(self.labels or ()) or "two or more"
            raise ValueError(
                f"task: the model gave logits of shape {tuple(logits.shape)}, but this task needs a "
                f"row for each input with one logit for each of {count} labels. "
                "Set the model's number of classes to from_data.num_classes."
            )
        return logits

    def _measure(self, batch: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor, int]:
        inputs, targets = _parts(batch)
        if targets is None:
            raise ValueError(
                "task: a batch has no targets. Give (inputs, targets), or a mapping with labels."
            )
        logits, count = self(inputs), int((targets != IGNORED).sum())
        total = functional.cross_entropy(logits, targets.long(), reduction="sum", label_smoothing=smoothing)
        return total / max(1, count), (logits.argmax(-1) == targets).sum() / max(1, count), count

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        loss, _, count = self._measure(batch, self.label_smoothing)
        self.log("train_loss", loss, batch_size=count)
        return {"loss": loss, "weight": count}

    def _evaluate(self, batch: Any, part: str) -> None:
        loss, accuracy, count = self._measure(batch)
        self.log_dict({f"{part}_loss": loss, f"{part}_accuracy": accuracy}, batch_size=count, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        chances, indices = self(_parts(batch)[0]).softmax(-1).max(-1)
        return [
            {"label": self.labels[index] if self.labels else str(index), "probability": chance}
            for index, chance in zip(indices.tolist(), chances.tolist(), strict=True)
        ]


def _parts(batch: Any) -> tuple[Any, Tensor | None]:
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    if isinstance(batch, Sequence):
        targets = batch[1] if len(batch) > 1 else None
        if isinstance(targets, Tensor) and torch.is_floating_point(targets):
            raise ValueError(
                f"task: the targets are {targets.dtype}. Give each label's index, as an integer."
            )
        return batch[0], targets
    return batch, None
