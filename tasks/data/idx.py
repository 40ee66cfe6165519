"""Images in IDX files, the format of MNIST and its relatives."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch.utils.data import DataLoader

from ..batches import IGNORED
from .files import PREDICT_KEY, abbreviate, list_folder, locate, read_blocks
from .images.augmentation import Crop, Magnitude
from .images.files import images_to_predict
from .images.pixels import Images, Shape
from .images.preprocessing import Preprocessing
from .labelled import NUMBERS_AS_TEXT, Labelled
from .labels import Samples, content_digest
from .splits import Fraction

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "val": {"val", "valid", "validation"},
    "test": {"test", "t10k"},
}


def _is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _TYPES and 1 <= start[3] <= 4


def read_idx(key: str, path: Path) -> np.ndarray:
    """Returns the array in an IDX file, which may be compressed. ``key`` names the file in error messages."""
    raw = b"".join(read_blocks(key, path, 1 << 24))
    if not _is_idx(raw) or len(raw) < 4 + 4 * raw[3]:
        raise ValueError(f"{key}: {path} is not an IDX file: it starts with {raw[:16]!r}. Download it again.")
    dtype, shape = np.dtype(_TYPES[raw[2]]), np.frombuffer(raw, ">u4", raw[3], 4).tolist()
    start, size = 4 + 4 * len(shape), math.prod(shape) * dtype.itemsize
    if not size or len(raw) - start != size:
        raise ValueError(
            f"{key}: {path} declares the shape {shape}, which is {size} bytes, and holds {len(raw) - start}. "
            "It is empty, cut short or damaged. Download it again."
        )
    return np.frombuffer(raw, dtype, offset=start).reshape(shape)


def _read_images(key: str, path: Path) -> np.ndarray:
    """The images of an IDX file, in the shape (count, channels, height, width)."""
    images = read_idx(key, path)
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3):
        images = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
    if images.ndim != 4 or images.shape[1] not in (1, 3) or images.dtype != np.uint8:
        raise ValueError(
            f"{key}: {path} holds {images.dtype.name} of shape {list(images.shape)}, not images. Name a file "
            "of unsigned bytes in the shape [count, rows, columns], or with 3 channels as well."
        )
    return images


def _find(key: str, folder: Path, words: set[str], also: set[str] | None = None) -> Path | None:
    """The one IDX file in ``folder`` whose name has all of ``words`` and any of ``also``."""
    found: dict[frozenset[str], Path] = {}
    for entry in list_folder(folder):
        own = _words(entry)
        if words <= own and (also is None or also & own):
            # Some archives unpack each file into a folder of the same name.
            for file in list_folder(entry) if entry.is_dir() else [entry]:
                if file.is_file() and _words(file) == own and _is_idx_file(key, file):
                    found.setdefault(frozenset(own), file)
    if len(found) > 1:
        names = abbreviate([file.name for file in found.values()])
        raise ValueError(f"{key}: {folder} holds several data sets: {names}. Name one file of images.")
    return next(iter(found.values()), None)


def _words(path: Path) -> set[str]:
    """The words of a file's name, without those that only give its format."""
    words = re.split(r"[-_. ]+", path.name.casefold())
    return {word for word in words if not re.fullmatch(r"idx\d?|ubyte|gz|bz2|xz|zst", word)}


def _is_idx_file(key: str, path: Path) -> bool:
    """Whether the file is an IDX file, or is named like one, so that a damaged one is reported."""
    if re.search(r"(ubyte|idx\d?)(\.gz)?$", path.name.casefold()):
        return True
    return _is_idx(next(read_blocks(key, path, 4), b""))


class Idx(Labelled):
    """A datamodule of images in IDX files. A batch is ``(images, targets)``, by default from 0 to 1.

    Args:
        path: A folder with ``train-images`` and ``train-labels`` files, and optionally ``t10k`` or ``test``
            ones. It may also be one file of images, with its labels beside it.
        labels: The names of the classes 0, 1, 2 and so on. By default the numbers are the names.
        flip: Whether to flip half the training images horizontally.
        shift: The most pixels by which a training image is shifted at random.
        drop_last: Whether to drop an epoch's last batch if it is incomplete.
        crop: Whether to train on random resized crops, and evaluate on a centre crop. A number is the
            smallest share of an image's area that a crop covers, and True is 0.08.
        rand_augment: RandAugment's magnitude from 1 to 29, for two operations on each image. True is 9.
        processor: The name or folder of a Hugging Face image processor, which then gives the model's inputs.

    The other arguments are described in ``Splits`` and ``Labelled``.
    """

    @validate_call(config=NUMBERS_AS_TEXT)
    def __init__(
        self,
        path: Path,
        batch_size: PositiveInt = 128,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.0,
        val_path: Path | None = None,
        test_path: Path | None = None,
        split_seed: int = 0,
        labels: list[str] | None = None,
        flip: bool = False,
        shift: NonNegativeInt = 0,
        drop_last: bool = False,
        num_workers: NonNegativeInt | None = None,
        crop: Crop = False,
        rand_augment: Magnitude = False,
        processor: str | None = None,
    ) -> None:
        paths, fractions = (path, val_path, test_path), (val_fraction, test_fraction)
        super().__init__(paths, fractions, batch_size, num_workers, labels, split_seed, case_sensitive=True)
        self.flip, self.shift, self.drop_last = flip, shift, drop_last
        self.numbers_are_indices = labels is not None
        self.channels: int | None = None
        self.image_size: list[int] | None = None
        self.input_shape: Shape | None = None
        self.image_processor: Any = None
        self._preprocessing_options = crop, rand_augment, processor

    def parts_in(self, path: Path) -> dict[str, Path]:
        if not path.is_dir():
            return {"train": path}
        found = {part: _find("data.path", path, {"images"}, words) for part, words in _SPLIT_WORDS.items()}
        return {"train": path} | {part: file for part, file in found.items() if file}

    def read(self, key: str, path: Path) -> Samples:
        if path.is_dir():
            part = {"data.val_path": "val", "data.test_path": "test"}.get(key, "train")
            found = _find(key, path, {"images"}, _SPLIT_WORDS[part])
            # A folder's only file of images serves any split, unless its name says that it is another one.
            only = None if found else _find(key, path, {"images"})
            if only and not any(_words(only) & words for words in _SPLIT_WORDS.values()):
                found = only
            if not found:
                names = [entry.name for entry in list_folder(path)]
                raise FileNotFoundError(
                    f"{key}: {path} has no file like {part}-images-idx3-ubyte.gz. It holds "
                    f"{abbreviate(names) or 'nothing'}. Name another folder."
                )
            path = found
        images = self._images(key, path)
        folder = path.parent.parent if _words(path.parent) == _words(path) else path.parent
        if not (label_file := _find(key, folder, _words(path) - {"images"} | {"labels"})):
            raise FileNotFoundError(
                f"{key}: {path} has no labels beside it. Add a file of the same name, "
                "but with labels in place of images."
            )
        numbers = read_idx(key, label_file)
        if numbers.shape != (len(images),) or numbers.dtype.kind == "f":
            raise ValueError(
                f"{key}: {label_file} holds {numbers.dtype.name} of shape {list(numbers.shape)}, but "
                f"{path.name} needs {len(images)} whole numbers. Use two files that belong together."
            )
        digests = [content_digest(image) for image in images]
        return Samples(
            key, images, self._label_names(label_file, numbers), digests, lambda i: f"{path}, image {i}"
        )

    def _label_names(self, path: Path, numbers: np.ndarray) -> list[str]:
        if not (self.numbers_are_indices and self.labels):
            return [str(number) for number in numbers.tolist()]
        if numbers.min() < 0 or numbers.max() >= len(self.labels):
            raise ValueError(
                f"data.labels: it names the numbers 0 to {len(self.labels) - 1}, but {path} has "
                f"{numbers.min()} to {numbers.max()}. List a name for each number from 0, or set it to null."
            )
        return [self.labels[number] for number in numbers.tolist()]

    def _images(self, key: str, path: Path) -> np.ndarray:
        images = _read_images(key, path)
        self._set_image_shape(f"{key}: {path}", images.shape[1], list(images.shape[2:]))
        return images

    def _set_image_shape(self, source: str, channels: int, image_size: list[int]) -> None:
        if self.channels is not None and (self.channels, self.image_size) != (channels, image_size):
            raise ValueError(
                f"{source} has images of {image_size} with {channels} channel(s), but the others are "
                f"{self.image_size} with {self.channels}. Use images of one size."
            )
        if self.channels is None:
            self.preprocessing = Preprocessing(
                None, (image_size[0], image_size[1]), *self._preprocessing_options
            )
            self.input_shape = self.preprocessing.input_shape(channels)
            self.image_processor = self.preprocessing.processor
        self.channels, self.image_size = channels, image_size

    def dataset(self, inputs: Any, indices: Sequence[int], targets: Sequence[int], training: bool) -> Images:
        flip, shift = (self.flip, self.shift) if training else (False, 0)
        return Images(inputs, indices, targets, flip, shift, self.preprocessing, training)

    def predict_files(self, path: Path) -> tuple[list[str], DataLoader]:
        """Returns the names of the images in an IDX file, an image file or a folder, and a loader of them."""
        if self.channels is None:
            self.setup("fit")
        assert self.channels and self.image_size
        path = locate(PREDICT_KEY, path)
        if path.is_file() and _is_idx_file(PREDICT_KEY, path):
            pixels = self._images(PREDICT_KEY, path)
            names = [f"{path.name}[{index}]" for index in range(len(pixels))]
            return names, self.loader(self.dataset(pixels, range(len(names)), [IGNORED] * len(names), False))
        names, images = images_to_predict(path, self.channels, self.preprocessing)
        return names, self.loader(images)

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "channels": self.channels,
            "image_size": self.image_size,
            "numbers_are_indices": self.numbers_are_indices,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.numbers_are_indices = state_dict.get("numbers_are_indices", self.numbers_are_indices)
        if state_dict.get("channels"):
            self._set_image_shape(
                "data.path: the saved run", state_dict["channels"], list(state_dict["image_size"])
            )
