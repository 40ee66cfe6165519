"""Causal language modelling: predicting the next token."""

from collections.abc import Callable, Collection, Mapping
from functools import partial, wraps
from typing import Any

import pytorch_lightning as pl
from torch import Tensor, nn
from torch.nn import functional

from .base import Task, mean_over_targets
from .batches import IGNORED, call_options, check_purpose, logits_of
from .generation import generate
from .held_out import log_loss, log_loss_of_all_sources
from .language.packing import example_lengths
from .language.router_loss import WithRouterLoss, router_loss_coefficient
from .language.shortcuts import Choice, Shortcuts
from .models.gpt import GPT
from .padding import move_padding

_CHUNKED_HEAD = "chunked_head"


class LanguageModel(Task):
    """Trains a causal language model with cross-entropy, and logs its loss in nats per token.

    A batch is ``(inputs, targets)``, or a mapping as transformers takes it: ``input_ids``, and optionally
    ``attention_mask`` and unshifted ``labels``. A target of -100 is ignored.

    ``chunked_head`` and ``packing`` change results only by rounding. Each is checked on the model first: if
    that fails, "auto" does without it, and True is refused with the reason.

    Args:
        model: Maps token ids of shape (batch, tokens) to logits of shape (batch, tokens, vocabulary).
        aux_loss: Whether to add a mixture of experts' router loss, times the model's coefficient, to the
            training loss. Held-out losses never include it.
        chunked_head: Whether only tokens with a target pass through the output head, a few at a time, so
            that the full logits never exist. "auto" leaves it out for a small vocabulary on plain text.
        packing: Whether to lay the examples of a padded batch end to end. None takes the data module's
            ``packing`` attribute, and does not pack if there is none.
    """

    def __init__(
        self,
        model: nn.Module,
        aux_loss: bool = False,
        chunked_head: Choice = "auto",
        packing: Choice | None = None,
    ) -> None:
        super().__init__()
        check_purpose(model, "language_model")
        self.model = model
        self._options = call_options(model)
        self._aux_coefficient = router_loss_coefficient(model) if aux_loss else 0.0
        self._shortcuts = Shortcuts(chunked_head, packing)

    # With `wraps`, this does not count as an override, which would mean that the task may build layers here.
    @wraps(pl.LightningModule.setup)
    def setup(self, stage: str) -> None:
        trainer = self.trainer if self._has_trainer() else None
        data = getattr(trainer, "datamodule", None)
        # The model is still on the host.
        device = getattr(getattr(trainer, "strategy", None), "root_device", self.device)
        self._shortcuts.start(self.model, data, device, overrides_forward=self._overrides_forward())

    def teardown(self, stage: str) -> None:
        self._shortcuts.stop()

    def _has_trainer(self) -> bool:
        try:
            return self.trainer is not None
        except RuntimeError:
            return False

    def _overrides_forward(self) -> bool:
        return type(self).forward is not LanguageModel.forward or "forward" in vars(self)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._shortcuts.head is not None:
            checkpoint[_CHUNKED_HEAD] = True

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The two heads round differently, and a run must continue bit for bit.
        is_recorded = type(self).on_save_checkpoint is LanguageModel.on_save_checkpoint
        if is_recorded and _CHUNKED_HEAD not in checkpoint:
            self._shortcuts.prefer_plain_head()

    def forward(self, inputs: Any) -> Tensor:
        """Returns the logits for token ids, or for a mapping of the model's keyword arguments."""
        return logits_of(self.model, inputs, self._options)

    def targets_of(self, batch: Any) -> Tensor | None:
        return self._inputs_and_targets(batch)[1]

    def lengths_of(self, batch: Any) -> list[int] | None:
        return example_lengths(*self._inputs_and_targets(batch)) if self._shortcuts.packer else None

    def data_dependent_sizes(self, batch: Any) -> dict[str, int]:
        """Returns the numbers that a step's memory grows with, besides the shapes of the batch's tensors."""
        sizes = {}
        if self._shortcuts.head is not None:
            sizes["targets"] = self.count_targets(batch, self._inputs_and_targets(batch)[1])
        if self._shortcuts.packer is not None:
            lengths = self.count_lengths(batch)
            sizes |= {"packed": self._shortcuts.packed_length(lengths)} if lengths else {"padded": 1}
        return sizes

    def _inputs_and_targets(self, batch: Any) -> tuple[Any, Tensor]:
        if not isinstance(batch, Mapping):
            inputs, targets = batch
            return inputs, targets
        inputs = dict(batch)
        if hasattr(self.model, "config") or _takes_only_tokens(self.model):
            # Left padding would shift the positions, and have the first token predicted from padding.
            inputs = move_padding(inputs, "right")
        labels = inputs.pop("labels", None)
        if labels is None:
            labels = inputs["input_ids"]
            if "attention_mask" in inputs:
                labels = labels.masked_fill(inputs["attention_mask"] == 0, IGNORED)
        return inputs, functional.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def _loss(self, batch: Any, with_aux_loss: bool = False) -> tuple[Tensor, int]:
        """The mean loss, and the number of tokens that it is a mean over."""
        shortcuts = self._shortcuts
        if shortcuts.model is not self.model and not self._has_trainer():
            shortcuts.start(self.model, None, self.device, overrides_forward=self._overrides_forward())
        inputs, targets = self._inputs_and_targets(batch)
        tokens = self.count_targets(batch, targets)
        if shortcuts.packer is not None and (lengths := self.count_lengths(batch)):
            size = shortcuts.packed_length(lengths)
            inputs, targets = shortcuts.packer.pack(inputs["input_ids"], targets, lengths, size)
        elif isinstance(inputs, Mapping) and _takes_only_tokens(self.model):
            # Under causal attention, no token attends to padding on its right.
            inputs = inputs.get("input_ids", inputs)

        call: Callable[[], Tensor] = partial(self, inputs)
        if with_aux_loss:
            call = with_router = WithRouterLoss(self.model, inputs, self._options)
        # A hook may have replaced the model since it was checked.
        if shortcuts.head is not None and shortcuts.model is self.model:
            loss = shortcuts.head.loss(self.model, call, targets, tokens)
        else:
            loss = _plain_loss(call(), targets, tokens)
        if with_aux_loss:
            self.log("aux_loss", with_router.loss, batch_size=tokens)
            loss = loss + self._aux_coefficient * with_router.loss
        return loss, tokens

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of target tokens as ``weight``."""
        loss, tokens = self._loss(batch, with_aux_loss=self._aux_coefficient != 0)
        self.log("train_loss", loss, batch_size=tokens)
        return {"loss": loss, "weight": tokens}

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        log_loss(self, "val", *self._loss(batch), dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        log_loss(self, "test", *self._loss(batch), dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        log_loss_of_all_sources(self, "val")

    def on_test_epoch_end(self) -> None:
        log_loss_of_all_sources(self, "test")

    def generate(
        self, tokens: list[int], count: int, temperature: float, context: int, stop: Collection[int] = ()
    ) -> list[int]:
        """Continues a text by sampling.

        Args:
            tokens: The prompt's token ids.
            count: The most tokens to generate.
            temperature: Divides the logits. 0 is greedy decoding.
            context: How many of the latest tokens the model sees.
            stop: Tokens that end the text.

        Returns:
            The new token ids, without the prompt and the stop token.
        """
        return generate(self, tokens, count, temperature, context, stop, not self._overrides_forward())


def _takes_only_tokens(model: nn.Module) -> bool:
    return type(model).forward is GPT.forward


def _plain_loss(logits: Tensor, targets: Tensor, count: int) -> Tensor:
    if logits.shape[:-1] != targets.shape:
        raise ValueError(
            f"task: the model gave logits of shape {tuple(logits.shape)} for targets of shape "
            f"{tuple(targets.shape)}. A language model needs a target and a row of logits for each token."
        )
    total = functional.cross_entropy(
        logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )
    return mean_over_targets(total, targets, count)
