"""Classification with one label for each input, or with any number of them."""

from collections.abc import Sequence
from functools import wraps
from typing import Annotated, Any

import pytorch_lightning as pl
from pydantic import ConfigDict, Field, validate_call
from torch import Tensor, nn
from torch.nn import functional

from .base import Task, mean_over_targets
from .batches import call_options, check_purpose, inputs_and_targets, logits_of, set_problem_type
from .extras import require
from .mixing import Mixed, mix
from .padding import fit_padding


class Classification(Task):
    """Trains a classifier with cross-entropy, and logs its loss and accuracy.

    A batch is ``(inputs, targets)``, or a mapping of the model's keyword arguments with the targets under
    ``labels``. Targets are class indices, where -100 is ignored, or rows of probabilities.

    Args:
        model: Maps a batch of inputs to logits of shape (batch, classes).
        labels: The names of the classes, for predictions. Without them, predictions give the index.
        label_smoothing: As in ``cross_entropy``. It applies in training only.
        multi_label: Whether an input has any number of labels. Targets then have the shape (batch, classes),
            the loss is binary cross-entropy, and a label is predicted if its probability is above one half.
        mixup: For images, the α of mixup, such as 0.8. 0 is off.
        cutmix: For images, the α of cutmix, such as 1. With mixup too, each takes half the steps.
    """

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True))
    def __init__(
        self,
        model: nn.Module,
        labels: list[str] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        multi_label: bool = False,
        mixup: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
        cutmix: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0,
    ) -> None:
        super().__init__()
        check_purpose(model, "classification")
        if multi_label:
            set_problem_type(model, "multi_label_classification")
        fit_padding(model)
        if mixup or cutmix:
            require("kornia", "task.mixup" if mixup else "task.cutmix")
        self.multi_label, self.mixup, self.cutmix = multi_label, mixup, cutmix
        self.model, self.labels, self.label_smoothing = model, labels, label_smoothing
        self._options = call_options(model)

    def on_fit_start(self) -> None:
        # Its rows of zeros and ones would pass for probabilities.
        if getattr(getattr(self.trainer, "datamodule", None), "multi_label", None) and not self.multi_label:
            raise ValueError(
                "data.multi_label: the task takes one label for each input. Set task.multi_label=true."
            )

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
        return inputs_and_targets(batch)[1]

    # The whole batch is mixed here, before a pipeline cuts it up. Task explains `wraps`.
    @wraps(pl.LightningModule.on_after_batch_transfer)
    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if not (self.mixup or self.cutmix) or not self.trainer.training:
            return batch
        inputs, targets = inputs_and_targets(batch, needs_targets=True)
        return mix(inputs, targets, self.mixup, self.cutmix, self.global_step)

    def _metrics(self, batch: Any, smoothing: float = 0.0) -> tuple[dict[str, Tensor], int]:
        """The batch's ``loss`` and other metrics, and the number of samples that they are means over."""
        inputs, targets = inputs_and_targets(batch, needs_targets=True)
        if (
            self.multi_label
            or isinstance(batch, Mixed)
            or (targets.is_floating_point() and targets.dim() == 2)
        ):
            logits = self(inputs)
            rows = batch.soft_targets(logits.shape[1]) if isinstance(batch, Mixed) else targets
            metrics = _multi_label_metrics if self.multi_label else _soft_target_metrics
            return metrics(logits, rows, smoothing), len(targets)
        if isinstance(batch, Sequence) and targets.is_floating_point():
            raise ValueError(
                f"task: the targets are {targets.dtype}. Give each label's index, as an integer, or set "
                "task=regression."
            )
        count = self.count_targets(batch, targets)
        logits = self(inputs)
        total = functional.cross_entropy(logits, targets.long(), reduction="sum", label_smoothing=smoothing)
        correct = (logits.argmax(-1) == targets).sum()
        return {"loss": mean_over_targets(total, targets, count), "accuracy": correct / max(1, count)}, count

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of targets as ``weight``."""
        if (self.mixup or self.cutmix) and not isinstance(batch, Mixed):
            raise ValueError(
                "task.mixup and task.cutmix act in on_after_batch_transfer, which the datamodule or a "
                "subclass has replaced. Call the task's from there, or set both to 0."
            )
        metrics, count = self._metrics(batch, self.label_smoothing)
        self.log("train_loss", metrics["loss"], batch_size=count)
        return {"loss": metrics["loss"], "weight": count}

    def _evaluate(self, batch: Any, split: str) -> None:
        metrics, count = self._metrics(batch)
        named = {f"{split}_{name}": value for name, value in metrics.items()}
        self.log_dict(named, batch_size=count, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """Returns the most likely ``label`` and its ``probability`` for each input of the batch.

        Under ``multi_label`` it returns the predicted ``labels``, and each label's ``probability_NAME``.
        """
        inputs, _ = inputs_and_targets(batch)
        if self.multi_label:
            return [self._label_set(row) for row in self(inputs).sigmoid().tolist()]
        probabilities, indices = self(inputs).softmax(-1).max(-1)
        return [
            {"label": self.labels[index] if self.labels else str(index), "probability": probability}
            for index, probability in zip(indices.tolist(), probabilities.tolist(), strict=True)
        ]

    def _label_set(self, probabilities: list[float]) -> dict[str, Any]:
        named = dict(zip(self.labels or map(str, range(len(probabilities))), probabilities, strict=True))
        chosen = "|".join(name for name, probability in named.items() if probability > 0.5)
        return {"labels": chosen, **{f"probability_{name}": value for name, value in named.items()}}


def _check_rows(logits: Tensor, targets: Tensor, fix: str) -> None:
    if logits.shape != targets.shape:
        shapes = f"{tuple(targets.shape)}, and the logits {tuple(logits.shape)}"
        raise ValueError(f"task: the targets have the shape {shapes}. {fix}")


def _soft_target_metrics(logits: Tensor, targets: Tensor, smoothing: float) -> dict[str, Tensor]:
    _check_rows(logits, targets, "Give each label's index, or a probability for each class.")
    return {
        "loss": functional.cross_entropy(logits, targets.float(), label_smoothing=smoothing),
        "accuracy": (logits.argmax(-1) == targets.argmax(-1)).float().mean(),
    }


def _multi_label_metrics(logits: Tensor, targets: Tensor, smoothing: float) -> dict[str, Tensor]:
    """``accuracy`` asks for all of a sample's labels to be right. ``f1`` is the mean of the samples' F1."""
    _check_rows(
        logits, targets, "task.multi_label needs a 0 or 1 for each class, as data=labelled_text gives."
    )
    predicted, true = logits > 0, targets > 0.5
    sizes, shared = predicted.sum(-1) + true.sum(-1), (predicted & true).sum(-1)
    smoothed = targets.float() * (1 - smoothing) + smoothing / 2
    return {
        "loss": functional.binary_cross_entropy_with_logits(logits, smoothed),
        "accuracy": (predicted == true).all(-1).float().mean(),
        "f1": (2 * shared / sizes.clamp(min=1)).masked_fill(sizes == 0, 1).mean(),
    }
