"""A worker's own data, read round after round whatever the run's epochs do."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lightning_fabric.utilities.data import _set_sampler_epoch

from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks

if TYPE_CHECKING:
    from trainer.engine.lightning.async_loops import AsyncFitLoop

T = TypeVar("T")


class _Unconsulted(Ranks):
    """Takes the other ranks to agree with this one. They are at other places in their data."""

    def all_reduce_numbers(self, values: Sequence[float], op: str = "sum") -> list[float]:
        return list(values)

    def broadcast_object(self, value: T) -> T:
        return value

    def all_gather_object(self, value: T) -> list[T]:
        return [value] * self.size


class WorkerBatches:
    """Stands where Lightning expects a data fetcher."""

    def __init__(self, fit: "AsyncFitLoop") -> None:
        self.fit = fit
        self.round, self.in_round, self.in_epoch = -1, 0, 0
        self.source: Any = None
        self.batches: Iterator[Any] | None = None
        self.ahead: Any = None

    def begin_epoch(self) -> None:
        """All ranks call this. It waits for them only if the loaders are new."""
        fit = self.fit
        self.in_epoch *= fit.resuming
        if self.source is fit._combined_loader:
            return
        self.source, self.batches, self.ahead = fit._combined_loader, None, None
        marks = [loader.mark for loader in fit.loaders if loader.mark is not None]
        self.round = max([self.round, *(mark["epoch"] for mark in marks if mark["epoch"] is not None)])
        if any(not mark["over"] for mark in marks):
            self.batches = iter(self.source)
        if not fit.strategy.ranks.all_reduce_numbers([bool(marks)], "max")[0]:
            # Together, so that the loaders can check that the ranks deal from one order.
            self.ahead = self._fetch()
        for loader in fit.loaders:
            loader.context = replace(loader.context, ranks=_Unconsulted(loader.ranks.rank, loader.ranks.size))

    def _fetch(self) -> Any:
        item = None
        if self.batches is not None and self.in_round < self.fit.own_length:
            item = next(self.batches, None)
        if item is None:
            self.round, self.in_round = self.round + 1, 0
            for loader in self.fit.loaders:
                _set_sampler_epoch(loader, self.round)
                loader.begin_epoch(self.round)
            self.batches = iter(self.source)
            item = next(self.batches, None)
        if item is None:
            raise Refused(
                f"data: worker {self.fit.trainer.global_rank} has no batch in round {self.round + 1} of its "
                "data. Give every worker some, in a loader that can be read again."
            )
        self.in_round += 1
        return item

    def __next__(self) -> Any:
        item, self.ahead = self.ahead or self._fetch(), None
        self.in_epoch += 1
        self.fit.reseed("batch", self.fit.total_batch_idx)
        return item

    @property
    def done(self) -> bool:
        """Whether the batch that is about to begin is the epoch's last."""
        return self.fit.epoch_loop.batch_progress.current.ready + 1 >= self.fit.max_batches

    def state_dict(self) -> dict[str, int]:
        return {"round": self.round, "in_round": self.in_round, "in_epoch": self.in_epoch}
