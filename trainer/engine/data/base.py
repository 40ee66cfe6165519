"""What every training loader under exact resume has in common."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from trainer.chain import randomness
from trainer.chain.distributed.group import Ranks

T = TypeVar("T")
Position = dict[str, Any]

ALLOW_CHANGED_DATA = "Restore the data, or set checkpoint.allow_changed_data=true to go on with it."


@dataclass
class LoaderContext:
    ranks: Ranks
    seed: Callable[[], int]
    """Asked for late: a loader can be built before the checkpoint that holds the seed is read."""
    allow_changed_data: bool


class ResumableLoader:
    """Wraps a user's loader. It reads nothing until an epoch has begun or a position is loaded,
    because Lightning iterates over loaders just to check them."""

    length: int | None
    estimate: int | None = None
    """About how many batches there are, where the length is not known."""

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.loader, self.context = loader, context
        self.given = loader
        """The loader as the user gave it."""
        self.number = 0
        """Its place among several training loaders."""
        self.limit = float("inf")
        """The most batches that Lightning takes in one pass."""
        self.epoch: int | None = None
        self.cycle = -1
        """Lightning starts a shorter loader again while a longer one lasts."""
        self.mark: Position | None = None
        """The position after the latest batch."""
        self._start: Position | None = None
        self._unsettled = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the loader has no length")
        return self.length

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    def seed_for(self, *keys: object) -> int:
        return randomness.derive(self.context.seed(), self.number, *keys)

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.cycle, self._start = epoch, -1, None
        self.mark = self.position(None)

    def __iter__(self) -> Iterator[Any]:
        if self.epoch is None:
            return
        start, self._start = self._start, None
        self.cycle = self.cycle + 1 if start is None else start["cycle"]
        for batch, mark in self._read(start):
            self.mark = {**mark, "epoch": self.epoch, "cycle": self.cycle, "over": False}
            yield batch

    def position(self, mark: Position | None) -> Position:
        """What it takes to go on from ``mark``, or from the end of the epoch."""
        if self._unsettled and self.mark is not None:
            return self.mark
        if mark is None:
            return {**self._between_epochs(), "epoch": self.epoch, "cycle": -1, "over": True}
        return mark if mark["over"] or self._start is not None else {**mark, **self._since_mark()}

    def load(self, position: Position) -> None:
        self.mark, self.epoch, self._unsettled = position, position["epoch"], True
        self._start = None if position["over"] else position

    def settle(self) -> None:
        """Brings the user's objects to the loaded position. Hooks change them too, so the time matters."""
        if self._unsettled and self.mark is not None:
            self._unsettled = False
            self._restore(self.mark)

    def generators(self) -> list[Any]:
        """The user's generators whose state ``settle`` restores."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends any persistent workers."""

    def _restore(self, start: Position) -> None:
        raise NotImplementedError

    def _since_mark(self) -> Position:
        return {}

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        """Batches from ``start`` on, each with the position that follows it."""
        raise NotImplementedError

    def _between_epochs(self) -> Position:
        raise NotImplementedError

    def layout(self) -> list[int | None]:
        """What the meaning of a batch count depends on."""
        return [self.ranks.size, getattr(self.loader, "batch_size", None)]

    def can_take_over(self, position: Position, layout: list[int | None]) -> bool:
        """Whether what another layout's position says of the sampler or the stream holds for this one."""
        raise NotImplementedError

    def batches_left(self, position: Position) -> int:
        """How much of the epoch remains from a position that another layout wrote. May refuse."""
        raise NotImplementedError

    def take_fingerprint(self) -> str:
        raise NotImplementedError

    def caveats(self) -> list[str]:
        """Why a resumed run may differ, or be slow to start."""
        return []


def is_ordinary(loader: Any) -> bool:
    """Whether ``loader`` reads its dataset as torch's DataLoader does."""
    if not isinstance(loader, DataLoader):
        return False
    return type(loader).__iter__ is DataLoader.__iter__ or type(loader).__module__.startswith("torchdata.")


def worker_options(loader: DataLoader) -> dict[str, Any]:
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


def read_as(loader: DataLoader, probe: Callable[[], T]) -> T:
    """The result of ``probe``, which reads the dataset, from a worker if ``loader`` has any.

    A dataset may need its ``worker_init_fn``, or open a handle that forked workers must not share.
    """
    if not loader.num_workers:
        with randomness.preserved(randomness.generators_in([loader.dataset, loader.collate_fn])):
            return probe()
    options = worker_options(loader)
    options.update(num_workers=1, persistent_workers=False, pin_memory=False)
    source = _Probing(loader.dataset, probe)
    [result] = DataLoader(
        source, None, sampler=[0], collate_fn=unchanged, generator=torch.Generator(), **options
    )
    return result


class Feed:
    """A sampler whose requests can be replaced while persistent workers live on."""

    requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class StandIn:
    """Base of the datasets that wrap a user's, which a ``worker_init_fn`` reaches through them."""

    wrapped: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)


class _Probing(StandIn, Dataset):
    def __init__(self, dataset: Any, probe: Callable[[], Any]) -> None:
        vars(self).update(wrapped=dataset, _probe=probe)

    def __getitem__(self, index: int) -> Any:
        return self._probe()


def unchanged(batch: Any) -> Any:
    return batch


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
