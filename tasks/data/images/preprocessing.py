"""Turns a decoded image into a model's input, for training or for evaluation."""

from typing import Any

import numpy as np
from torch import Tensor

from ...extras import require
from .augmentation import Augmentation
from .pixels import Shape, as_array, as_fractions
from .processor import load_processor, mode_of

# ImageNet's convention: the middle 224 pixels of 256.
_CENTRE = 0.875
# How much larger than the model's input the image is that training crops from.
_HEADROOM = 1.5


class Preprocessing:
    """The size, the augmentation and the pixel values of a datamodule's images.

    Training reads ``reduce(image)``, which can be cached. With a crop or a processor, evaluation reads the
    whole image, as an exported model's users will. Images are uint8, of shape (channels, height, width).

    Args:
        size: The height and width of the model's input. None is the processor's, or else ``default_size``.
        default_size: See ``size``.
        crop: As for ``Augmentation``. Evaluation then takes a centre crop, unless there is a processor.
        rand_augment: As for ``Augmentation``.
        processor: The name or folder of a Hugging Face image processor. Without one, pixels go from 0 to 1.
    """

    def __init__(
        self,
        size: tuple[int, int] | None,
        default_size: tuple[int, int],
        crop: float = False,
        rand_augment: int = False,
        processor: str | None = None,
    ) -> None:
        self.processor, self.size = None, size or default_size
        if processor is not None:
            self.processor, self.size = load_processor(processor, size)
        self.crop = bool(crop)
        self.augment = Augmentation(self.size, crop, rand_augment) if crop or rand_augment else None
        self.keeps_proportions = self.crop or processor is not None

    def input_shape(self, channels: int) -> Shape:
        """Returns the shape of the model's input, for images that have ``channels``."""
        return (channels if self.processor is None else len(mode_of(self.processor)), *self.size)

    def reduce(self, image: Any) -> np.ndarray:
        """Returns a Pillow image at the size that training starts from."""
        if not self.keeps_proportions:
            return as_array(_resized(image, self.size[::-1]))
        scale = min(1, _HEADROOM * max(self.size) / min(image.size))
        return as_array(_resized(image, [round(scale * length) for length in image.size]))

    def for_training(self, image: np.ndarray) -> Tensor:
        """Returns the model's input for a reduced image, with augmentation."""
        if self.augment is not None:
            image = self.augment(image)
        if self.processor is None:
            return as_fractions(image)
        return self._process(image, **({"do_resize": False, "do_center_crop": False} if self.crop else {}))

    def for_evaluation(self, image: np.ndarray) -> Tensor:
        """Returns the model's input for an image."""
        if self.processor is not None:
            return self._process(image)
        if self.crop:
            (rows, columns), (height, width) = self.size, image.shape[1:]
            scale = _CENTRE * min(height / rows, width / columns)
            left, top = (width - scale * columns) / 2, (height - scale * rows) / 2
            box = (left, top, width - left, height - top)
            image = as_array(_resized(_as_pillow(image), (columns, rows), box))
        return as_fractions(image)

    def _process(self, image: np.ndarray, **options: bool) -> Tensor:
        assert self.processor is not None
        picture = _as_pillow(image).convert(mode_of(self.processor))
        return self.processor(picture, return_tensors="pt", **options)["pixel_values"][0].float()


def _as_pillow(image: np.ndarray) -> Any:
    pillow = require("PIL.Image", "data")
    return pillow.fromarray(image[0] if len(image) == 1 else image.transpose(1, 2, 0))


def _resized(image: Any, size: Any, box: tuple[float, ...] | None = None) -> Any:
    return image.resize(tuple(size), require("PIL.Image", "data").BICUBIC, box)
