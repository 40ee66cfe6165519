"""Exact resume for iterable datasets, and for loaders that are not torch's."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint
from trainer.engine.data.lanes import Anchor, Item, Lanes, set_stream_state, signature, stream_state
from trainer.engine.data.resumable import (
    ALLOW_CHANGED_DATA,
    LoaderContext,
    Position,
    ResumableLoader,
    is_ordinary,
    is_stateful,
)

log = logging.getLogger("trainer")

# An endless stream cannot be counted to its end.
_MOST_COUNTED = 1000

Pass = dict[str, Any]
"""How far one pass over the stream has come: its epoch, its cycle, and an entry for each lane."""

_NEW_LANE: dict[str, Any] = {"given": 0, "anchors": [], "ended": False, "untouched": False}


class StreamLoader(ResumableLoader):
    """Continues from the stream's latest ``state_dict`` if it has one, and otherwise reads it again.

    What a pass leaves behind for the next, such as an epoch counter, comes back by reading that pass's end.
    """

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self.lanes = Lanes(loader)
        self.stream = self.lanes.stream
        self.stateful = is_stateful(self.stream)
        self.passes: list[Pass] = []
        try:
            own = len(loader)
        except (TypeError, NotImplementedError):
            own = -1
        shortest = int(self.ranks.combine([own], "min")[0])
        self.estimate = None if shortest < 0 else shortest
        # Each worker rounds its last batch up, so with several the loader's length is too small.
        self.length = self.estimate if self.lanes.workers < 2 else None
        if self.length is not None:
            self._report_leftovers(own - shortest)

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        earlier = self._lasting_passes()
        if start is None:
            lanes = [_NEW_LANE] * max(1, self.lanes.workers)
            record: Pass = {"epoch": self.epoch, "cycle": self.cycle, "first": None, "lanes": lanes}
        else:
            record = dict(start["pass"])
        self.passes = [*earlier, record]
        batches = self._follow(self._reopen(record, going_on=True), record)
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
        if not self.ranks.combine([found is None], "max")[0]:
            return found
        self._report_leftovers(0 if found is None else 1 + sum(1 for _ in islice(batches, _MOST_COUNTED - 1)))
        return None

    def _follow(self, items: Iterator[Item], record: Pass) -> Iterator[list[Any]]:
        """The batches of ``items``, with ``record`` kept up to date."""
        for found, note in items:
            record["lanes"] = lanes = list(record["lanes"])
            lane = lanes[note.lane] = dict(lanes[note.lane])
            lane.update(given=note.number + len(found), ended=not found, untouched=note.untouched)
            if note.state is not None:
                lane["anchors"] = [*lane["anchors"][-1:], (lane["given"], note.state)]
            if found:
                if record["first"] is None and not self.stateful:
                    record["first"] = fingerprint.digest(found)
                yield found

    def _open(self, record: Pass, anchors: list[Anchor]) -> Iterator[Item]:
        seed = self.seed_for("stream", self.ranks.rank, record["epoch"], record["cycle"])
        # Persistent workers keep the seed that they started with.
        worker_seed = self.seed_for("workers", self.ranks.rank) if self.lanes.persistent else seed
        return self.lanes.open(seed, worker_seed, anchors)

    def _reopen(self, record: Pass, going_on: bool) -> Iterator[Item]:
        """The pass from where ``record`` has it, reached from the nearest anchors."""
        lanes = record["lanes"]
        anchors = [_anchor(lane, going_on) for lane in lanes]
        items = self._open(record, anchors)
        behind = sum(lane["given"] + lane["ended"] - at for lane, (at, _) in zip(lanes, anchors, strict=True))
        expected = record["first"] if going_on else None
        for found, note in islice(items, None if all(lane["ended"] for lane in lanes) else behind):
            if going_on and not found and note.number < lanes[note.lane]["given"]:
                self._changed("is shorter than when the checkpoint was written")
            if found and expected is not None:
                if fingerprint.digest(found) != expected:
                    self._explain_difference(record, fingerprint.digest(found))
                expected = None
        return items

    def _lasting_passes(self) -> list[Pass]:
        """Those of the passes so far that it takes to bring a new stream to this one's state."""
        if not self.passes or (self.lanes.workers and not self.lanes.persistent):
            return []
        lanes = self.passes[-1]["lanes"]
        if all(lane["untouched"] for lane in lanes):
            return self.passes[:-1]
        return self.passes[-1:] if _anchored(lanes, going_on=False) else self.passes

    def _between_epochs(self) -> Position:
        return {
            "passes": [dict(record) for record in self._lasting_passes()],
            "state": stream_state(self.stream),
            "signature": self._signature(),
        }

    def _signature(self) -> str | None:
        return None if self.stateful or self.lanes.workers else signature(self.stream)

    def _restore(self, start: Position) -> None:
        self.passes = list(start["passes"])
        # A data module's load_state_dict may have brought the stream here already.
        there = start.get("signature") is not None and start["signature"] == self._signature()
        if not there and (start["over"] or not _anchored(start["pass"]["lanes"], going_on=True)):
            with randomness.preserved():
                for record in self.passes:
                    self._tell_epoch(record["epoch"])
                    self._reopen(record, going_on=False)
            self._tell_epoch(self.epoch)
        # A hook may have changed the stream after its last batch.
        state = start.get("state")
        if (
            state
            and self.stateful
            and fingerprint.digest(state) != fingerprint.digest(stream_state(self.stream))
        ):
            set_stream_state(self.stream, state)

    def _tell_epoch(self, epoch: int | None) -> None:
        sampler: Any = getattr(self.loader, "sampler", None)
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)

    def _report_leftovers(self, own: int) -> None:
        counts = self.ranks.collect(own)
        if any(counts) and self.ranks.rank == 0:
            left = [
                f"{n}{' or more' * (n == _MOST_COUNTED)} on rank {rank}" for rank, n in enumerate(counts) if n
            ]
            log.warning(
                f"The epoch ends with the shortest rank's stream. Batches left over: {', '.join(left)}."
            )

    def _explain_difference(self, record: Pass, first: str) -> None:
        items = Lanes(self.loader).open(
            seed := self.seed_for("stream", self.ranks.rank, record["epoch"], record["cycle"]),
            seed,
            [(0, None)] * len(record["lanes"]),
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


def _anchor(lane: dict[str, Any], going_on: bool) -> Anchor:
    # A state that is loaded and not read from would carry over into the next pass.
    usable = [at for at in lane["anchors"] if going_on or lane["ended"] or at[0] < lane["given"]]
    return tuple(usable[-1]) if usable else (0, None)


def _anchored(lanes: list[dict[str, Any]], going_on: bool) -> bool:
    return all(_anchor(lane, going_on)[1] is not None for lane in lanes)
