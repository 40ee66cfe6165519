"""Images that are decoded from their files as they are read."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ...batches import IGNORED
from ..files import PREDICT_KEY, abbreviate, locate, walk
from .pixels import BrokenImage, Images, as_array, decode_image, is_image
from .preprocessing import Preprocessing

log = logging.getLogger(__name__)


@dataclass
class ImageFiles:
    """The uint8 images in ``folder``, by their index in ``names``.

    Attributes:
        key: The config key that names the folder, for messages.
        folder: The folder.
        names: Each image's path inside it.
        channels: 1 for greyscale, or 3 for RGB.
        convert: Makes the array from a Pillow image.
    """

    key: str
    folder: Path
    names: list[str]
    channels: int
    convert: Callable[[Any], np.ndarray] = as_array

    def __getitem__(self, index: int) -> np.ndarray:
        path = self.folder / self.names[index]
        try:
            image = decode_image(self.key, path, self.channels)
            if image is None:
                raise BrokenImage(f"{path} (no longer an image)")
        except BrokenImage as error:
            fix = "" if self.key == PREDICT_KEY else ", or set data.skip_broken=true"
            raise BrokenImage(f"{self.key}: cannot read {error}. Replace it{fix}.") from error
        return self.convert(image)


class SkippingImages(Images):
    """Puts the next image in the place of one that cannot be decoded, so that the batch keeps its size.

    In evaluation the target of such a sample is ignored, so that no image counts twice.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._reported: set[int] = set()

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        for step in range(len(self)):
            at = (index + step) % len(self) if step else index
            try:
                image, target = super().__getitem__(at)
                return image, IGNORED if step and not self.training else target
            except BrokenImage as error:
                if at not in self._reported:
                    self._reported.add(at)
                    log.warning(f"{self.pixels.key}: skipped the broken image {error.__cause__}.")
        raise ValueError(f"{self.pixels.key}: none of the {len(self)} images of a split can be read.")


def images_to_predict(path: Path, channels: int, preprocessing: Preprocessing) -> tuple[list[str], Images]:
    """Returns the names of the images in the file or folder ``path``, and a dataset of them."""
    path = locate(PREDICT_KEY, path)
    folder = path if path.is_dir() else path.parent
    names: list[str] = []
    others: list[str] = []
    for file in walk(PREDICT_KEY, path):
        (names if is_image(PREDICT_KEY, file) else others).append(file.relative_to(folder).as_posix())
    if not names:
        raise ValueError(f"{PREDICT_KEY}: {path} holds no image. Name an image, or a folder of them.")
    if others:
        log.warning(
            f"{PREDICT_KEY}: skipped {len(others)} file(s) that are not images: {abbreviate(others)}."
        )
    convert = as_array if preprocessing.keeps_proportions else preprocessing.reduce
    files = ImageFiles(PREDICT_KEY, folder, names, channels, convert)
    return names, Images(files, range(len(names)), [IGNORED] * len(names), preprocessing=preprocessing)
