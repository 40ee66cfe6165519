"""Image files as arrays of one size, and datasets of such arrays."""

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
from .cache import Mapped
from .files import PREDICT_KEY, locate, some, walk

log = logging.getLogger(__name__)

Shape = tuple[int, int, int]
"""Channels, rows and columns."""

# Pillow reads more formats, but runs other programs for some.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .heic .heif"


class BrokenImage(ValueError):
    pass


def read_image(key: str, path: Path, shape: Shape) -> np.ndarray | None:
    """Bytes of ``shape``, or None if neither the name nor the content is an image's."""
    pillow, operations = require("PIL.Image", key), require("PIL.ImageOps", key)
    pillow.init()
    channels, rows, columns = shape
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pillow.DecompressionBombWarning)
            with pillow.open(path, formats=[name for name in _FORMATS if name in pillow.OPEN]) as file:
                image = _flattened(pillow, operations.exif_transpose(file))
        image = image.convert("L" if channels == 1 else "RGB").resize((columns, rows), pillow.BICUBIC)
    except Exception as error:  # Pillow's decoders raise errors of many kinds.
        if not isinstance(error, pillow.UnidentifiedImageError):
            raise BrokenImage(f"{path} ({error})") from error
        if path.suffix.casefold() in _SUFFIXES.split():
            raise BrokenImage(f"{path} (not {', '.join(_FORMATS)} inside)") from error
        return None
    return np.ascontiguousarray(np.asarray(image).reshape(rows, columns, channels).transpose(2, 0, 1))


def _flattened(pillow: Any, image: Any) -> Any:
    """Pillow's own conversion clips 16 bits to white, and shows whatever lies under transparency."""
    if image.mode.startswith(("I", "F")):
        values, top = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values lie outside 0 to {top}")
        return pillow.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        return pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@dataclass
class Stored:
    """Images of one shape, end to end in a mapped file."""

    mapped: Mapped
    shape: Shape

    def __getitem__(self, index: int) -> np.ndarray:
        size = math.prod(self.shape)
        return self.mapped.read(np.dtype(np.uint8), index * size, (index + 1) * size).reshape(self.shape)


class Images(Dataset):
    """Pixels from 0 to 1, mirrored half the time if ``flip``, and moved by up to ``shift`` pixels."""

    def __init__(
        self, pixels: Any, indices: Sequence[int], targets: Sequence[int], flip: bool = False, shift: int = 0
    ) -> None:
        self.pixels, self.indices, self.targets = pixels, np.asarray(indices), np.asarray(targets)
        self.flip, self.shift = flip, shift

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.pixels[int(self.indices[index])]
        if self.flip or self.shift:
            mirror, down, right = torch.rand(3).tolist()
            if self.flip and mirror < 0.5:
                image = image[:, :, ::-1]
            for axis, draw in ((1, down), (2, right)) if self.shift else ():
                offset = int(draw * (2 * self.shift + 1)) - self.shift
                image = image.take(np.arange(offset, offset + image.shape[axis]), axis, mode="clip")
        return torch.from_numpy(image.astype(np.float32, order="C") / np.float32(255)), int(
            self.targets[index]
        )


def images_to_predict(path: Path, shape: Shape) -> tuple[list[str], Images]:
    path = locate(PREDICT_KEY, path)
    found, stray = {}, []
    for file in walk(PREDICT_KEY, path):
        name = file.name if file == path else file.relative_to(path).as_posix()
        try:
            image = read_image(PREDICT_KEY, file, shape)
        except BrokenImage as error:
            raise ValueError(f"{PREDICT_KEY}: cannot read {error}. Replace or remove it.") from error
        if image is None:
            stray.append(name)
        else:
            found[name] = image
    if not found:
        raise ValueError(f"{PREDICT_KEY}: {path} holds no image. Name an image, or a folder of them.")
    if stray:
        log.warning(f"{PREDICT_KEY}: skipped {len(stray)} file(s) that are not images: {some(stray)}.")
    return list(found), Images(list(found.values()), range(len(found)), [IGNORED] * len(found))
