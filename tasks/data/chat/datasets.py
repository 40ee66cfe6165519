"""Splits and batches tokenized examples. Every list of examples is on disk, so memory use is constant."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ...batches import IGNORED
from ..cache import MappedFile, Metadata, cached, digest
from ..splits import Shuffled
from .encoding import ENTRY, TOKEN, Encoded, appended

BUCKETS = 1 << 16
"""Examples are split by buckets of their hashes, so that copies of a conversation stay together."""

_ENTRIES_PER_READ = 1 << 14
_OPEN_BATCHES = 32
_POSITION = np.dtype("<i8")


def entries_of(encoded: Encoded) -> Iterator[np.ndarray]:
    """Yields all entries, some thousands at a time."""
    stop = encoded.first_entry + encoded.size
    for start in range(encoded.first_entry, stop, _ENTRIES_PER_READ):
        yield encoded.file.read(ENTRY, start, min(stop, start + _ENTRIES_PER_READ))


def _buckets(entries: np.ndarray, seed: int) -> np.ndarray:
    mixed = (entries["hash"] ^ np.uint64(int(digest(seed)[:16], 16))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(48)).astype(np.int64)


def split_buckets(encoded: Encoded, fractions: dict[str, float], seed: int) -> dict[str, range]:
    """Chooses the examples to hold out.

    Args:
        encoded: The examples.
        fractions: The fraction for each held-out split. Each gets one example at least.
        seed: Decides which examples those are.

    Returns:
        The buckets of each of those splits, and the rest as "train".
    """
    counts = np.zeros(BUCKETS, np.int64)
    for entries in entries_of(encoded):
        counts += np.bincount(_buckets(entries, seed), minlength=BUCKETS)
    ranges, start = {}, 0
    for part, fraction in fractions.items():
        wanted = max(1, round(encoded.size * fraction))
        stop = start + int(np.searchsorted(counts[start:].cumsum(), wanted)) + 1
        if not counts[stop:].any():
            raise ValueError(
                f"data.{part}_fraction: holding out {fraction} of the {encoded.size} example(s), with their "
                "copies, leaves none to train on. Add different rows, or set the fraction to 0."
            )
        ranges[part], start = range(start, stop), stop
    return {**ranges, "train": range(start, BUCKETS)}


def _derived_from(file: MappedFile) -> str:
    """The part of a cache entry's name that stays when its sources change."""
    return file.path.name.partition("-")[0]


class Examples(Dataset):
    """The examples in ``buckets``, in the order of their files. Each is an array of stored tokens.

    Attributes:
        tokens: The number of tokens in all of them.
    """

    def __init__(self, encoded: Encoded, buckets: range, seed: int, cache: Path | None) -> None:
        def write(output: IO[bytes]) -> Metadata:
            tokens = 0
            for entries in entries_of(encoded):
                found = _buckets(entries, seed)
                own = entries[(found >= buckets.start) & (found < buckets.stop)]
                output.write(own.tobytes())
                tokens += int(own["length"].sum())
            return {"tokens": tokens}

        identity = ("chat examples", _derived_from(encoded.file), buckets, seed)
        self.entries, metadata = cached(cache, identity, [encoded.file.path], write)
        self.file, self.tokens = encoded.file, metadata["tokens"]

    def __len__(self) -> int:
        return self.entries.size // ENTRY.itemsize

    def entry(self, index: int) -> tuple[int, int]:
        """Returns the position of an example's first token, and its length."""
        index = range(len(self))[index]
        return self.entries.read(ENTRY, index, index + 1).item()[:2]

    def __getitem__(self, index: int) -> np.ndarray:
        start, length = self.entry(index)
        return self.file.read(TOKEN, start, start + length)


class TokenBatches(Dataset):
    """Lists of examples whose lengths add up to ``budget`` tokens at most. Each example is in one list.

    The lists are made once, from a shuffled order, so every epoch has the same number of batches.
    """

    def __init__(self, examples: Examples, budget: int, seed: int, cache: Path | None) -> None:
        def write(output: IO[bytes]) -> Metadata:
            position = 0
            with appended(output) as starts, torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)
                for batch in _fill(examples, budget):
                    output.write(np.array(batch, _POSITION).tobytes())
                    starts.write(np.array(position, _POSITION).tobytes())
                    position += len(batch)
                starts.write(np.array(position, _POSITION).tobytes())
            return {}

        identity = ("chat batches", _derived_from(examples.entries), budget, seed)
        self.file, _ = cached(cache, identity, [examples.entries.path], write)
        self.examples, self.tokens = examples, examples.tokens

    def __len__(self) -> int:
        return self.file.size // _POSITION.itemsize - len(self.examples) - 1

    def __getitem__(self, index: int) -> list[np.ndarray]:
        at = len(self.examples) + range(len(self))[index]
        start, stop = self.file.read(_POSITION, at, at + 2).tolist()
        return [self.examples[each] for each in self.file.read(_POSITION, start, stop).tolist()]


def _fill(examples: Examples, budget: int) -> Iterator[list[int]]:
    """Best-fit bin packing with a bounded number of open bins. The fullest is closed to open another."""
    batches: list[list[int]] = []
    room: list[int] = []
    for index in Shuffled(len(examples)):
        _, length = examples.entry(index)
        if fitting := [left for left in room if left >= length]:
            best = room.index(min(fitting))
            batches[best].append(index)
            room[best] -= length
            continue
        if len(batches) == _OPEN_BATCHES:
            fullest = room.index(min(room))
            del room[fullest]
            yield batches.pop(fullest)
        batches.append([index])
        room.append(budget - length)
    yield from batches


def unpack(example: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the token ids of a stored example, and for each whether it counts in the loss."""
    counted = example >= 0
    return np.where(counted, example, ~example), counted


def collate(examples: list[np.ndarray], pad: int) -> dict[str, Tensor]:
    """Returns ``input_ids``, ``attention_mask`` and unshifted ``labels``, padded on the right."""
    lengths = np.array([len(example) for example in examples])
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens, counted = unpack(np.concatenate(examples))
    inputs, labels = np.full(mask.shape, pad, np.int64), np.full(mask.shape, IGNORED, np.int64)
    inputs[mask], labels[mask] = tokens, np.where(counted, tokens, IGNORED)
    arrays = {"input_ids": inputs, "attention_mask": mask.astype(np.int64), "labels": labels}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
