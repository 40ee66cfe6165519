"""Text-to-text training of an encoder-decoder."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from pydantic import ConfigDict, Field, validate_call
from torch import Tensor, nn
from torch.nn import functional

from .base import Task, mean_over_targets
from .batches import IGNORED, call_options, check_purpose, logits_of
from .generation import generate_from_source


class Seq2Seq(Task):
    """Trains an encoder-decoder with cross-entropy, and logs its loss in nats per target token.

    A batch is a mapping as transformers takes it: ``input_ids``, ``attention_mask``, and ``labels`` in which
    -100 is ignored. The model makes the decoder's inputs from the labels, unless the batch has them.

    Args:
        model: A Hugging Face encoder-decoder, or any module that maps such a batch to logits.
        label_smoothing: As in ``cross_entropy``. It applies in training only.
    """

    @validate_call(config=ConfigDict(arbitrary_types_allowed=True))
    def __init__(self, model: nn.Module, label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0) -> None:
        super().__init__()
        check_purpose(model, "seq2seq")
        # A decoder alone would be scored against labels that it has not been shifted to.
        if not getattr(getattr(model, "config", None), "is_encoder_decoder", True):
            raise ValueError(
                f"task: {type(model).__name__} is no encoder-decoder. Set model=hf_seq2seq, or use "
                "task=language_model with data=chat."
            )
        self.model, self.label_smoothing = model, label_smoothing
        self._options = call_options(model)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Returns the logits for each of the batch's ``labels``, given the labels before it."""
        inputs = dict(batch)
        # Given the labels, the model would compute a second loss.
        if shift := getattr(self.model, "prepare_decoder_input_ids_from_labels", None):
            labels = inputs.pop("labels")
            if "decoder_input_ids" not in inputs:
                inputs["decoder_input_ids"] = shift(labels=labels)
        return logits_of(self.model, inputs, self._options)

    def targets_of(self, batch: Any) -> Tensor:
        if not isinstance(batch, Mapping) or "labels" not in batch:
            raise ValueError("task: task=seq2seq needs batches with input_ids and labels. Set data=pairs.")
        return batch["labels"]

    def _metrics(self, batch: Any, smoothing: float = 0.0) -> tuple[Tensor, Tensor, int]:
        """The mean loss, the logits, and the number of target tokens."""
        targets = self.targets_of(batch)
        count, logits = self.count_targets(batch, targets), self(batch)
        total = functional.cross_entropy(
            logits.flatten(0, 1).float(),
            targets.flatten(),
            ignore_index=IGNORED,
            reduction="sum",
            label_smoothing=smoothing,
        )
        return mean_over_targets(total, targets, count), logits, count

    def training_step(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        """Returns the mean ``loss`` of the batch, and its number of target tokens as ``weight``."""
        loss, _, count = self._metrics(batch, self.label_smoothing)
        self.log("train_loss", loss, batch_size=count)
        return {"loss": loss, "weight": count}

    def _evaluate(self, batch: Any, split: str) -> None:
        loss, logits, count = self._metrics(batch)
        self.log(f"{split}_loss", loss, batch_size=count, sync_dist=True)
        # Greedy decoding gives the target exactly if every token is the likeliest after those before it.
        targets = batch["labels"]
        matches = ((logits.argmax(-1) == targets) | (targets == IGNORED)).all(-1)
        self.log(f"{split}_exact_match", matches.float().mean(), batch_size=len(targets), sync_dist=True)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test")

    def generate(
        self,
        tokens: list[int],
        count: int,
        temperature: float,
        context: int,
        stop: Collection[int] = (),
        empty_target: Sequence[int] = (),
    ) -> list[int]:
        """Writes the target for the source ``tokens``. The arguments are as in ``generate_from_source``."""
        return generate_from_source(self, tokens, count, temperature, context, stop, empty_target)
