"""Images in one folder for each label."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Annotated, Any, NamedTuple

from pydantic import AfterValidator, NonNegativeInt, PositiveInt, validate_call
from torch.utils.data import DataLoader

from ..extras import require
from .cache import Metadata, cached
from .files import abbreviate, list_folder, walk
from .images.augmentation import Crop, Magnitude
from .images.files import ImageFiles, SkippingImages, images_to_predict
from .images.pixels import (
    BrokenImage,
    Images,
    MappedImages,
    MappedImagesOfAnyShape,
    Shape,
    decode_image,
    is_image,
)
from .images.preprocessing import Preprocessing
from .labelled import NUMBERS_AS_TEXT, Labelled
from .labels import Samples, content_digest
from .splits import Fraction

log = logging.getLogger(__name__)

_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}


def _grey_or_colour(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError("it should be 1 for grey or 3 for colour")
    return channels


def _list(key: str, folder: Path, files: list[Path]) -> Metadata:
    """Sorts the names of a folder's ``files`` into images and those that are skipped."""
    found: Metadata = {"images": [], "not_images": [], "unlabelled": [], "broken": []}
    depth = len(folder.parts)
    for file in files:
        parts = file.parts[depth:]
        kind = "images" if len(parts) > 1 else "unlabelled"
        found[kind if is_image(key, file) else "not_images"].append("/".join(parts))
    return found


class _Pixels(NamedTuple):
    """A folder's images by index, as training and as evaluation read them."""

    training: Any
    evaluation: Any


class ImageFolder(Labelled):
    """A datamodule of image files. A batch is ``(images, targets)``, by default with pixels from 0 to 1.

    Args:
        path: A folder that has ``LABEL/...``, or ``train/LABEL/...`` with ``val`` and ``test`` beside it.
        image_size: The size that images are resized to: the side of a square, or (height, width). None is the
            processor's size, or else 64.
        channels: 1 for greyscale, or 3 for RGB.
        flip: Whether to flip half the training images horizontally.
        shift: The most pixels by which a training image is shifted at random.
        skip_broken: Whether to skip images that cannot be decoded, with a warning.
        drop_last: Whether to drop an epoch's last batch if it is incomplete.
        cache_dir: Where the decoded images are cached. None is ``chain-trainer`` in the user's cache folder.
        crop: Whether to train on random resized crops, and evaluate on a centre crop. A number is the
            smallest share of an image's area that a crop covers, and True is 0.08.
        rand_augment: RandAugment's magnitude from 1 to 29, for two operations on each image. True is 9.
        processor: The name or folder of a Hugging Face image processor, which then gives the model's inputs.
        cache: Whether to decode every image before training, so that a broken one cannot stop a run halfway.
            If not, images are decoded as they are read, and are told apart by their names.

    The other arguments are described in ``Splits`` and ``Labelled``.
    """

    @validate_call(config=NUMBERS_AS_TEXT)
    def __init__(
        self,
        path: Path,
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None,
        channels: Annotated[int, AfterValidator(_grey_or_colour)] = 3,
        batch_size: PositiveInt = 32,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.0,
        val_path: Path | None = None,
        test_path: Path | None = None,
        split_seed: int = 0,
        labels: list[str] | None = None,
        case_sensitive: bool = False,
        flip: bool = False,
        shift: NonNegativeInt = 0,
        skip_broken: bool = False,
        drop_last: bool = False,
        cache_dir: Path | None = None,
        num_workers: NonNegativeInt | None = None,
        crop: Crop = False,
        rand_augment: Magnitude = False,
        processor: str | None = None,
        cache: bool = True,
    ) -> None:
        paths, fractions = (path, val_path, test_path), (val_fraction, test_fraction)
        super().__init__(paths, fractions, batch_size, num_workers, labels, split_seed, case_sensitive)
        require("PIL.Image", "data=image_folder")
        self.channels = channels
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.preprocessing = Preprocessing(size, (64, 64), crop, rand_augment, processor)
        self.image_size = list(self.preprocessing.size)
        self.input_shape = self.preprocessing.input_shape(channels)
        self.image_processor = self.preprocessing.processor
        self.cache = self.digests_contents = cache
        self.flip, self.shift, self.drop_last = flip, shift, drop_last
        self.skip_broken, self.cache_dir = skip_broken, cache_dir

    @property
    def shape(self) -> Shape:
        """The shape of an image: (channels, height, width)."""
        return self.channels, self.image_size[0], self.image_size[1]

    def parts_in(self, path: Path) -> dict[str, Path]:
        folders = [entry for entry in list_folder(path) if entry.is_dir()] if path.is_dir() else []
        named = {
            part: [folder for folder in folders if folder.name.casefold() in names]
            for part, names in _SPLIT_NAMES.items()
        }
        # "train" can also be a label, beside "bus" and "car". A split has siblings or label folders.
        has_siblings = bool(named["val"] or named["test"])
        has_labels = any(
            sum(entry.is_dir() for entry in list_folder(folder)) > 1 for folder in named["train"]
        )
        if not named["train"] or not (has_siblings or has_labels):
            return {"train": path}
        for part, same in named.items():
            if len(same) > 1:
                raise ValueError(f"data.path: {abbreviate(same)} could each be the {part} split. Rename one.")
        parts = {part: same[0] for part, same in named.items() if same}
        if others := [folder.name for folder in folders if folder not in parts.values()]:
            log.warning(
                f"data.path: {path} is divided into {abbreviate(list(parts))}, "
                f"so {abbreviate(others)} is not read."
            )
        for part, folder in list(parts.items()):
            if part != "train" and not any(entry.is_dir() for entry in list_folder(folder)):
                log.warning(f"data.path: {folder} has no folder for each label, so it is not read.")
                del parts[part]
        return parts

    def read(self, key: str, path: Path) -> Samples:
        if not path.is_dir():
            raise ValueError(f"{key}: {path} is a file. Name a folder that has a folder for each label.")
        files = list(walk(key, path))
        mapped, metadata = self._decode(key, path, files) if self.cache else (None, _list(key, path, files))
        names = metadata["images"]
        labels = [name.partition("/")[0] for name in names]
        self._report(key, path, metadata, set(labels))
        if self.cache:
            digests = [bytes.fromhex(digest) for digest in metadata["digests"]]
        else:
            digests = [content_digest(os.fsencode(name)) for name in names]
        reduced = mapped or ImageFiles(key, path, names, self.channels, self.preprocessing.reduce)
        whole = ImageFiles(key, path, names, self.channels)
        inputs = _Pixels(reduced, whole if self.preprocessing.keeps_proportions else reduced)
        return Samples(key, inputs, labels, digests, lambda index: str(path / names[index]))

    def _decode(self, key: str, path: Path, files: list[Path]) -> tuple[Any, Metadata]:
        """The reduced images from the cache, and what ``_list`` returns, with each image's digest."""
        any_shape = self.preprocessing.keeps_proportions

        def write(output: IO[bytes]) -> Metadata:
            metadata: Metadata = _list(key, path, files) | {"digests": [], "shapes": []}
            listed, metadata["images"] = metadata["images"], []
            for name in listed:
                try:
                    image = self.preprocessing.reduce(decode_image(key, path / name, self.channels))
                except BrokenImage as error:
                    metadata["broken"].append(str(error))
                    continue
                output.write(image.tobytes())
                metadata["images"].append(name)
                metadata["digests"].append(content_digest(image).hex())
                if any_shape:
                    metadata["shapes"].append(image.shape)
            return metadata

        kind = "images in proportion" if any_shape else "images"
        mapped, metadata = cached(self.cache_dir, (kind, path.resolve(), self.shape), files, write)
        if any_shape:
            return MappedImagesOfAnyShape(mapped, metadata["shapes"]), metadata
        return MappedImages(mapped, self.shape), metadata

    def _report(self, key: str, path: Path, metadata: Metadata, labels: set[str]) -> None:
        if metadata["broken"] and not self.skip_broken:
            raise ValueError(
                f"{key}: {len(metadata['broken'])} image(s) cannot be read: "
                f"{abbreviate(metadata['broken'])}. Replace or remove them, or set data.skip_broken=true."
            )
        if not labels:
            raise ValueError(
                f"{key}: {path} has no folder with images in it. Put each image in a folder that is named "
                f"after its label, such as {path / 'cat' / '1.jpg'}."
            )
        empty = [entry.name for entry in list_folder(path) if entry.is_dir() and entry.name not in labels]
        for names, what in (
            (metadata["broken"], "broken image(s)"),
            (metadata["not_images"], "file(s) that are not images"),
            (metadata["unlabelled"], "image(s) that are in no label's folder"),
            (empty, "folder(s) without images"),
        ):
            if names:
                log.warning(f"{key}: in {path}, skipped {len(names)} {what}: {abbreviate(names)}.")

    def dataset(self, inputs: Any, indices: Sequence[int], targets: Sequence[int], training: bool) -> Images:
        kind = SkippingImages if self.skip_broken and not self.cache else Images
        if training:
            return kind(inputs.training, indices, targets, self.flip, self.shift, self.preprocessing, True)
        return kind(inputs.evaluation, indices, targets, False, 0, self.preprocessing)

    def predict_files(self, path: Path) -> tuple[list[str], DataLoader]:
        """Returns the names of the images in an image file or a folder, and a loader of them."""
        names, images = images_to_predict(path, self.channels, self.preprocessing)
        return names, self.loader(images)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "channels": self.channels, "image_size": self.image_size}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for name in ("channels", "image_size"):
            saved = state_dict.get(name, getattr(self, name))
            if saved != getattr(self, name):
                raise ValueError(
                    f"data.{name}: the run was trained with {saved}, not {getattr(self, name)}. Keep that "
                    "value, or start a new run."
                )
