"""What all built-in datamodules share: three parts, and their loaders."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pytorch_lightning as pl
import torch
from pydantic import Field
from torch.utils.data import DataLoader, Sampler

Fraction = Annotated[float, Field(ge=0, lt=1)]

KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}

_MOST_LISTED = 1 << 16


class Shuffled(Sampler[int]):
    """A random order in constant memory: a Feistel network permutes the indices. torch's lists them all."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        keys = torch.randint(1 << 62, (6,)).numpy().astype(np.uint64)
        half = ((self.size - 1).bit_length() + 1) // 2
        bits, mask, total = np.uint64(half), np.uint64((1 << half) - 1), 1 << 2 * half
        for start in range(0, total, _MOST_LISTED):
            indices = np.arange(start, min(total, start + _MOST_LISTED), dtype=np.uint64)
            left, right = indices >> bits, indices & mask
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
                left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
            indices = (left << bits) | right
            yield from indices[indices < self.size].tolist()


class Splits(pl.LightningDataModule):
    """A held-out part comes from its own path if it has one, or else is a fraction of the training data."""

    collate: Callable[[list[Any]], Any] | None = None
    drop_last = False

    def __init__(
        self,
        paths: tuple[Path | None, Path | None, Path | None],
        fractions: tuple[float, float],
        batch_size: int,
        num_workers: int,
    ) -> None:
        super().__init__()
        self.paths = {part: path for part, path in zip(KEYS, paths, strict=True) if path is not None}
        self.fractions = dict(zip(("val", "test"), fractions, strict=True))
        if sum(share for part, share in self.fractions.items() if part not in self.paths) >= 1:
            raise ValueError("data.val_fraction and data.test_fraction leave nothing to train on. Lower one.")
        self.batch_size, self.num_workers = batch_size, num_workers
        self.parts: dict[str, Any] = {}

    def loader(self, dataset: Any, **options: Any) -> DataLoader:
        # Only from pinned memory does a copy to the GPU leave the host free.
        options["pin_memory"] = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        return DataLoader(
            dataset, self.batch_size, num_workers=self.num_workers, collate_fn=self.collate, **options
        )

    def train_dataloader(self) -> DataLoader:
        size = len(self.parts["train"])
        order = {"sampler": Shuffled(size)} if size > _MOST_LISTED else {"shuffle": True}
        return self.loader(self.parts["train"], drop_last=self.drop_last, **order)

    def val_dataloader(self) -> list[DataLoader]:
        return [self.loader(self.parts["val"])] if "val" in self.parts else []

    def test_dataloader(self) -> list[DataLoader]:
        return [self.loader(self.parts["test"])] if "test" in self.parts else []
