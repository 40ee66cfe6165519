"""Decodes image files into arrays of one size, and makes datasets of such arrays."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..batches import IGNORED
from ..extras import require
from .cache import MappedFile
from .files import PREDICT_KEY, abbreviate, locate, walk

log = logging.getLogger(__name__)

Shape = tuple[int, int, int]
"""Channels, height and width."""

# Pillow reads more formats, but runs other programs for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif"


class BrokenImage(ValueError):
    """The file is meant to be an image, but cannot be decoded."""


def read_image(key: str, path: Path, shape: Shape) -> np.ndarray | None:
    """Decodes and resizes an image.

    Args:
        key: The config key that names the file, for error messages.
        path: The file.
        shape: The shape of the result.

    Returns:
        A uint8 array, or None if neither the file's suffix nor its content is that of an image.

    Raises:
        BrokenImage: If it is an image that cannot be decoded.
    """
    pillow, operations = require("PIL.Image", key), require("PIL.ImageOps", key)
    pillow.init()
    channels, rows, columns = shape
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path, formats=[name for name in _FORMATS if name in pillow.OPEN]) as file:
                image = _as_opaque_8_bit(pillow, operations.exif_transpose(file))
        image = image.convert("L" if channels == 1 else "RGB").resize((columns, rows), pillow.BICUBIC)
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if not isinstance(error, pillow.UnidentifiedImageError):
            raise BrokenImage(f"{path} ({error})") from error
        if path.suffix.casefold() in _SUFFIXES.split():
            raise BrokenImage(f"{path} (not {', '.join(_FORMATS)} inside)") from error
        return None
    return np.ascontiguousarray(np.asarray(image).reshape(rows, columns, channels).transpose(2, 0, 1))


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


class Images(Dataset):
    """A dataset of ``(image, target)`` pairs, with fp32 pixels from 0 to 1.

    Args:
        pixels: uint8 images of shape (channels, height, width), by index.
        indices: Which of them are in the dataset.
        targets: The class index for each of ``indices``.
        flip: Whether to flip an image horizontally half the time.
        shift: The most pixels by which an image is shifted at random. Its edge fills the gap.
    """

    def __init__(
        self, pixels: Any, indices: Sequence[int], targets: Sequence[int], flip: bool = False, shift: int = 0
    ) -> None:
        self.pixels, self.indices, self.targets = pixels, np.asarray(indices), np.asarray(targets)
        self.flip, self.shift = flip, shift

    @property
    def is_augmented(self) -> bool:
        """Whether reading a sample draws random numbers."""
        return self.flip or self.shift > 0

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.pixels[int(self.indices[index])]
        if self.is_augmented:
            mirror, down, right = torch.rand(3).tolist()
            if self.flip and mirror < 0.5:
                image = image[:, :, ::-1]
            if self.shift:
                for axis, draw in ((1, down), (2, right)):
                    offset = int(draw * (2 * self.shift + 1)) - self.shift
                    image = image.take(np.arange(offset, offset + image.shape[axis]), axis, mode="clip")
        scaled = image.astype(np.float32, order="C") / np.float32(255)
        return torch.from_numpy(scaled), int(self.targets[index])


def images_to_predict(path: Path, shape: Shape) -> tuple[list[str], Images]:
    """Returns the names of the images in the file or folder ``path``, and a dataset of them in ``shape``."""
    path = locate(PREDICT_KEY, path)
    found, not_images = {}, []
    for file in walk(PREDICT_KEY, path):
        name = file.name if file == path else file.relative_to(path).as_posix()
        try:
            image = read_image(PREDICT_KEY, file, shape)
        except BrokenImage as error:
            raise ValueError(f"{PREDICT_KEY}: cannot read {error}. Replace or remove it.") from error
        if image is None:
            not_images.append(name)
        else:
            found[name] = image
    if not found:
        raise ValueError(f"{PREDICT_KEY}: {path} holds no image. Name an image, or a folder of them.")
    if not_images:
        log.warning(
            f"{PREDICT_KEY}: skipped {len(not_images)} file(s) that are not images: {abbreviate(not_images)}."
        )
    return list(found), Images(list(found.values()), range(len(found)), [IGNORED] * len(found))
