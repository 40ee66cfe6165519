"""Decodes image files into arrays, and makes datasets of such arrays."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...extras import require
from ..cache import MappedFile

Shape = tuple[int, int, int]
"""Channels, height and width."""

# Pillow reads more formats, but runs other programs for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|p[pgb]m|avif|hei[cf])$", re.IGNORECASE)


class BrokenImage(ValueError):
    """The file is meant to be an image, but cannot be decoded."""


def is_image(key: str, path: Path) -> bool:
    """Whether the file is meant to be an image. It is opened only if its suffix does not say so."""
    try:
        return bool(_SUFFIXES.search(path.name)) or decode_image(key, path, 1) is not None
    except BrokenImage:
        return True


def as_array(image: Any) -> np.ndarray:
    """Returns a Pillow image as a uint8 array of shape (channels, height, width)."""
    return np.ascontiguousarray(np.atleast_3d(image).transpose(2, 0, 1))


def as_fractions(image: np.ndarray) -> Tensor:
    """Returns uint8 pixels as fp32 ones from 0 to 1."""
    return torch.from_numpy(image.astype(np.float32, order="C") / np.float32(255))


def decode_image(key: str, path: Path, channels: int) -> Any:
    """Decodes an image as a viewer would show it.

    Args:
        key: The config key that names the file, for error messages.
        path: The file.
        channels: 1 for greyscale, or 3 for RGB.

    Returns:
        A Pillow image, or None if neither the file's suffix nor its content is that of an image.

    Raises:
        BrokenImage: If it is an image that cannot be decoded.
    """
    pillow, operations = require("PIL.Image", key), require("PIL.ImageOps", key)
    pillow.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path, formats=[name for name in _FORMATS if name in pillow.OPEN]) as file:
                image = _as_opaque_8_bit(pillow, operations.exif_transpose(file))
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if not isinstance(error, pillow.UnidentifiedImageError):
            raise BrokenImage(f"{path} ({error})") from error
        if _SUFFIXES.search(path.name):
            raise BrokenImage(f"{path} (not {', '.join(_FORMATS)} inside)") from error
        return None


def _as_opaque_8_bit(pillow: Any, image: Any) -> Any:
    """Pillow's own conversion clips 16-bit values to white, and drops the alpha channel without blending."""
    if image.mode.startswith(("I", "F")):
        values, top = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values lie outside 0 to {top}")
        return pillow.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@dataclass
class MappedImages:
    """Images of one shape, stored consecutively in a memory-mapped file."""

    mapped: MappedFile
    shape: Shape

    def __getitem__(self, index: int) -> np.ndarray:
        size = math.prod(self.shape)
        return self.mapped.read(np.dtype(np.uint8), index * size, (index + 1) * size).reshape(self.shape)


class MappedImagesOfAnyShape:
    """Images that have the given ``shapes``, stored consecutively in a memory-mapped file."""

    def __init__(self, mapped: MappedFile, shapes: Sequence[Sequence[int]]) -> None:
        self.mapped, self.shapes = mapped, np.array(shapes, np.int64).reshape(-1, 3)
        self.starts = np.concatenate([[0], self.shapes.prod(1).cumsum()])

    def __getitem__(self, index: int) -> np.ndarray:
        start, stop = self.starts[index : index + 2].tolist()
        return self.mapped.read(np.dtype(np.uint8), start, stop).reshape(self.shapes[index])


class Images(Dataset):
    """A dataset of ``(image, target)`` pairs, with fp32 pixels.

    Args:
        pixels: uint8 images of shape (channels, height, width), by index.
        indices: Which of them are in the dataset.
        targets: The class index for each of ``indices``.
        flip: Whether to flip an image horizontally half the time.
        shift: The most pixels by which an image is shifted at random. Its edge fills the gap.
        preprocessing: A ``Preprocessing``, which acts after those. Without one, pixels go from 0 to 1.
        training: Whether that preprocesses for training.
    """

    def __init__(
        self,
        pixels: Any,
        indices: Sequence[int],
        targets: Sequence[int],
        flip: bool = False,
        shift: int = 0,
        preprocessing: Any = None,
        training: bool = False,
    ) -> None:
        self.pixels, self.indices, self.targets = pixels, np.asarray(indices), np.asarray(targets)
        self.flip, self.shift, self.preprocessing, self.training = flip, shift, preprocessing, training

    @property
    def is_augmented(self) -> bool:
        """Whether reading a sample draws random numbers."""
        return (
            self.flip
            or self.shift > 0
            or bool(self.training and getattr(self.preprocessing, "augment", None))
        )

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.pixels[int(self.indices[index])]
        if self.flip or self.shift:
            mirror, down, right = torch.rand(3).tolist()
            if self.flip and mirror < 0.5:
                image = image[:, :, ::-1]
            if self.shift:
                for axis, draw in ((1, down), (2, right)):
                    offset = int(draw * (2 * self.shift + 1)) - self.shift
                    image = image.take(np.arange(offset, offset + image.shape[axis]), axis, mode="clip")
        convert = as_fractions
        if self.preprocessing is not None:
            convert = self.preprocessing.for_training if self.training else self.preprocessing.for_evaluation
        return convert(image), int(self.targets[index])
