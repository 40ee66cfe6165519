"""Exact resume for iterable datasets, and for loaders that are not torch's."""

import copy
import logging
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.resumable import (
    ALLOW_CHANGED_DATA,
    LoaderContext,
    Position,
    ResumableLoader,
    StandIn,
    is_ordinary,
    is_stateful,
    unchanged,
    worker_options,
)

log = logging.getLogger("trainer")

# An endless stream cannot be counted to its end.
_MOST_COUNTED = 1000

Lanes = list[tuple[int, Any]]
"""For each worker: the batches it has given, and the stream's ``state_dict`` after the last of them."""


class StreamLoader(ResumableLoader):
    """Continues through the stream's ``state_dict`` if it has one, and otherwise reads it again."""

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self.ordinary = is_ordinary(loader)
        self.stream = loader.dataset if self.ordinary else loader
        self.workers = loader.num_workers if self.ordinary else 0
        self.stateful = is_stateful(self.stream)
        self.history: list[list[int]] = []
        """Epoch, cycle and batches read of each pass. A stream that hides its state is taken through them."""
        self.length = self._common_length()

    def _common_length(self) -> int | None:
        try:
            own = len(self.loader)
        except (TypeError, NotImplementedError):
            own = -1
        # Each worker rounds its last batch up, so with several the loader's length is only an estimate.
        shortest = int(self.ranks.combine([-1 if self.workers > 1 else own], "min")[0])
        if shortest >= 0:
            self._report_leftovers(own - shortest)
        return None if shortest < 0 else shortest

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("the stream has no length")
        return self.length

    def _open(self, lanes: Lanes) -> Iterator[tuple[int, Any, Any]]:
        """Each batch with its lane and the state after it, in the order of a run that never stopped."""
        source = _Source(self, lanes)
        if not self.workers:
            return (item for item in source if item[1] is not None)
        generator = torch.Generator().manual_seed(self.seed_for("workers", self.ranks.rank))
        options = worker_options(self.loader)
        return _in_turn(
            iter(DataLoader(source, None, collate_fn=unchanged, generator=generator, **options)), lanes
        )

    def _fresh_lanes(self) -> Lanes:
        return [(0, None)] * max(1, self.workers)

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        if start is not None:
            self._restore(start)
        under_way = start is not None and not start["over"]
        mark = {"history": copy.deepcopy(self.history), "generators": self._generator_states(), "first": None}
        self.history.append(record := [self.epoch or 0, self.cycle, 0])
        lanes = list(start["lanes"]) if start and under_way and self.stateful else self._fresh_lanes()
        replayed = sum(done for done, _ in start["lanes"]) if start and under_way and not self.stateful else 0
        items = self._open(lanes)
        for number in count():
            item = next(items, None)
            if item is None and number == 0 and self.stateful and not under_way:
                # A state saved at the end of a pass can make the next pass empty.
                item = next(items := self._open(lanes), None)
            if number >= replayed and self._some_rank_ended(item, items, record):
                return
            if item is None:
                self._changed("is shorter than when the checkpoint was written")
                self._some_rank_ended(item, items, record)
                return
            lane, (batch,), state = item
            record[2] += 1
            lanes[lane] = lanes[lane][0] + 1, state
            if number == 0 and not self.stateful:
                mark["first"] = fingerprint.digest(batch)
                if start and replayed and mark["first"] != start["first"]:
                    self._explain_difference(mark["first"])
            if number >= replayed:
                yield batch, {**mark, "lanes": list(lanes), "live": self._generator_states()}

    def _some_rank_ended(self, item: Any, items: Iterator[Any], record: list[int]) -> bool:
        if not self.ranks.combine([item is None], "max")[0]:
            return False
        left = 0 if item is None else 1 + sum(1 for _ in islice(items, _MOST_COUNTED - 1))
        # The attempt that found the end counts too: it runs the code after the stream's loop.
        record[2] += left + (left < _MOST_COUNTED)
        self._report_leftovers(left)
        return True

    def _report_leftovers(self, own: int) -> None:
        counts = self.ranks.collect(own)
        if any(counts) and self.ranks.rank == 0:
            left = [
                f"{n}{' or more' * (n == _MOST_COUNTED)} on rank {rank}" for rank, n in enumerate(counts) if n
            ]
            log.warning(
                f"The epoch ends with the shortest rank's stream. Batches left over: {', '.join(left)}."
            )

    def _explain_difference(self, first: str) -> None:
        again = next(self._open(self._fresh_lanes()), None)
        if again is not None and fingerprint.digest(again[1][0]) == first:
            self._changed("has changed since the checkpoint was written")
        log.warning("The training stream does not repeat what it gave before, so this resume is not exact.")

    def _changed(self, how: str) -> None:
        if not self.context.allow_changed_data:
            raise Refused(f"The training stream {how}. {ALLOW_CHANGED_DATA}")

    def _generator_states(self) -> list[Any]:
        return [randomness.get_state(generator) for generator in randomness.generators_in(self.stream)]

    def _restore(self, start: Position) -> None:
        if self.workers:
            return
        epoch, cycle = self.epoch, self.cycle
        for self.epoch, self.cycle, batches in [] if self.stateful else start["history"]:
            self._tell_epoch()
            deque(islice(self._open(self._fresh_lanes()), batches), maxlen=0)
        self.epoch, self.cycle, self.history = epoch, cycle, copy.deepcopy(start["history"])
        self._tell_epoch()
        if start["over"] and self.stateful and start["state"] is not None:
            self.stream.load_state_dict(copy.deepcopy(start["state"]))
        states = start["live" if self.stateful and not start["over"] else "generators"]
        for generator, state in zip(randomness.generators_in(self.stream), states, strict=False):
            randomness.set_state(generator, state)

    def _tell_epoch(self) -> None:
        sampler = getattr(self.loader, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.epoch)  # type: ignore[union-attr]

    def _between_epochs(self) -> Position:
        state = copy.deepcopy(self.stream.state_dict()) if self.stateful and not self.workers else None
        return {
            "history": copy.deepcopy(self.history),
            "generators": self._generator_states(),
            "state": state,
        }

    def layout(self) -> list[int | None]:
        return [*super().layout(), self.workers]

    def batches_left(self, position: Position) -> int:
        raise Refused(
            "trainer.devices, data.batch_size and data.num_workers cannot change in the middle of a stream, "
            "because it decides itself who gets which sample. Keep them, or resume from a checkpoint at an epoch's end."
        )

    def take_fingerprint(self) -> str:
        return fingerprint.of_contents(getattr(self.stream, "dataset", self.stream))

    def caveats(self) -> list[str]:
        name, notes = type(self.stream).__name__, []
        if not self.stateful:
            notes.append(
                f"{name} has no state_dict, so a resume reads it again up to the saved position, and is exact "
                "only if it gives the same samples again."
            )
        if getattr(self.loader, "num_workers", 0) and not self.ordinary:
            notes.append(
                f"Resume may not be exact: {name} runs its own workers, whose random state is not saved."
            )
        return notes


class _Source(StandIn, IterableDataset):
    """Gives (lane, (batch,), state), each batch under a seed of its own, and then (lane, None, None)."""

    def __init__(self, owner: StreamLoader, lanes: Lanes) -> None:
        loader = owner.loader
        vars(self).update(
            wrapped=owner.stream,
            _lanes=list(lanes),
            _seed=owner.seed_for("stream", owner.ranks.rank),
            _batching=(loader.batch_size, loader.drop_last) if owner.ordinary else (None, False),
            _collate=loader.collate_fn if owner.ordinary else unchanged,
        )

    def __iter__(self) -> Iterator[tuple[int, Any, Any]]:
        worker = get_worker_info()
        lane = worker.id if worker else 0
        done, state = self._lanes[lane]
        stream, (size, drop_last) = self.wrapped, self._batching
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state["stream"]))
        samples = None
        for number in () if state and state["ended"] else count(done):
            randomness.reseed(randomness.derive(self._seed, lane, number))
            samples = iter(stream) if samples is None else samples
            chunk = list(islice(samples, size or 1))
            if not chunk or (drop_last and len(chunk) < size):
                break
            batch = self._collate(chunk if size else chunk[0])
            # A short batch has run the stream to its end, where it may have rewound itself.
            ended = len(chunk) < (size or 1)
            state = (
                {"stream": copy.deepcopy(stream.state_dict()), "ended": ended}
                if is_stateful(stream)
                else None
            )
            yield lane, (batch,), state
            if ended:
                break
        yield lane, None, None


def _in_turn(items: Iterator[Any], lanes: Lanes) -> Iterator[tuple[int, Any, Any]]:
    """New workers always start with the first, but the run may have stopped in the middle of a round."""
    done = {lane: given for lane, (given, _) in enumerate(lanes)}
    waiting: dict[int, deque[Any]] = {lane: deque() for lane in done}
    while done:
        lane = min(done, key=lambda lane: (done[lane], lane))
        while not waiting[lane]:
            item = next(items)
            waiting[item[0]].append(item)
        item = waiting[lane].popleft()
        if item[1] is None:
            del done[lane]
        else:
            done[lane] += 1
            yield item
