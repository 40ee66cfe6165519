"""A task for any model that computes its own loss."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .base import Task
from .batches import call_options, inputs_and_targets, logits_of
from .generation import generate, generate_from_source
from .held_out import log_loss

log = logging.getLogger(__name__)


class ModelLoss(Task):
    """Calls the model with a batch as its keyword arguments, and trains on the loss that it returns.

    A batch is a mapping. A pair of a mapping and targets also works, and its targets become ``labels``.

    The loss is taken to be a mean over the ``labels`` that are not -100, or without integer labels over the
    samples. That number weights the batch in gradient accumulation, across ranks and in the logged means. A
    model that averages over something else returns its own count as ``weight``.

    Args:
        model: Returns the loss, a tuple that starts with it, or a mapping or an object with a ``loss``. Other
            scalar tensors in a mapping are logged too.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if hasattr(model, "made_for") and not hasattr(model, "config"):
            raise ValueError(
                f"task: {type(model).__name__} computes no loss of its own. Set task={model.made_for}."
            )
        self.model = model
        self._options = call_options(model)
        config: Any = getattr(model, "config", None)
        self._predicts_next_token = _can_generate(model) and not config.is_encoder_decoder
        if self._predicts_next_token:
            self.generate = partial(generate, self)
        elif _can_generate(model):
            self.generate = partial(generate_from_source, self)

    def on_fit_start(self) -> None:
        if getattr(getattr(self.trainer, "datamodule", None), "packing", None) is True:
            log.warning("data.packing: task=model_loss does not pack. Set task=language_model for that.")

    def forward(self, inputs: Any) -> Tensor:
        """Returns the model's logits for its first argument, or for a mapping of keyword arguments."""
        return logits_of(self.model, inputs, self._options)

    def targets_of(self, batch: Any) -> Tensor | None:
        labels = inputs_and_targets(batch)[1]
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        # The model shifts the labels, so a row's first is never predicted.
        return labels[..., 1:] if self._predicts_next_token else labels

    def _step(self, batch: Any) -> tuple[Tensor, dict[str, Tensor], int]:
        """The loss, the model's other scalars, and the batch's weight."""
        arguments = _arguments(batch)
        _check_labels(self.model, arguments.get("labels"))
        outputs = _named(self.model(**{**self._options, **arguments}), "loss")
        loss = outputs.pop("loss", None)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else "no loss"
            raise ValueError(
                f"task: {type(self.model).__name__} returned {found} for a batch with "
                f"{', '.join(arguments)}. task=model_loss needs a scalar loss. Most models return one only "
                "if the batch has labels."
            )
        if "weight" in outputs:
            weight = _count(outputs.pop("weight"), type(self.model).__name__)
        elif (targets := self.targets_of(batch)) is not None:
            weight = self.count_targets(batch, targets)
        else:
            weight = _batch_size(arguments)
        scalars = {
            name: value for name, value in outputs.items() if torch.is_tensor(value) and not value.ndim
        }
        # A mean over no targets is NaN.
        return (loss if weight else loss.nan_to_num()).reshape(()), scalars, weight

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the model's ``loss``, and the number of things that it is a mean over as ``weight``."""
        loss, scalars, weight = self._step(batch)
        named = {f"train_{name}": value.float() for name, value in {"loss": loss, **scalars}.items()}
        self.log_dict(named, batch_size=weight)
        return {"loss": loss, "weight": weight}

    def _evaluate(self, batch: Any, split: str, dataloader_idx: int) -> None:
        loss, scalars, weight = self._step(batch)
        log_loss(self, split, loss, weight, dataloader_idx)
        named = {f"{split}_{name}": value.float() for name, value in scalars.items()}
        self.log_dict(named, batch_size=weight, sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test", dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """Calls the model without ``labels``, and returns each input's part of its outputs, by name."""
        arguments = {name: value for name, value in _arguments(batch).items() if name != "labels"}
        size = _batch_size(arguments)
        columns = {
            name: value.tolist()
            for name, value in _named(self.model(**{**self._options, **arguments}), "prediction").items()
            if isinstance(value, Tensor) and value.shape[:1] == (size,)
        }
        if not columns:
            raise ValueError(
                f"task: without labels, {type(self.model).__name__} returned no tensor with a row for each "
                "input, so there is nothing to predict. Return one, such as logits."
            )
        return [{name: rows[index] for name, rows in columns.items()} for index in range(size)]


def _can_generate(model: Any) -> bool:
    return callable(getattr(model, "can_generate", None)) and model.can_generate()


def _check_labels(model: nn.Module, labels: Any) -> None:
    kind = getattr(getattr(model, "config", None), "problem_type", None)
    if kind == "single_label_classification" and isinstance(labels, Tensor) and labels.is_floating_point():
        raise ValueError(
            f"task: {type(model).__name__}'s own loss takes one class for each input. Set task=regression, "
            "or task=classification task.multi_label=true."
        )


def _count(weight: Any, model_name: str) -> int:
    given = torch.as_tensor(weight).detach()
    if given.numel() != 1 or not (value := float(given)).is_integer() or value < 0:
        shown = f"{float(given):g}" if given.numel() == 1 else f"a tensor of shape {tuple(given.shape)}"
        raise ValueError(
            f"task: {model_name} returned {shown} as its weight, which is the count of what its loss is a "
            "mean over. Return one whole number, scaled and rounded if need be, or rename that output."
        )
    return int(value)


def _arguments(batch: Any) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if isinstance(batch, Sequence) and len(batch) == 2 and isinstance(batch[0], Mapping):
        return {**batch[0], "labels": batch[1]}
    raise ValueError(
        f"task: task=model_loss needs batches that map the model's arguments to values, and got a "
        f"{type(batch).__name__}. For (inputs, targets), use task=language_model or task=classification."
    )


def _named(output: Any, first: str) -> dict[str, Any]:
    """A model's outputs by name. A lone tensor, or a tuple's first item, gets the name ``first``."""
    if isinstance(output, Mapping):
        return dict(output)
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, Tensor | Sequence):
        return {first: output if isinstance(output, Tensor) else output[0]}
    return {name: getattr(output, name) for name in dir(output) if not name.startswith("_")}


def _batch_size(arguments: dict[str, Any]) -> int:
    sized = (value for value in arguments.values() if isinstance(value, list) or _has_rows(value))
    return len(next(sized, [None]))


def _has_rows(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0
