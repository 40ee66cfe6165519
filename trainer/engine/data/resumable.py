"""What every training loader under exact resume has in common."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from trainer.chain import randomness
from trainer.chain.ranks import Ranks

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

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        self.loader, self.context = loader, context
        self.number = 0
        """Its place among several training loaders."""
        self.epoch: int | None = None
        self.cycle = -1
        """Lightning starts a shorter loader again while a longer one lasts."""
        self.share = 1.0
        """The size of the latest batch against the mean over ranks."""
        self._pending: Position | None = None
        self._trail: deque[Position] = deque(maxlen=2)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    @property
    def ranks(self) -> Ranks:
        return self.context.ranks

    def seed_for(self, *keys: object) -> int:
        return randomness.derive(self.context.seed(), self.number, self.epoch, self.cycle, *keys)

    def begin_epoch(self, epoch: int) -> None:
        self.epoch, self.cycle = epoch, -1
        self._trail.clear()

    def __iter__(self) -> Iterator[Any]:
        if self.epoch is None:
            return
        start, self._pending = self._pending, None
        if start is None or start["over"]:
            self.cycle += 1
        else:
            self.cycle = start["cycle"]
        for batch, mark in self._read(start):
            self._trail.append({**mark, "epoch": self.epoch, "cycle": self.cycle, "over": False})
            yield batch

    def position(self, unused: int, epoch_over: bool) -> Position:
        """Where to go on from, leaving out the last ``unused`` batches."""
        if self._pending is not None:
            return self._pending
        if epoch_over or len(self._trail) <= unused:
            return {**self._between_epochs(), "epoch": self.epoch, "cycle": -1, "over": True}
        return self._trail[-1 - unused]

    def load(self, position: Position) -> None:
        self._pending, self.epoch, self.cycle = position, position["epoch"], -1
        if not position["over"]:
            self._trail.append(position)

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        """Batches from ``start`` on, each with the position that follows it."""
        raise NotImplementedError

    def _between_epochs(self) -> Position:
        raise NotImplementedError

    def layout(self) -> list[int | None]:
        """What the meaning of a batch count depends on."""
        return [self.ranks.size, getattr(self.loader, "batch_size", None)]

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
    )
    return {name: getattr(loader, name) for name in names}


class StandIn:
    """Base of the datasets that wrap a user's, which a ``worker_init_fn`` reaches through them."""

    wrapped: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "wrapped":
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.wrapped, name, value)


def unchanged(batch: Any) -> Any:
    return batch


def is_stateful(value: Any) -> bool:
    return callable(getattr(value, "state_dict", None)) and callable(getattr(value, "load_state_dict", None))
