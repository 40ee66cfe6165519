"""Classification with one label for each input."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field, validate_call
from torch import Tensor, nn
from torch.nn import functional

from .base import Task, mean_over_targets
from .batches import call_options, check_purpose, logits_of
from .padding import fit_padding


class Classification(Task):
    """Trains a classifier with cross-entropy, and logs its loss and accuracy.

    A batch is ``(inputs, targets)``, or a mapping of the model's keyword arguments with the targets under
    ``labels``. Targets are class indices, and -100 is ignored.

    Args:
        model: Maps a batch of inputs to logits of shape (batch, classes).
        labels: The names of the classes, for predictions. Without them, predictions give the index.
        label_smoothing: As in ``cross_entropy``. It applies in training only.
    """

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    def __init__(
        self,
        model: nn.Module,
        labels: list[str] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
    ) -> None:
        super().__init__()
        check_purpose(model, "classification")
        fit_padding(model)
        self.model, self.labels, self.label_smoothing = model, labels, label_smoothing
        self._options = call_options(model)

    def forward(self, inputs: Any) -> Tensor:
        """Returns fp32 logits of shape (batch, classes) for the model's ``inputs``."""
        logits = logits_of(self.model, inputs, self._options).float()
        # With a single logit the loss is always zero.
        if logits.dim() != 2 or logits.shape[1] < 2 or (self.labels and logits.shape[1] != len(self.labels)):
            count = len(self.labels) if self.labels else "two or more"
            raise ValueError(
                f"task: the model gave logits of shape {tuple(logits.shape)}, but this task needs a "
                f"row for each input with one logit for each of {count} labels. "
                "Set the model's number of classes to from_data.num_classes."
            )
        return logits

    def targets_of(self, batch: Any) -> Tensor | None:
        return _inputs_and_targets(batch)[1]

    def _loss_and_accuracy(self, batch: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor, int]:
        """Also returns the number of targets that the two are means over."""
        inputs, targets = _inputs_and_targets(batch)
        if targets is None:
            raise ValueError(
                "task: a batch has no targets. Give (inputs, targets), or a mapping with labels."
            )
        if isinstance(batch, Sequence) and targets.is_floating_point():
            raise ValueError(
                f"task: the targets are {targets.dtype}. Give each label's index, as an integer."
            )
        count = self.count_targets(batch, targets)
        logits = self(inputs)
        total = functional.cross_entropy(logits, targets.long(), reduction="sum", label_smoothing=smoothing)
        correct = (logits.argmax(-1) == targets).sum()
        return mean_over_targets(total, targets, count), correct / max(1, count), count

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of targets as ``weight``."""
        loss, _, count = self._loss_and_accuracy(batch, self.label_smoothing)
        self.log("train_loss", loss, batch_size=count)
        return {"loss": loss, "weight": count}

    def _evaluate(self, batch: Any, split: str) -> None:
        loss, accuracy, count = self._loss_and_accuracy(batch)
        metrics = {f"{split}_loss": loss, f"{split}_accuracy": accuracy}
        self.log_dict(metrics, batch_size=count, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """Returns the most likely ``label`` and its ``probability`` for each input of the batch."""
        inputs, _ = _inputs_and_targets(batch)
        probabilities, indices = self(inputs).softmax(-1).max(-1)
        return [
            {"label": self.labels[index] if self.labels else str(index), "probability": probability}
            for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True)
        ]


def _inputs_and_targets(batch: Any) -> tuple[Any, Tensor | None]:
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != "labels"}, batch.get("labels")
    if isinstance(batch, Sequence):
        return batch[0], batch[1] if len(batch) > 1 else None
    return batch, None
