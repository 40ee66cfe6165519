"""Random resized crops and RandAugment, from kornia. They draw from torch's global generator only."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, StrictBool

from ...extras import require

Crop = StrictBool | Annotated[float, Field(gt=0, le=1)]
"""``data.crop``: the smallest share of an image's area that a crop covers. True is 0.08."""
Magnitude = StrictBool | Annotated[int, Field(ge=0, lt=30)]
"""``data.rand_augment``: RandAugment's magnitude, out of 30. True is 9."""

_SMALLEST_AREA = 0.08
_MAGNITUDE = 9
_OPERATIONS = 2


class Augmentation:
    """Changes one uint8 image of shape (channels, height, width) at random.

    Args:
        size: The height and width of a crop.
        crop: See ``Crop``. False takes no crop.
        rand_augment: See ``Magnitude``. False or 0 applies no RandAugment.
    """

    def __init__(self, size: tuple[int, int], crop: float, rand_augment: int) -> None:
        kornia = require("kornia.augmentation", "data.crop" if crop else "data.rand_augment")
        self.steps = []
        if crop:
            area = (_SMALLEST_AREA if crop is True else crop, 1.0)
            self.steps.append(kornia.RandomResizedCrop(size, area, align_corners=False))
        if rand_augment:
            magnitude = _MAGNITUDE if rand_augment is True else rand_augment
            policy = _policy(magnitude / 30)
            self.steps.append(kornia.auto.RandAugment(_OPERATIONS, magnitude, policy, "skip"))

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> np.ndarray:
        # The colour operations need three channels, and they leave a grey image grey.
        batch = (torch.from_numpy(image.astype(np.float32)) / 255).expand(1, 3, -1, -1).contiguous()
        for step in self.steps:
            batch = step(batch).clamp(0, 1)
        return (batch[0, : len(image)] * 255).round().byte().numpy()


def _policy(strength: float) -> list[list[tuple[Any, ...]]]:
    """RandAugment's operations, each of which changes an image more as ``strength`` goes from 0 to 1.

    In kornia's own policy the colour operations are weakest in the middle of the scale, and solarizing at its
    end. A range of one value sets an operation's strength whatever the magnitude.
    """
    ranges = [
        ("auto_contrast", 0, 1),
        ("equalize", 0, 1),
        ("posterize", 4.0, 8.0),
        ("rotate", -30.0, 30.0),
        ("shear_x", -0.3, 0.3),
        ("shear_y", -0.3, 0.3),
        ("translate_x", -0.45, 0.45),
        ("translate_y", -0.45, 0.45),
        ("solarize", 1 - strength, 1 - strength),
    ]
    # kornia adds its brightness to each pixel, where the other factors multiply.
    for name, most in {"color": 0.9, "contrast": 0.9, "sharpness": 0.9, "brightness": 0.45}.items():
        ranges += [(name, factor, factor) for factor in (1 - most * strength, 1 + most * strength)]
    return [[operation] for operation in ranges]
