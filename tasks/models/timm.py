"""Image models from timm, by name."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from ..extras import require


@dataclass
class _Normalize:
    """A forward pre-hook. Unlike a wrapping module, it leaves the weights' names as timm has them."""

    mean: list[float]
    std: list[float]

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        images = args[0]
        # Filled on the device, because a copy from a Python list makes the host wait for a GPU.
        mean = torch.stack([images.new_full((1, 1), value) for value in self.mean])
        std = torch.stack([images.new_full((1, 1), value) for value in self.std])
        return ((images - mean) / std, *args[1:])


@validate_call
def classifier(
    name: str,
    num_classes: PositiveInt,
    channels: PositiveInt = 3,
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
    pretrained: bool = True,
    normalize: bool = True,
    options: dict[str, Any] | None = None,
) -> nn.Module:
    """Builds an image classifier with ``timm.create_model``.

    Args:
        name: The model's name in timm, such as ``resnet18.a1_in1k``.
        num_classes: The number of logits. The head is replaced if the pretrained one has another size.
        channels: The images' number of channels.
        image_size: The side of a square image, or (height, width). Only fixed-size models use it.
        pretrained: Whether to load pretrained weights.
        normalize: Whether the model takes pixels from 0 to 1 and normalizes them as in its pretraining.
        options: More keyword arguments for ``timm.create_model``.

    Returns:
        The model, in training mode.
    """
    timm = require("timm", "model=timm")
    name = name.removeprefix("timm/")
    if ":" not in name and not timm.is_model(name):
        near = difflib.get_close_matches(name.casefold(), timm.list_models(), n=3)
        hint = f"Did you mean {' or '.join(near)}?" if near else "timm.list_models() gives the names."
        raise ValueError(f"model.name: timm has no model {name}. {hint}")
    options = dict(options or {})
    try:
        known = None if ":" in name else timm.models.get_pretrained_cfg(name)
        if image_size and known and known.fixed_input_size:
            options.setdefault("img_size", image_size)
        model = timm.create_model(name, pretrained, num_classes=num_classes, in_chans=channels, **options)
    except TypeError as error:
        raise ValueError(f"model.options: {name} does not take {options}: {error}.") from error
    except (OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise ValueError(
            f"model.name: {name} could not be loaded: {cause}. Check the name, or set model.pretrained=false."
        ) from error
    if normalize:
        mean = _for_channels(model.pretrained_cfg["mean"], channels)
        std = _for_channels(model.pretrained_cfg["std"], channels)
        model.register_forward_pre_hook(_Normalize(mean, std))
    model.made_for = "classification"
    return model.train()


def _for_channels(values: Sequence[float], channels: int) -> list[float]:
    """The values if there is one for each channel, or else their mean."""
    return list(values) if len(values) == channels else [sum(values) / len(values)]
