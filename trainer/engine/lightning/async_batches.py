"""Reads an asynchronous worker's shard of the data, pass after pass, independently of the run's epochs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pytorch_lightning.utilities import CombinedLoader

from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop

T = TypeVar("T")


class _LocalRanks(Ranks):
    """Answers collectives as if every rank had this one's value. The others are elsewhere in their data."""

    def all_reduce_numbers(self, values: Sequence[float], op: str = "sum") -> list[float]:
        return list(values)

    def broadcast_object(self, value: T) -> T:
        return value

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.size


class WorkerBatches:
    """Takes the place of Lightning's data fetcher, and starts the loaders again whenever they end.

    A *round* is one pass of this worker over its shard. The loaders take its number for their epoch.
    """

    def __init__(self, fit: ExactFitLoop) -> None:
        self.fit = fit
        self.length: float = 0
        """The number of batches in a round."""
        self.round = -1
        self.in_round = 0
        """How many batches this worker has read in the round."""
        self.in_epoch = 0
        """How many batches this worker has trained on in the run's epoch."""
        self._loader: CombinedLoader | None = None
        self._iterator: Iterator[Any] | None = None
        self._prefetched: Any = None

    def begin_epoch(self) -> None:
        """Runs on all ranks at the start of an epoch. It waits for the others only if the loaders are new."""
        fit = self.fit
        if not fit.resuming:
            self.in_epoch = 0
        loader = fit._combined_loader
        if loader is None or loader is self._loader:
            return
        self._loader = loader
        self.length = fit.loader_length()
        self._iterator = None
        self._prefetched = None
        cursors = [each.cursor for each in fit.loaders if each.cursor is not None]
        self.round = max(
            [self.round, *(cursor["epoch"] for cursor in cursors if cursor["epoch"] is not None)]
        )
        if any(not cursor["over"] for cursor in cursors):
            self._iterator = iter(loader)
        if not fit.strategy.ranks.all_reduce_numbers([bool(cursors)], "max")[0]:
            # All ranks fetch their first batch together, so that the loaders can check their common order.
            self._prefetched = self._fetch()
        for each in fit.loaders:
            each.context = replace(each.context, ranks=_LocalRanks(each.ranks.rank, each.ranks.size))

    def _fetch(self) -> Any:
        item = None
        if self._iterator is not None and self.in_round < self.length:
            item = next(self._iterator, None)
        if item is None:
            item = next(self._begin_round(), None)
        if item is None:
            raise Refused(
                f"data: worker {self.fit.trainer.global_rank} has no batch in pass {self.round + 1} over its "
                "data. Give every worker some, in a loader that can be read again."
            )
        self.in_round += 1
        return item

    def _begin_round(self) -> Iterator[Any]:
        assert self._loader is not None
        self.round += 1
        self.in_round = 0
        for loader in self.fit.loaders:
            loader.set_sampler_epoch(self.round)
            loader.begin_epoch(self.round)
        self._iterator = iter(self._loader)
        return self._iterator

    def __next__(self) -> Any:
        item = self._prefetched or self._fetch()
        self._prefetched = None
        self.in_epoch += 1
        self.fit.reseed("batch", self.fit.total_batch_idx)
        return item

    @property
    def done(self) -> bool:
        """Whether the batch that is about to begin is the epoch's last."""
        return self.fit.epoch_loop.batch_progress.current.ready + 1 >= self.fit.max_batches

    def state_dict(self) -> dict[str, int]:
        return {"round": self.round, "in_round": self.in_round, "in_epoch": self.in_epoch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.round = state.get("round", self.round)
        self.in_round = state["in_round"]
        self.in_epoch = state["in_epoch"]
