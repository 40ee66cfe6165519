"""The names that version 0.1.0 had here. The datamodules use ``images``."""

from pathlib import Path

import numpy as np

from ..extras import require
from .images.pixels import BrokenImage, Images, MappedImages, Shape, as_array, decode_image

__all__ = ["BrokenImage", "Images", "Shape", "Stored", "read_image"]

Stored = MappedImages


def read_image(key: str, path: Path, shape: Shape) -> np.ndarray | None:
    """Returns what ``decode_image`` does, as a uint8 array that is resized to ``shape``."""
    image = decode_image(key, path, shape[0])
    return image and as_array(image.resize((shape[2], shape[1]), require("PIL.Image", key).BICUBIC))
