"""Models on which a check can run in place of the real one, which may be huge or have no weights yet."""

import copy
import math
from typing import Any

import torch
from torch import nn

_SMALL_VOCABULARY = 256
_SMALL_MLP = 32
_MLP_SIZES = ("intermediate_size", "intermediate_size_mlp", "ffn_dim", "n_inner")


class Unsupported(Exception):
    """The model cannot take a shortcut. The message gives the reason, as a clause about the model."""


def has_values(model: nn.Module) -> bool:
    """Whether all weights are ordinary tensors in memory, and not sharded, quantized or yet to be loaded."""
    return all(type(weight) is nn.Parameter and not weight.is_meta for weight in model.parameters())


def is_fake(model: nn.Module) -> bool:
    """Whether the model was built from torch's fake tensors, as it is for an estimate of its memory."""
    return any(hasattr(weight, "fake_mode") for weight in model.parameters())


def sharing_weights(model: nn.Module) -> Any:
    """Returns a copy of the model in evaluation mode. Its config and its modules may be changed freely."""
    tensors = [*model.parameters(), *model.buffers()]
    return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors}).eval()


def without_layers(model: Any) -> Any:
    """Returns a transformers model of the same class with only what comes before and after the layers."""
    config = _with_small_vocabulary(model.config)
    config.get_text_config().num_hidden_layers = 0
    return _build(model, config)


def narrowed(model: Any) -> Any:
    """Returns a transformers model with the same kinds of layers, but few heads and small MLPs."""
    config = _with_small_vocabulary(model.config)
    text = config.get_text_config()
    for name, value in text.to_dict().items():
        if name.endswith(_MLP_SIZES) and isinstance(value, int) and value > _SMALL_MLP:
            setattr(text, name, _SMALL_MLP)
    # The size of a head stays the same, and so does the number of heads that share a key.
    names = [n for n in ("hidden_size", "num_attention_heads", "num_key_value_heads") if getattr(text, n, 0)]
    sizes = {name: getattr(text, name) for name in names}
    divisor = math.gcd(*sizes.values()) if "num_attention_heads" in sizes else 1
    for name, size in sizes.items():
        setattr(text, name, size // divisor)
    return _build(model, config)


def _with_small_vocabulary(config: Any) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for name, value in text.to_dict().items():
        if name.startswith("vocab_size") and isinstance(value, int):
            setattr(text, name, min(value, _SMALL_VOCABULARY))
    if getattr(text, "pad_token_id", None) is not None:
        text.pad_token_id = 0
    return config


def _build(model: Any, config: Any) -> Any:
    # A fixed seed makes all ranks reach the same verdict.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return type(model)(config).float().eval()
