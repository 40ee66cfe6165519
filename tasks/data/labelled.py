"""The base of all datamodules whose samples have labels."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict
from torch.utils.data import Dataset

from .cache import digest
from .files import abbreviate, locate
from .labels import Samples, content_digest, find_names, normalize_label, split, to_targets
from .splits import KEYS, Splits

log = logging.getLogger(__name__)

NUMBERS_AS_TEXT = ConfigDict(coerce_numbers_to_str=True)


class Labelled(Splits):
    """A datamodule for classification. A subclass implements ``read`` and ``dataset``.

    Args:
        labels: The class names, in order. None finds them in the training data.
        split_seed: Chooses the held-out samples.
        case_sensitive: Whether labels that differ only in letter case or a final full stop are two classes.

    The other arguments are described in ``Splits``.
    """

    digests_contents = True
    """Whether the samples' digests are of their contents, so that equal ones are duplicates."""

    def __init__(
        self,
        paths: tuple[Path, Path | None, Path | None],
        fractions: tuple[float, float],
        batch_size: int,
        num_workers: int | None,
        labels: list[str] | None,
        split_seed: int,
        case_sensitive: bool,
    ) -> None:
        super().__init__(paths, fractions, batch_size, num_workers)
        if labels is not None and len({normalize_label(label) for label in labels}) < max(2, len(labels)):
            raise ValueError(f"data.labels: {labels} should be two or more different names.")
        self.labels, self.split_seed, self.case_sensitive = labels, split_seed, case_sensitive
        self._fingerprint = ""

    def read(self, key: str, path: Path) -> Samples:
        """Returns the samples in the file or folder ``path``, which the config key ``key`` names."""
        raise NotImplementedError

    def dataset(self, inputs: Any, indices: Sequence[int], targets: Sequence[Any], training: bool) -> Dataset:
        """Makes the dataset of one split.

        Args:
            inputs: The ``inputs`` of the samples that ``read`` returned.
            indices: Which of them are in the split.
            targets: The target for each of ``indices``.
            training: Whether this is the training split, which may be augmented.

        Returns:
            A map-style dataset of ``(input, target)`` pairs.
        """
        raise NotImplementedError

    def parts_in(self, path: Path) -> dict[str, Path]:
        """Returns the path of each split that ``data.path`` itself contains, by the split's name."""
        return {"train": path}

    def find_labels(self, samples: Samples) -> list[str]:
        """Returns the names of the classes in the training ``samples``."""
        return find_names(samples, self.case_sensitive)

    def targets(self, samples: Samples) -> list[Any]:
        """Returns the target of each sample, by default the index of its class."""
        return to_targets(samples, self.labels or (), self.case_sensitive)

    def describe(self, targets: list[Any]) -> str:
        """Returns a sentence for the log on the ``targets`` of the training data."""
        return f"Labels: {abbreviate(self.labels or (), 12)}."

    @property
    def num_classes(self) -> int | None:
        """The number of classes, or None until they are known."""
        return None if self.labels is None else len(self.labels)

    def setup(self, stage: str) -> None:
        if (wanted := self.part_to_read(stage)) is None:
            return
        if wanted != "train" and wanted in self.paths and self.labels is not None:
            self.parts[wanted] = self._dataset_of_all(self.read(*self._key_and_path(wanted)))
            return
        sources = {
            part: (KEYS["train"], path)
            for part, path in self.parts_in(self._key_and_path("train")[1]).items()
        }
        sources |= {part: self._key_and_path(part) for part in self.paths if part != "train"}
        train = self.read(*sources.pop("train"))
        if self.labels is None:
            self.labels = self.find_labels(train)
        targets = self.targets(train)
        parts, known = {}, set(train.digests)
        for part, (key, path) in sources.items():
            samples = self.read(key, path)
            parts[part] = self._dataset_of_all(samples)
            shared = [index for index, each in enumerate(samples.digests) if each in known]
            if shared and self.digests_contents:
                log.warning(
                    f"{key}: {len(shared)} of the {len(samples.digests)} {part} samples are in the training "
                    f"data too, which inflates the metrics. The first is {samples.place(shared[0])}."
                )
        fractions = {part: share for part, share in self.fractions.items() if share and part not in sources}
        self.parts |= parts | self._split(train, targets, fractions)
        sizes = ", ".join(f"{len(self.parts[part]):,} {part}" for part in KEYS if part in self.parts)
        log.info(f"Samples: {sizes}. {self.describe(targets)}")

    def _key_and_path(self, part: str) -> tuple[str, Path]:
        return KEYS[part], locate(KEYS[part], self.paths[part])

    def _dataset_of_all(self, samples: Samples) -> Dataset:
        return self.dataset(samples.inputs, range(len(samples.labels)), self.targets(samples), training=False)

    def _split(self, samples: Samples, targets: list[Any], fractions: dict[str, float]) -> dict[str, Dataset]:
        # Scores and sets of labels are not stratified.
        strata = [target if isinstance(target, int) else 0 for target in targets]
        parts = split(samples.digests, strata, fractions, self.split_seed)
        for part in fractions:
            if not parts[part]:
                ending = ". Raise the fraction, or set it to 0."
                if any(strata):
                    ending = (
                        ", because each label keeps one to train on. Check the labels, raise the fraction, "
                        "or set it to 0."
                    )
                raise ValueError(
                    f"data.{part}_fraction: {fractions[part]} of the {len(set(samples.digests))} different "
                    f"samples in {self.paths['train']} leaves none to hold out{ending}"
                )
        contents = content_digest(b"".join(samples.digests[index] for index in parts["train"])).hex()
        self._fingerprint = digest(contents, [targets[index] for index in parts["train"]])
        return {
            part: self.dataset(
                samples.inputs, indices, [targets[index] for index in indices], part == "train"
            )
            for part, indices in parts.items()
        }

    def fingerprint(self) -> str:
        """Returns a hash of the training samples and their targets, so that a resume notices changed data."""
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        return {"labels": self.labels}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict.get("labels")
        if saved is None:
            return
        if self.labels is not None and self.labels != saved:
            changes = [f"{label} is new" for label in self.labels if label not in saved]
            changes += [f"{label} is gone" for label in saved if label not in self.labels]
            raise ValueError(
                f"data.labels: the run was trained on {abbreviate(saved, 12)}, but now "
                f"{abbreviate(changes) or 'their order differs'}. Restore the labels, or start a new run."
            )
        self.labels = list(saved)
