"""Image models from timm, by name."""

import difflib
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt, validate_call
from torch import Tensor, nn

from ..extras import require


@dataclass
class _Normalize:
    """A hook, and not a wrapping module, so that the weights keep timm's names."""

    mean: list[float]
    std: list[float]

    def __call__(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        images = args[0]
        mean, std = (images.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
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
    """With ``normalize``, the model takes pixels from 0 to 1 and scales them as its pretraining did."""
    timm = require("timm", "model._target_")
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
        statistics = (list(model.pretrained_cfg[key]) for key in ("mean", "std"))
        mean, std = (each if len(each) == channels else [sum(each) / len(each)] for each in statistics)
        model.register_forward_pre_hook(_Normalize(mean, std))
    model.made_for = "classification"
    return model.train()
