"""The base of the built-in datamodules: training, validation and test splits, and their loaders."""

import logging
import multiprocessing
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pytorch_lightning as pl
import torch
from pydantic import Field
from pytorch_lightning.utilities import suggested_max_num_workers
from torch.utils.data import DataLoader, Sampler

log = logging.getLogger(__name__)

Fraction = Annotated[float, Field(ge=0, lt=1)]

KEYS = {"train": "data.path", "val": "data.val_path", "test": "data.test_path"}

_MAX_LISTED_INDICES = 1 << 16
_GPU_WORKERS = 2
_MIN_SHARED_MEMORY = 1 << 30


class Shuffled(Sampler[int]):
    """Yields the indices below ``size`` in a random order, in constant memory.

    torch's ``RandomSampler`` lists all indices first. Here a Feistel network permutes them on demand.
    """

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[int]:
        keys = torch.randint(1 << 62, (6,)).numpy().astype(np.uint64)
        half = ((self.size - 1).bit_length() + 1) // 2
        bits, mask, total = np.uint64(half), np.uint64((1 << half) - 1), 1 << 2 * half
        for start in range(0, total, _MAX_LISTED_INDICES):
            indices = np.arange(start, min(total, start + _MAX_LISTED_INDICES), dtype=np.uint64)
            left, right = indices >> bits, indices & mask
            for key in keys:
                mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
                mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
                left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
            indices = (left << bits) | right
            yield from indices[indices < self.size].tolist()


class Splits(pl.LightningDataModule):
    """A datamodule whose ``setup`` puts datasets into ``parts``, under "train", "val" and "test".

    Args:
        paths: A subclass's ``path``, ``val_path`` and ``test_path``.
        fractions: Its ``val_fraction`` and ``test_fraction``: the fraction of the training data to hold out
            for a split that has no path.
        batch_size: The batch size of each rank.
        num_workers: Each loader's worker processes. None is up to 2 on a CUDA device, and 0 elsewhere.

    A subclass whose datasets hold whole batches passes None as ``batch_size``.
    """

    collate: Callable[[list[Any]], Any] | None = None
    drop_last = False

    def __init__(
        self,
        paths: tuple[Path | None, Path | None, Path | None],
        fractions: tuple[float, float],
        batch_size: int | None,
        num_workers: int | None,
    ) -> None:
        super().__init__()
        self.paths = {part: path for part, path in zip(KEYS, paths, strict=True) if path is not None}
        self.fractions = dict(zip(("val", "test"), fractions, strict=True))
        if sum(share for part, share in self.fractions.items() if part not in self.paths) >= 1:
            raise ValueError("data.val_fraction and data.test_fraction leave nothing to train on. Lower one.")
        self.batch_size, self.num_workers = batch_size, num_workers
        self.parts: dict[str, Any] = {}

    def part_to_read(self, stage: str) -> str | None:
        """Returns the split that Lightning's ``stage`` needs, or None if ``setup`` has nothing to do."""
        wanted = {"fit": "train", "validate": "val", "test": "test"}.get(stage)
        # All splits are read with the training data.
        return None if wanted in self.parts or "train" in self.parts else wanted

    def training_files(self, files: dict[str, list[Path]]) -> list[Path]:
        """Given the files of each split, returns those of "train" that no other split has."""
        held_out = {file.resolve() for part in files.keys() - {"train"} for file in files[part]}
        own = [file for file in files["train"] if file.resolve() not in held_out]
        if not own:
            raise ValueError(
                f"data.path: all of {self.paths['train']} is held out by data.val_path or data.test_path. "
                "Name other files there, or use data.val_fraction."
            )
        if left_out := len(files["train"]) - len(own):
            log.info(f"data.path: {left_out} of its files are held out, and are not trained on.")
        return own

    def loader(self, dataset: Any, **options: Any) -> DataLoader:
        """Returns a ``DataLoader`` over ``dataset``, and passes ``options`` on to it."""
        strategy = None if self.trainer is None else self.trainer.strategy
        on_gpu = strategy is not None and strategy.root_device.type == "cuda"
        # A copy to the GPU is asynchronous only from pinned memory.
        options |= {"pin_memory": on_gpu, "num_workers": self.num_workers or 0}
        if self.num_workers is None and on_gpu:
            options |= _default_workers(dataset, getattr(strategy, "exact_resume", False))
        return DataLoader(dataset, self.batch_size, collate_fn=self.collate, **options)

    def train_dataloader(self) -> DataLoader:
        size = len(self.parts["train"])
        order = {"sampler": Shuffled(size)} if size > _MAX_LISTED_INDICES else {"shuffle": True}
        return self.loader(self.parts["train"], drop_last=self.drop_last, **order)

    def val_dataloader(self) -> list[DataLoader]:
        return [self.loader(self.parts["val"])] if "val" in self.parts else []

    def test_dataloader(self) -> list[DataLoader]:
        return [self.loader(self.parts["test"])] if "test" in self.parts else []


def _default_workers(dataset: Any, seeds_each_batch: bool) -> dict[str, Any]:
    """Loader options that overlap loading with the GPU's work, and change no result.

    ``seeds_each_batch`` is true under exact resume, where random numbers do not depend on the workers.
    """
    if getattr(dataset, "is_augmented", False) and not seeds_each_batch:
        return {}
    # A daemon process, such as a pool's worker, cannot start workers.
    if multiprocessing.current_process().daemon:
        return {}
    # Workers hand batches over in shared memory, of which a container has only 64 MB by default.
    if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").total < _MIN_SHARED_MEMORY:
        return {}
    workers = min(_GPU_WORKERS, suggested_max_num_workers(1))
    return {"num_workers": workers, "persistent_workers": seeds_each_batch}
