"""Exact resume for iterable datasets, and for loaders that are not torch's."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint, passes
from trainer.engine.data.base import (
    ALLOW_CHANGED_DATA,
    LoaderContext,
    Position,
    ResumableLoader,
    is_ordinary,
    is_stateful,
)
from trainer.engine.data.iterable_workers import START, Anchor, Item, IterableWorkers
from trainer.engine.data.passes import NEW_LANE, Pass
from trainer.engine.data.routes import Route, Routes
from trainer.engine.data.stream_state import signature

log = logging.getLogger("trainer")

# An endless stream cannot be counted to its end.
_MOST_COUNTED = 1000


class IterableLoader(ResumableLoader):
    """Continues from the stream's ``state_dict`` where that is shown to work, and otherwise reads it again.

    What a pass leaves behind for the next, such as an epoch counter, comes back by reading that pass's end.
    """

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self.lanes = IterableWorkers(loader)
        self.stream = self.lanes.stream
        self.stateful = is_stateful(self.stream)
        self.passes: list[Pass] = []
        try:
            own = len(loader)
        except (TypeError, NotImplementedError):
            own = -1
        shortest = int(self.ranks.all_reduce_numbers([own], "min")[0])
        self.estimate = None if shortest < 0 else shortest
        # Each worker rounds its last batch up, so with several the loader's length is too small.
        self.length = self.estimate if self.lanes.workers < 2 else None
        if self.length is not None:
            self._report_leftovers(own - shortest)

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        earlier = self._lasting_passes()
        if start is None:
            lanes = [NEW_LANE] * max(1, self.lanes.workers)
            record: Pass = {"epoch": self.epoch, "cycle": self.cycle, "first": None, "lanes": lanes}
            items = self._open(record, [START] * len(lanes))
        else:
            record = dict(start["pass"])
            items = self._return_by_state(record) if self.stateful else self._replay(record, going_on=True)
        self.passes = [*earlier, record]
        batches = self._follow(items, record)
        found = self._next_on_all_ranks(batches)
        while found is not None:
            batch, mark = found[0], {"passes": earlier, "pass": dict(record)}
            # A stream can end before its length, as when ranks split it. Lightning must know that in time.
            given = sum(lane["given"] for lane in record["lanes"])
            look_ahead = self.length is not None and given < self.limit
            if look_ahead:
                found = self._next_on_all_ranks(batches)
            yield batch, {**mark, "last": found is None}
            if not look_ahead:
                found = self._next_on_all_ranks(batches)

    def _next_on_all_ranks(self, batches: Iterator[list[Any]]) -> list[Any] | None:
        found = next(batches, None)
        if not self.ranks.all_reduce_numbers([found is None], "max")[0]:
            return found
        self._report_leftovers(0 if found is None else 1 + sum(1 for _ in islice(batches, _MOST_COUNTED - 1)))
        return None

    def _follow(self, items: Iterator[Item], record: Pass) -> Iterator[list[Any]]:
        """The batches of ``items``, with ``record`` kept up to date."""
        for found, note in items:
            record["lanes"] = lanes = list(record["lanes"])
            lanes[note.lane] = passes.advanced(lanes[note.lane], note, bool(found), self.lanes.window)
            if found:
                if record["first"] is None and not self.stateful:
                    record["first"] = fingerprint.digest(found)
                yield found

    def _open(self, record: Pass, anchors: list[Anchor]) -> Iterator[Item]:
        seed = self.seed_for("stream", self.ranks.rank, record["epoch"], record["cycle"])
        # Persistent workers keep the seed that they started with.
        worker_seed = self.seed_for("workers", self.ranks.rank) if self.lanes.persistent else seed
        return self.lanes.open(seed, worker_seed, anchors)

    def _replay(self, record: Pass, going_on: bool) -> Iterator[Item]:
        """The rest of a pass over a stream without a ``state_dict``, after reading up to there again."""
        lanes = record["lanes"]
        anchors = [START] * len(lanes)
        items, behind = self._open(record, anchors), passes.items_behind(record, anchors)
        expected = record["first"] if going_on else None
        for found, note in islice(items, behind):
            if going_on and not found and note.number < lanes[note.lane]["given"]:
                self._changed("is shorter than when the checkpoint was written")
            if found and expected is not None:
                if fingerprint.digest(found) != expected:
                    self._explain_difference(record, fingerprint.digest(found))
                expected = None
        return items

    def _routes(self, earlier: list[Pass], record: Pass, going_on: bool) -> Routes:
        def opener(record: Pass, anchors: list[Anchor]) -> Iterator[Item]:
            self._tell_epoch(record["epoch"])
            return self._open(record, anchors)

        # The other ranks wait meanwhile.
        seconds = self.ranks.timeout.total_seconds() / 4
        return Routes(self.lanes, opener, earlier, record, going_on, seconds)

    def _return_by_state(self, record: Pass) -> Iterator[Item]:
        """The rest of a pass over a stream with a ``state_dict``."""
        routes, name = self._routes(self.passes, record, going_on=True), type(self.stream).__name__
        route = routes.shortcut() or routes.whole_replay()
        if all(anchor is START for anchor in route.anchors) and self.ranks.rank == 0:
            log.info(f"{name} is read again up to the saved position, as its state_dict was not enough.")
        arrival = routes.follow(route)
        if arrival.same_batches and (routes.has_digests or arrival.same_state or not routes.states_expire):
            return arrival.rest
        log.warning(
            f"{name} does not repeat the batches before the checkpoint, from its state_dict or from its "
            "start. The run goes on from its state_dict, so this resume may not be exact."
        )
        return self._open(record, routes.latest)

    def _return_to_epoch_end(self) -> None:
        """Leaves a stream with a ``state_dict`` as the last of its passes did."""
        routes = self._routes(self.passes[:-1], self.passes[-1], going_on=False)
        if (route := routes.shortcut()) is not None:
            routes.follow(route)
        elif not routes.has_digests and routes.states_expire:
            # An older checkpoint has only its last pass, which may not be enough for a replay.
            routes.follow(Route([], routes.latest))
        elif not all(lane["untouched"] for record in self.passes for lane in record["lanes"]):
            routes.follow(routes.whole_replay())

    def _lasting_passes(self) -> list[Pass]:
        """Those of the passes so far that it may take to bring a new stream to this one's state."""
        if not self.passes or not self.lanes.keeps_stream:
            return []
        if self.stateful:
            return [*self.passes[:-3], *map(passes.without_states, self.passes[-3:-2]), *self.passes[-2:]]
        untouched = all(lane["untouched"] for lane in self.passes[-1]["lanes"])
        return self.passes[:-1] if untouched else self.passes

    def _between_epochs(self) -> Position:
        return {
            "passes": [dict(record) for record in self._lasting_passes()],
            "state": self.lanes.state.take(),
            "signature": self._signature(),
        }

    def _signature(self) -> str | None:
        return None if self.stateful or self.lanes.workers else signature(self.stream)

    def _restore(self, start: Position) -> None:
        self.passes = list(start["passes"])
        with randomness.preserved():
            if self.stateful:
                self._restore_stateful(start)
            # A data module's load_state_dict may have brought the stream here already.
            elif start.get("signature") is None or start["signature"] != self._signature():
                for record in self.passes:
                    self._tell_epoch(record["epoch"])
                    self._replay(record, going_on=False)
        self._tell_epoch(self.epoch)

    def _restore_stateful(self, start: Position) -> None:
        own = self.lanes.state
        if not start["over"]:
            for _, state in start["pass"]["lanes"][0]["anchors"][-1:]:
                own.drop_pending(state)
            return
        if start["state"]:
            own.drop_pending(start["state"])
        if self.passes:
            self._return_to_epoch_end()
        # A hook may have changed the stream after its last batch.
        if start["state"] and own.differs_from(start["state"]):
            own.load(start["state"])
        own.forget_load()

    def _tell_epoch(self, epoch: int | None) -> None:
        sampler: Any = getattr(self.loader, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)

    def _report_leftovers(self, own: int) -> None:
        counts = self.ranks.all_gather_object(own)
        if any(counts) and self.ranks.rank == 0:
            left = [
                f"{n}{' or more' * (n == _MOST_COUNTED)} on rank {rank}" for rank, n in enumerate(counts) if n
            ]
            log.warning(
                f"The epoch ends with the shortest rank's stream. Batches left over: {', '.join(left)}."
            )

    def _explain_difference(self, record: Pass, first: str) -> None:
        items = IterableWorkers(self.loader).open(
            seed := self.seed_for("stream", self.ranks.rank, record["epoch"], record["cycle"]),
            seed,
            [START] * len(record["lanes"]),
        )
        if fingerprint.digest(next((found for found, _ in items if found), None)) == first:
            self._changed("has changed since the checkpoint was written")
        log.warning("The training stream does not repeat what it gave before, so this resume is not exact.")

    def _changed(self, how: str) -> None:
        if not self.context.allow_changed_data:
            raise Refused(f"The training stream {how}. {ALLOW_CHANGED_DATA}")

    def layout(self) -> list[int | None]:
        return [*super().layout(), self.lanes.workers]

    def can_take_over(self, position: Position, layout: list[int | None]) -> bool:
        # A pass that was read to its end leaves the same stream behind at any batch size.
        ended = all(lane["ended"] for record in position["passes"] for lane in record["lanes"])
        return ended and layout[::2] == self.layout()[::2]

    def batches_left(self, position: Position) -> int:
        raise Refused(
            "trainer.devices, data.batch_size and data.num_workers cannot change in the middle of a stream, "
            "because it decides itself who gets which sample. Keep them, or resume from a checkpoint at an "
            "epoch's end."
        )

    def take_fingerprint(self) -> str:
        # A stateful stream's arrays may be its state, such as a shuffle buffer.
        state = self.stream.state_dict() if self.stateful else None
        own = {fingerprint.digest(value) for value in fingerprint.contents(state)}
        held = map(fingerprint.digest, fingerprint.contents(getattr(self.stream, "dataset", self.stream)))
        return fingerprint.digest([digest for digest in held if digest not in own])

    def caveats(self) -> list[str]:
        name, notes = type(self.stream).__name__, []
        if not self.stateful:
            notes.append(
                f"{name} has no state_dict, so a resume reads it again up to the saved position, and is "
                "exact only if it gives the same samples again."
            )
        if getattr(self.loader, "num_workers", 0) and not is_ordinary(self.loader):
            notes.append(
                f"Resume may not be exact: {name} runs its own workers, whose random state is not saved."
            )
        return notes

    def generators(self) -> list[Any]:
        return [] if self.lanes.workers else randomness.generators_in(self.stream)

    def close(self) -> None:
        self.lanes.close()
