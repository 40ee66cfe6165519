"""Regression: predicting a number for each input."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn

from .batches import call_options, check_purpose, inputs_and_targets, logits_of, set_problem_type
from .padding import fit_padding


class Regression(pl.LightningModule):
    """Trains a model with the mean squared error, and logs that and the mean absolute error.

    A batch is ``(inputs, targets)``, or a mapping of the model's keyword arguments with the targets under
    ``labels``. Targets have the shape (batch,) or (batch, outputs). No value of a target is ignored.

    Args:
        model: Maps a batch of inputs to as many numbers as there are targets.
    """

    data_arguments: Mapping[str, Any] = MappingProxyType({"regression": True})
    """What the command line passes to a data module that has these parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        check_purpose(model, "regression", also="classification")
        set_problem_type(model, "regression")
        fit_padding(model)
        self.model = model
        self._options = call_options(model)

    def forward(self, inputs: Any) -> Tensor:
        """Returns fp32 predictions of shape (batch, outputs) for the model's ``inputs``."""
        outputs = logits_of(self.model, inputs, self._options).float()
        return outputs.reshape(len(outputs), -1)

    def _errors(self, batch: Any) -> Tensor:
        inputs, targets = inputs_and_targets(batch, needs_targets=True)
        outputs, targets = self(inputs), targets.reshape(len(targets), -1)
        # Broadcasting would compare every output with every target.
        if outputs.shape != targets.shape:
            raise ValueError(
                f"task: the model gave outputs of shape {tuple(outputs.shape)} for targets of shape "
                f"{tuple(targets.shape)}. Regression needs one output for each target: use "
                "data=labelled_text, or set the model's number of outputs."
            )
        return outputs - targets.float()

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of samples as ``weight``."""
        errors = self._errors(batch)
        loss = errors.square().mean()
        self.log("train_loss", loss, batch_size=len(errors))
        return {"loss": loss, "weight": len(errors)}

    def _evaluate(self, batch: Any, split: str) -> None:
        errors = self._errors(batch)
        metrics = {f"{split}_loss": errors.square().mean(), f"{split}_mae": errors.abs().mean()}
        self.log_dict(metrics, batch_size=len(errors), sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, float]]:
        """Returns the ``score`` of each input of the batch, or ``score_0``, ``score_1`` and so on."""
        outputs = self(inputs_and_targets(batch)[0])
        width = outputs.shape[1]
        names = ["score"] if width == 1 else [f"score_{index}" for index in range(width)]
        return [dict(zip(names, row, strict=True)) for row in outputs.tolist()]
