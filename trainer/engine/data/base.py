"""The base class of the training loaders under exact resume, and the helpers that its subclasses share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks
from trainer.chain.seeds import derive

T = TypeVar("T")

Position = dict[str, Any]
"""Where a loader stands in its data, as a checkpoint holds it.

Every position has ``epoch``, ``cycle``, and ``over``, which is true between epochs. Subclasses add the rest.
"""

Layout = list[int | None]
"""The settings that decide which samples a batch holds: the number of ranks, the batch size, and so on."""

ALLOW_CHANGED_DATA = "Restore the data, or set checkpoint.allow_changed_data=true to go on with it."


@dataclass
class LoaderContext:
    """What a loader needs to know about the run."""

    ranks: Ranks
    """The data-parallel group."""
    seed: Callable[[], int]
    """Returns the run's seed. A loader can be built before the checkpoint that holds the seed is read."""
    allow_changed_data: bool


class ResumableLoader:
    """Wraps a user's loader, so that it can report its position and continue from a saved one.

    It yields nothing until an epoch has begun or a position is loaded, because Lightning iterates over
    loaders just to check them. Attributes that it lacks are those of the wrapped loader.
    """

    length: int | None
    """The number of batches in an epoch, which is the same on all ranks, or None if it is not known."""
    estimate: int | None = None
    """The approximate number of batches, if ``length`` is not known."""

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.loader = loader
        self.context = context
        self.given = loader
        """The loader as the user gave it."""
        self.number = 0
        """Its index among the training loaders."""
        self.limit = float("inf")
        """The most batches that Lightning takes in one pass."""
        self.epoch: int | None = None
        self.cycle = -1
        """The number of the pass in this epoch. Lightning restarts a short loader while a long one lasts."""
        self.cursor: Position | None = None
        """The position after the latest batch."""
        self._start: Position | None = None
        self._restore_pending = False

    def __getattr__(self, name: str) -> Any:
        # If Lightning saw state_dict, it would save and load the wrapped loader's position as well.
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the loader has no length")
        return self.length

    def __iter__(self) -> Iterator[Any]:
        if self.epoch is None:
            return
        start, self._start = self._start, None
        self.cycle = self.cycle + 1 if start is None else start["cycle"]
        for batch, position in self._read(start):
            self.cursor = {**position, "epoch": self.epoch, "cycle": self.cycle, "over": False}
            yield batch

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    def seed_for(self, *keys: object) -> int:
        """Returns a seed that depends only on the run's seed, this loader's number and ``keys``."""
        return derive(self.context.seed(), self.number, *keys)

    def begin_epoch(self, epoch: int) -> None:
        """Makes the next pass the first one of ``epoch``."""
        self.epoch = epoch
        self.cycle = -1
        self._start = None
        self.cursor = self.position(None)

    def set_sampler_epoch(self, epoch: int | None) -> None:
        """Calls ``set_epoch`` on the user's samplers, as Lightning does at the start of an epoch."""
        owners = (self.loader, getattr(self.loader, "batch_sampler", None))
        samplers: list[Any] = [getattr(owner, "sampler", None) for owner in owners]
        for sampler in {id(sampler): sampler for sampler in samplers}.values():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def position(self, cursor: Position | None) -> Position:
        """Returns the position to save, to continue from ``cursor`` or, if it is None, with a new epoch."""
        if self._restore_pending and self.cursor is not None:
            return self.cursor
        if cursor is None:
            return {**self._between_epochs(), "epoch": self.epoch, "cycle": -1, "over": True}
        if cursor["over"] or self._start is not None:
            return cursor
        return {**cursor, **self._changes_since_batch()}

    def load(self, position: Position) -> None:
        """Makes the next pass continue from ``position``. ``finish_load`` must be called before that pass."""
        self.cursor = position
        self.epoch = position["epoch"]
        self._start = None if position["over"] else position
        self._restore_pending = True

    def finish_load(self) -> None:
        """Brings the user's sampler or stream to the loaded position, if there is one.

        This is a step of its own because hooks change those objects too, so the moment matters.
        """
        if self._restore_pending and self.cursor is not None:
            self._restore_pending = False
            self._restore(self.cursor)

    # For subclasses

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        """Yields the batches of a pass from ``start`` on, each with the position that follows it."""
        raise NotImplementedError

    def _between_epochs(self) -> Position:
        """Returns the state that one epoch leaves for the next."""
        raise NotImplementedError

    def _changes_since_batch(self) -> Position:
        """Returns the state that training may have changed after the latest batch was read."""
        return {}

    def _restore(self, start: Position) -> None:
        """Brings the user's sampler or stream to ``start``."""
        raise NotImplementedError

    def generators(self) -> list[randomness.AnyGenerator]:
        """Returns the user's random generators whose state ``finish_load`` restores."""
        raise NotImplementedError

    def layout(self) -> Layout:
        """Returns the settings on which the meaning of a number of batches depends."""
        return [self.ranks.size, getattr(self.loader, "batch_size", None)]

    def can_take_over(self, position: Position, layout: Layout) -> bool:
        """Whether the sampler's or stream's state in ``position``, saved under ``layout``, is valid now."""
        raise NotImplementedError

    def batches_left(self, position: Position) -> int:
        """Returns how many batches remain in the epoch after a position from another layout.

        Raises:
            Refused: If the epoch cannot be continued under the present layout.
        """
        raise NotImplementedError

    def take_fingerprint(self) -> str:
        """Returns a digest of the data, by which a resumed run notices that the data has changed."""
        raise NotImplementedError

    def caveats(self) -> list[str]:
        """Returns the reasons why a resumed run may differ, or be slow to start."""
        return []

    def close(self) -> None:
        """Ends any persistent workers."""


def is_ordinary(loader: Any) -> bool:
    """Whether ``loader`` reads its dataset as torch's DataLoader does."""
    if not isinstance(loader, DataLoader):
        return False
    return type(loader).__iter__ is DataLoader.__iter__ or type(loader).__module__.startswith("torchdata.")


def is_stateful(value: Any) -> bool:
    """Whether ``value`` has both ``state_dict`` and ``load_state_dict``."""
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))


def worker_options(loader: DataLoader) -> dict[str, Any]:
    """Returns the arguments that give another DataLoader the same workers as ``loader``."""
    names = (
        "num_workers",
        "pin_memory",
        "timeout",
        "worker_init_fn",
        "multiprocessing_context",
        "prefetch_factor",
        "persistent_workers",
    )
    return {name: getattr(loader, name) for name in names}


def fetch_samples(dataset: Any, indices: Any, batched: bool) -> Any:
    """Returns what a DataLoader passes to ``collate_fn``. Unless ``batched``, ``indices`` is one index."""
    if not batched:
        return dataset[indices]
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def run_probe(loader: DataLoader, probe: Callable[[], T]) -> T:
    """Returns the result of ``probe``, a function that reads the dataset, without changing random state.

    If ``loader`` has workers, the probe runs in one. A dataset may need its ``worker_init_fn``, or may open
    a handle that forked workers must not share.
    """
    if not loader.num_workers:
        with randomness.preserved(randomness.generators_in([loader.dataset, loader.collate_fn])):
            return probe()
    options = worker_options(loader)
    options.update(num_workers=1, persistent_workers=False, pin_memory=False)
    source = _ProbeDataset(loader.dataset, probe)
    [result] = DataLoader(
        source, batch_size=None, sampler=[0], collate_fn=unchanged, generator=torch.Generator(), **options
    )
    return result


def unchanged(batch: Any) -> Any:
    """The ``collate_fn`` for a dataset that returns finished batches."""
    return batch


class RequestSampler:
    """A sampler that yields ``requests``, which can be replaced while persistent workers live on."""

    requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests

    def __getstate__(self) -> dict[str, Any]:
        """A generator cannot be pickled, and each pass sets new requests."""
        return {}


class DatasetProxy:
    """The base of the datasets that wrap a user's dataset.

    Attributes are read from and written to the wrapped dataset, so that a ``worker_init_fn`` still reaches
    it. A subclass therefore sets its own attributes through ``vars(self)``.
    """

    wrapped: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)


class _ProbeDataset(DatasetProxy, Dataset):
    """A dataset whose only sample is the result of ``probe``."""

    def __init__(self, dataset: Any, probe: Callable[[], Any]) -> None:
        vars(self).update(wrapped=dataset, _probe=probe)

    def __getitem__(self, index: int) -> Any:
        return self._probe()
