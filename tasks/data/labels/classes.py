"""Finds the class names of labelled samples, and makes stratified splits."""

import hashlib
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..files import abbreviate, natural_sort_key

log = logging.getLogger(__name__)


@dataclass
class Samples:
    """The labelled samples of one file or folder.

    Attributes:
        key: The config key that names the file or folder, for messages.
        inputs: The inputs, by sample index.
        labels: Each sample's label, as it was written.
        digests: A hash of each input, to find duplicates.
        place: Maps a sample's index to its file and line, for messages.
    """

    key: str
    inputs: Any
    labels: list[str]
    digests: list[bytes]
    place: Callable[[int], str]


def content_digest(content: Any) -> bytes:
    """Returns a short hash of bytes or of a contiguous array."""
    return hashlib.blake2b(content, digest_size=12).digest()


def normalize_label(label: str) -> str:
    """Returns the label without invisible differences, and with a whole number written as an integer.

    pandas, for example, writes 1 as 1.0 in a column that has a missing value.
    """
    label = " ".join(unicodedata.normalize("NFC", label).replace("\ufeff", "").replace("\u200b", "").split())
    if re.fullmatch(r"-?[0-9]{1,12}([.,]0{1,2}|(\.[0-9]+)?[eE]\+0?[0-9])", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label


def _ignoring_case(label: str) -> str:
    """Like ``normalize_label``, and also removes letter case, full-width forms and a final full stop."""
    return unicodedata.normalize("NFKC", normalize_label(label)).casefold().removesuffix(".")


def find_names(samples: Samples, case_sensitive: bool) -> list[str]:
    """Finds the classes of the training data, and warns of labels that look like typing errors.

    Args:
        samples: The training data.
        case_sensitive: Whether labels that differ only in letter case or a final full stop are two classes.

    Returns:
        The most common spelling of each class, in natural order.
    """
    indices: dict[str, list[int]] = defaultdict(list)
    for index, label in enumerate(map(cache(normalize_label), samples.labels)):
        indices[label].append(index)
    classes: dict[str, list[str]] = defaultdict(list)
    for label in indices:
        classes[label if case_sensitive else _ignoring_case(label)].append(label)
    names, singletons = [], []
    for spellings in classes.values():
        name, *others = sorted(spellings, key=lambda label: (-len(indices[label]), label))
        if others:
            place = samples.place(indices[others[0]][0])
            if len(name) == 1:
                raise ValueError(
                    f"{samples.key}: {place} has the label {others[0]!r}, and others have {name!r}. If they "
                    "are two classes, set data.case_sensitive=true; otherwise spell them alike."
                )
            log.warning(
                f"{samples.key}: {abbreviate([repr(other) for other in others])} ({place}) counts as the "
                f"label {name!r}. data.case_sensitive=true keeps them apart."
            )
        elif len(indices[name]) == 1:
            singletons.append(f"{name!r} ({samples.place(indices[name][0])})")
        names.append(name)
    if len(names) < 2:
        raise ValueError(
            f"{samples.key}: every sample, from {samples.place(0)} on, has the label {names[0]!r}. "
            "Classification needs two labels or more."
        )
    if singletons:
        log.warning(
            f"{samples.key}: check these labels, which have only one sample: {abbreviate(singletons, 3)}."
        )
    return sorted(names, key=natural_sort_key)


def to_targets(samples: Samples, names: Sequence[str], case_sensitive: bool) -> list[int]:
    """Returns each sample's index among the class ``names``. A label that is not among them is an error."""
    indices = {} if case_sensitive else {_ignoring_case(name): index for index, name in enumerate(names)}
    exact = {normalize_label(name): index for index, name in enumerate(names)}
    found = {}
    for label in dict.fromkeys(samples.labels):
        index = exact.get(normalize_label(label), indices.get(_ignoring_case(label)))
        if index is None:
            raise ValueError(
                f"{samples.key}: {samples.place(samples.labels.index(label))} has the label {label!r}, which "
                f"is not one of the run's: {abbreviate(names, 12)}. Correct it, or start a run with all "
                "labels listed in data.labels."
            )
        found[label] = index
    return [found[label] for label in samples.labels]


def split(
    digests: Sequence[bytes], targets: Sequence[int], fractions: dict[str, float], seed: int
) -> dict[str, list[int]]:
    """Makes a stratified split that depends on the samples' content, not on their order.

    Duplicates of an input stay in one split, and each class keeps at least one sample for training.

    Args:
        digests: A hash of each input.
        targets: Each sample's class index.
        fractions: The fraction to hold out, by the name of its split.
        seed: Chooses the held-out samples.

    Returns:
        The sorted sample indices of "train" and of each split in ``fractions``.
    """
    copies: dict[bytes, list[int]] = defaultdict(list)
    for index, digest in enumerate(digests):
        copies[digest].append(index)
    by_label: dict[int, list[bytes]] = defaultdict(list)
    salt = str(seed).encode()
    for digest in sorted(copies, key=lambda digest: content_digest(salt + digest)):
        by_label[min(targets[index] for index in copies[digest])].append(digest)
    parts: dict[str, list[int]] = {part: [] for part in ("train", *fractions)}
    taken, seen = dict.fromkeys(fractions, 0), 0
    for _, left in sorted(by_label.items()):
        # The running total is rounded, not each class's share, so that small classes are held out too.
        seen += len(left)
        for part, fraction in fractions.items():
            for _ in range(min(int(seen * fraction + 0.5) - taken[part], len(left) - 1)):
                parts[part] += copies[left.pop()]
                taken[part] += 1
        parts["train"] += (index for digest in left for index in copies[digest])
    return {part: sorted(indices) for part, indices in parts.items()}
