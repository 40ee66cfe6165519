"""Moves the padding of a batch of texts to the side that the model needs.

Models disagree. BERT reads the first position and GPT-2 counts positions from the left, so both need padding
on the right. XLNet reads the last position, so it needs padding on the left. The side that a tokenizer was
saved with is not reliable: decoders' tokenizers often pad on the left, for generation.
"""

import copy
import inspect
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from .batches import call_options, logits_of

log = logging.getLogger(__name__)

Side = Literal["left", "right"]

_PROBE_TOKENS = 8
_PROBE_PADDING = 5


def move_padding(inputs: Mapping[str, Any], side: Side) -> dict[str, Any]:
    """Rotates each row so that its padding is on one side. No value is read from the device.

    Args:
        inputs: A model's keyword arguments. Zeros at either end of a row of ``attention_mask`` mark padding.
        side: Where the padding should be.

    Returns:
        The same arguments, in which every tensor that has a value for each token is rotated alike. They are
        unchanged if there is no mask of shape (batch, tokens).
    """
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2:
        return dict(inputs)
    is_token = (mask != 0).int()
    # argmax finds the first token of each row.
    shifts = is_token.argmax(1) if side == "right" else -is_token.flip(1).argmax(1)
    rows = torch.arange(mask.shape[0], device=mask.device)[:, None]
    columns = (torch.arange(mask.shape[1], device=mask.device) + shifts[:, None]) % mask.shape[1]
    moved = dict(inputs)
    for name, value in inputs.items():
        is_other_input = name.startswith(("decoder_", "pixel_", "image_"))
        if isinstance(value, Tensor) and value.shape[:2] == mask.shape and not is_other_input:
            moved[name] = value[rows, columns]
    return moved


@dataclass
class _PaddingHook:
    """A forward pre-hook. Unlike a wrapping module, it leaves the weights' names as transformers has them."""

    side: Side
    add_position_ids: bool = False

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = list(inspect.signature(type(model).forward).parameters)[1 : 1 + len(args)]
        inputs = move_padding({**dict(zip(names, args, strict=True)), **kwargs}, self.side)
        mask = inputs.get("attention_mask")
        if self.add_position_ids and mask is not None and inputs.get("position_ids") is None:
            inputs["position_ids"] = (mask.long().cumsum(1) - 1).clamp(min=0)
        return tuple(inputs.pop(name) for name in names), inputs


def fit_padding(model: Any) -> None:
    """Makes a transformers text classifier give a padded text the logits that it gives the text alone.

    A short text is tried alone and with padding on each side. A forward pre-hook then moves the padding of
    every batch to a side that works, and ``model.padding_side`` names it. If none works, a warning says so.

    Args:
        model: Any module. One that is not a transformers model of text, or is fitted already, is left alone.
    """
    if getattr(model, "main_input_name", None) != "input_ids" or hasattr(model, "padding_side"):
        return
    name = type(model).__name__
    try:
        hooks = _working_hooks(model)
    except Exception as error:  # Models that need more inputs than tokens fail in many ways.
        log.warning(f"model: could not check which side {name} needs its padding on ({error}).")
        hooks = None
    if hooks == []:
        log.warning(
            f"model: {name} does not ignore padding on either side, so a text's result depends on the "
            "longest text in its batch. With data.batch_size=1 there is no padding."
        )
    model.padding_side = hooks[0].side if hooks else None
    # A model that takes padding on either side needs no hook.
    if hooks and not (_PaddingHook("right") in hooks and _PaddingHook("left") in hooks):
        model.register_forward_pre_hook(hooks[0], with_kwargs=True)


def _working_hooks(model: Any) -> list[_PaddingHook]:
    """The ways to pad that leave a text's logits unchanged, the preferred one first."""
    candidates = [_PaddingHook("right"), _PaddingHook("left")]
    if "position_ids" in inspect.signature(type(model).forward).parameters:
        candidates.insert(1, _PaddingHook("left", add_position_ids=True))
    # The copy shares the weights. Some models reconfigure themselves for good when they see a short input.
    probe = copy.deepcopy(model, {id(param): param for param in model.parameters()}).eval()
    text, pad = _probe_text(model)
    tokens = torch.tensor([text + [pad] * _PROBE_PADDING], device=model.device)
    padded = {"input_ids": tokens, "attention_mask": (tokens != pad).long()}
    alone = {name: value[:, : len(text)] for name, value in padded.items()}

    def logits(inputs: dict[str, Tensor]) -> Tensor:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return logits_of(probe, inputs, call_options(probe)).float()

    expected = logits(alone)
    tolerance = max(1e-3, 4 * torch.finfo(model.dtype).eps) * expected.abs().max()
    return [
        hook
        for hook in candidates
        if (logits(hook(probe, (), padded)[1]) - expected).abs().max() <= tolerance
    ]


def _probe_text(model: Any) -> tuple[list[int], int]:
    """The tokens of a made-up text, and the padding token."""
    config = model.config.get_text_config()
    pad, end = getattr(config, "pad_token_id", None) or 0, getattr(config, "eos_token_id", None)
    size = model.get_input_embeddings().weight.shape[0]
    # Special tokens are at the ends of a vocabulary.
    words = [
        token for token in range(size // 2, min(size, size // 2 + _PROBE_TOKENS)) if token not in (pad, end)
    ]
    text = [words[index % len(words)] for index in range(_PROBE_TOKENS)]
    # BART and T5 classify at the end token, and fail without one.
    if isinstance(end, int) and end != pad and end < size:
        text.append(end)
    return text, pad
