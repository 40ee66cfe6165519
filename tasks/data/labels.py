"""Label names, and splitting labelled samples."""

import hashlib
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .files import natural, some

log = logging.getLogger(__name__)


@dataclass
class Samples:
    """One file or folder, as it was read."""

    key: str
    inputs: Any
    labels: list[str]
    digests: list[bytes]
    """Equal for equal inputs."""
    place: Callable[[int], str]


def content_digest(content: Any) -> bytes:
    return hashlib.blake2b(content, digest_size=12).digest()


def tidy(label: str) -> str:
    """Without differences that nobody can see. A table with a gap in it turns 1 into 1.0."""
    label = " ".join(unicodedata.normalize("NFC", label).replace("\ufeff", "").replace("\u200b", "").split())
    if re.fullmatch(r"-?[0-9]{1,12}([.,]0{1,2}|(\.[0-9]+)?[eE]\+0?[0-9])", label):
        number = float(label.replace(",", "."))
        return str(int(number)) if number.is_integer() else label
    return label


def _loose(label: str) -> str:
    """Also without letter case, the width of letters and a final full stop."""
    return unicodedata.normalize("NFKC", tidy(label)).casefold().removesuffix(".")


def find_names(samples: Samples, case_sensitive: bool) -> list[str]:
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(samples.labels).items():
        spellings[tidy(label) if case_sensitive else _loose(label)][tidy(label)] += count
    places: dict[str, int] = {}
    for index, label in enumerate(samples.labels):
        places.setdefault(label, index)
    places = {tidy(label): index for label, index in reversed(places.items())}
    names, lone = [], []
    for counts in spellings.values():
        name, *others = sorted(counts, key=lambda each: (-counts[each], each))
        if others:
            place = samples.place(places[others[0]])
            if len(name) == 1:
                raise ValueError(
                    f"{samples.key}: {place} has the label {others[0]!r}, and others have {name!r}. If they "
                    "are two classes, set data.case_sensitive=true; otherwise spell them alike."
                )
            log.warning(
                f"{samples.key}: {some([repr(other) for other in others])} ({place}) counts as the label "
                f"{name!r}. data.case_sensitive=true keeps them apart."
            )
        names.append(name)
        if counts.total() == 1:
            lone.append(f"{name!r} ({samples.place(places[name])})")
    if len(names) < 2:
        raise ValueError(
            f"{samples.key}: every sample, from {samples.place(0)} on, has the label {names[0]!r}. "
            "Classification needs two labels or more."
        )
    if lone:
        log.warning(f"{samples.key}: check these labels, which have only one sample: {some(lone, 3)}.")
    return sorted(names, key=natural)


def to_targets(samples: Samples, names: Sequence[str], case_sensitive: bool) -> list[int]:
    indices = {} if case_sensitive else {_loose(name): index for index, name in enumerate(names)}
    exact = {tidy(name): index for index, name in enumerate(names)}
    found = {}
    for label in dict.fromkeys(samples.labels):
        index = exact.get(tidy(label), indices.get(_loose(label)))
        if index is None:
            raise ValueError(
                f"{samples.key}: {samples.place(samples.labels.index(label))} has the label {label!r}, which "
                f"is not one of the run's: {some(names, 12)}. Correct it, or start a run with all labels "
                "listed in data.labels."
            )
        found[label] = index
    return [found[label] for label in samples.labels]


def split(
    digests: Sequence[bytes], targets: Sequence[int], fractions: dict[str, float], seed: int
) -> dict[str, list[int]]:
    """Indices for "train" and for each of ``fractions``, which each label gives its share of.

    Copies of an input stay on one side, and each label keeps a sample for training. A sample's side
    depends on its content, not on its place in the file.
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
        # Rounding the running total gives small labels their turn.
        seen += len(left)
        for part, fraction in fractions.items():
            for _ in range(min(int(seen * fraction + 0.5) - taken[part], len(left) - 1)):
                parts[part] += copies[left.pop()]
                taken[part] += 1
        parts["train"] += (index for digest in left for index in copies[digest])
    return {part: sorted(indices) for part, indices in parts.items()}
