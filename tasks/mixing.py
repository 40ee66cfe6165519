"""Mixup and cutmix, from kornia: each image of a batch is blended with another, and so is its target."""

import os
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .extras import require


class Mixed(NamedTuple):
    """A mixed batch. Each sample has a ``share`` of another, whose target is in ``other_targets``."""

    inputs: Any
    targets: Tensor
    other_targets: Tensor
    share: Tensor

    def soft_targets(self, classes: int) -> Tensor:
        """Returns the blended targets, with a column for each class."""
        own, other = (
            each.float() if each.dim() == 2 else (each[:, None] == torch.arange(classes, device=each.device))
            for each in (self.targets, self.other_targets)
        )
        return own * (1 - self.share[:, None]) + other * self.share[:, None]


def mix(inputs: Any, targets: Tensor, mixup: float, cutmix: float, step: int) -> Mixed:
    """Applies mixup or cutmix. If both are on, each takes half the steps.

    The random numbers follow from the run's seed and the step alone, so that ranks which hold parts of one
    model mix their common batch alike, and a resumed run mixes as the whole run would.

    Args:
        inputs: Images of shape (batch, channels, height, width), or a mapping with them as ``pixel_values``.
        targets: Class indices, or a row for each sample.
        mixup: The α of the Beta(α, α) distribution of mixup's share. 0 is off.
        cutmix: The same for the share of the area that cutmix replaces.
        step: The optimizer step.
    """
    key = "task.mixup" if mixup else "task.cutmix"
    images = inputs.get("pixel_values") if isinstance(inputs, Mapping) else inputs
    if not isinstance(images, Tensor) or images.dim() != 4 or not images.is_floating_point():
        raise ValueError(f"{key} mixes images of shape (batch, channels, height, width). Set it to 0.")
    kornia = require("kornia.augmentation", key)
    draw = random.Random(f"{os.environ.get('PL_GLOBAL_SEED')} {step}")
    keys = ["input", "class"]
    if cutmix and (not mixup or draw.random() < 0.5):
        operation = kornia.RandomCutMixV2(beta=cutmix, data_keys=keys, use_correct_lambda=True)
    else:
        operation = kornia.RandomMixUpV2((draw.betavariate(mixup, mixup),) * 2, data_keys=keys)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(draw.getrandbits(63))
        # With positions as classes, kornia tells which sample each was mixed with.
        images, pairs = operation(images, torch.arange(len(images), device=images.device))
    _, others, share = pairs.reshape(-1, 3).unbind(1)
    if isinstance(operation, kornia.RandomCutMixV2):
        share = 1 - share
    inputs = {**inputs, "pixel_values": images} if isinstance(inputs, Mapping) else images
    return Mixed(inputs, targets, targets[others.long()], share.float())
