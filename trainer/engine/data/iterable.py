"""Exact resume for streams: iterable datasets, and loaders that are not torch's."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

from trainer.chain import Refused, randomness
from trainer.engine.data import fingerprint, passes
from trainer.engine.data.base import (
    ALLOW_CHANGED_DATA,
    Layout,
    LoaderContext,
    Position,
    ResumableLoader,
    is_ordinary,
    is_stateful,
)
from trainer.engine.data.iterable_workers import START, Item, IterableWorkers, StreamSnapshot
from trainer.engine.data.passes import Pass
from trainer.engine.data.replay import ReplayPlan, ReplayPlanner
from trainer.engine.data.stream_state import signature

log = logging.getLogger("trainer")

# Leftover batches are counted only up to here, because a stream may be endless.
_MAX_COUNTED = 1000


class IterableLoader(ResumableLoader):
    """Continues from the stream's ``state_dict`` where that is shown to work, and otherwise reads it again.

    What a pass leaves behind for the next, such as an epoch counter, is restored by reading that pass's end.
    """

    def __init__(self, loader: Any, context: LoaderContext) -> None:
        super().__init__(loader, context)
        self.workers = IterableWorkers(loader)
        self.stream = self.workers.stream
        self.stateful = is_stateful(self.stream)
        self.passes: list[Pass] = []
        try:
            own_length = len(loader)
        except (TypeError, NotImplementedError):
            own_length = -1
        shortest = int(self.ranks.all_reduce_numbers([own_length], "min")[0])
        self.estimate = None if shortest < 0 else shortest
        # Each worker may end with a short batch, so with several workers the loader's length is too small.
        self.length = self.estimate if self.workers.processes < 2 else None
        if self.length is not None:
            self._report_leftovers(own_length - shortest)

    # Reading

    def _read(self, start: Position | None) -> Iterator[tuple[Any, Position]]:
        earlier = self._passes_to_keep()
        if start is None:
            progress = [passes.NO_PROGRESS] * max(1, self.workers.processes)
            record: Pass = {"epoch": self.epoch, "cycle": self.cycle, "first": None, "lanes": progress}
            items = self._open(record, passes.start_snapshots(record))
        else:
            record = dict(start["pass"])
            items = self._resume_from_state(record) if self.stateful else self._replay(record, mid_pass=True)
        self.passes = [*earlier, record]
        batches = self._recorded(items, record)
        found = self._next_on_all_ranks(batches)
        while found is not None:
            batch = found[0]
            position = {"passes": earlier, "pass": dict(record)}
            # A stream can end before its length, as when ranks split it. Lightning must know that in time.
            given = sum(progress["given"] for progress in record["lanes"])
            look_ahead = self.length is not None and given < self.limit
            if look_ahead:
                found = self._next_on_all_ranks(batches)
            yield batch, {**position, "last": found is None}
            if not look_ahead:
                found = self._next_on_all_ranks(batches)

    def _open(self, record: Pass, snapshots: list[StreamSnapshot]) -> Iterator[Item]:
        seed = self._seed_of(record)
        # Persistent workers keep the seed that they started with.
        worker_seed = self.seed_for("workers", self.ranks.rank) if self.workers.persistent else seed
        return self.workers.open(seed, worker_seed, snapshots)

    def _seed_of(self, record: Pass) -> int:
        return self.seed_for("stream", self.ranks.rank, record["epoch"], record["cycle"])

    def _recorded(self, items: Iterator[Item], record: Pass) -> Iterator[list[Any]]:
        """Yields each batch of ``items`` in a list of one, and keeps ``record`` up to date."""
        for found, info in items:
            # A new list, because earlier positions hold the old one.
            progress = record["lanes"] = list(record["lanes"])
            progress[info.worker] = passes.advanced(
                progress[info.worker], info, bool(found), self.workers.batches_to_verify
            )
            if found:
                if record["first"] is None and not self.stateful:
                    record["first"] = fingerprint.digest(found)
                yield found

    def _next_on_all_ranks(self, batches: Iterator[list[Any]]) -> list[Any] | None:
        """Returns the next of ``batches``, or None if any rank has run out."""
        found = next(batches, None)
        if not self.ranks.all_reduce_numbers([found is None], "max")[0]:
            return found
        self._report_leftovers(0 if found is None else 1 + sum(1 for _ in islice(batches, _MAX_COUNTED - 1)))
        return None

    def _report_leftovers(self, own_count: int) -> None:
        counts = self.ranks.all_gather_object(own_count)
        if any(counts) and self.ranks.rank == 0:
            left = ", ".join(
                f"{n} or more on rank {rank}" if n == _MAX_COUNTED else f"{n} on rank {rank}"
                for rank, n in enumerate(counts)
                if n
            )
            log.warning(f"The epoch ends with the shortest rank's stream. Batches left over: {left}.")

    def close(self) -> None:
        self.workers.close()

    # Saving

    def _between_epochs(self) -> Position:
        return {
            "passes": [dict(record) for record in self._passes_to_keep()],
            "state": self.workers.state.take(),
            "signature": self._signature(),
        }

    def _passes_to_keep(self) -> list[Pass]:
        """Returns the passes that may have to be read again to bring a new stream to this one's state."""
        if not self.passes or not self.workers.keeps_stream:
            return []
        if self.stateful:
            # Only the last two passes keep their states. Those before the third last have lost theirs.
            return [*self.passes[:-3], *map(passes.without_states, self.passes[-3:-2]), *self.passes[-2:]]
        return self.passes[:-1] if passes.left_stream_unchanged(self.passes[-1]) else self.passes

    def _signature(self) -> str | None:
        return None if self.stateful or self.workers.processes else signature(self.stream)

    # Resuming

    def _restore(self, start: Position) -> None:
        self.passes = list(start["passes"])
        with randomness.preserved():
            if self.stateful:
                self._restore_stateful(start)
            # A data module's load_state_dict may have brought the stream here already.
            elif start.get("signature") is None or start["signature"] != self._signature():
                for record in self.passes:
                    self.set_sampler_epoch(record["epoch"])
                    self._replay(record, mid_pass=False)
        self.set_sampler_epoch(self.epoch)

    def _replay(self, record: Pass, mid_pass: bool) -> Iterator[Item]:
        """Reads a stream without a ``state_dict`` up to the position of ``record``, and returns the rest.

        With ``mid_pass`` the run continues inside this pass, so what is read is compared with the record.
        """
        start = passes.start_snapshots(record)
        items = self._open(record, start)
        first_digest = record["first"] if mid_pass else None
        for found, info in islice(items, passes.items_behind(record, start)):
            if mid_pass and not found and info.number < record["lanes"][info.worker]["given"]:
                self._refuse_change("is shorter than when the checkpoint was written")
            if found and first_digest is not None:
                if fingerprint.digest(found) != first_digest:
                    self._explain_difference(record, fingerprint.digest(found))
                first_digest = None
        return items

    def _explain_difference(self, record: Pass, first_digest: str) -> None:
        """Reads the first batch once more. If it is the same again, the stream is not random but changed."""
        seed = self._seed_of(record)
        items = IterableWorkers(self.loader).open(seed, seed, passes.start_snapshots(record))
        if fingerprint.digest(next((found for found, _ in items if found), None)) == first_digest:
            self._refuse_change("has changed since the checkpoint was written")
        log.warning("The training stream does not repeat what it gave before, so this resume is not exact.")

    def _refuse_change(self, how: str) -> None:
        if not self.context.allow_changed_data:
            raise Refused(f"The training stream {how}. {ALLOW_CHANGED_DATA}")

    def _restore_stateful(self, start: Position) -> None:
        stream_state = self.workers.state
        if not start["over"]:
            # The state is loaded when the pass is opened, by _resume_from_state.
            if snapshots := start["pass"]["lanes"][0]["anchors"]:
                _, state = snapshots[-1]
                stream_state.drop_pending(state)
            return
        if start["state"]:
            stream_state.drop_pending(start["state"])
        if self.passes:
            self._return_to_epoch_end()
        # A hook may have changed the stream after its last batch.
        if start["state"] and stream_state.differs_from(start["state"]):
            stream_state.load(start["state"])
        stream_state.forget_load()

    def _resume_from_state(self, record: Pass) -> Iterator[Item]:
        """Returns the rest of a pass over a stream with a ``state_dict``."""
        name = type(self.stream).__name__
        planner = self._planner(self.passes, record, mid_pass=True)
        plan = planner.shortcut() or planner.full_replay()
        if all(snapshot is START for snapshot in plan.snapshots) and self.ranks.rank == 0:
            log.info(f"{name} is read again up to the saved position, as its state_dict was not enough.")
        result = planner.follow(plan)
        if result.same_batches and (planner.has_digests or result.same_state or not planner.states_expire):
            return result.rest
        log.warning(
            f"{name} does not repeat the batches before the checkpoint, from its state_dict or from its "
            "start. The run goes on from its state_dict, so this resume may not be exact."
        )
        return self._open(record, planner.latest)

    def _return_to_epoch_end(self) -> None:
        """Leaves a stream with a ``state_dict`` as the last of its passes did."""
        planner = self._planner(self.passes[:-1], self.passes[-1], mid_pass=False)
        plan = planner.shortcut()
        if plan is not None:
            planner.follow(plan)
        elif not planner.has_digests and planner.states_expire:
            # An older checkpoint has only its last pass, which may not be enough for a replay.
            planner.follow(ReplayPlan([], planner.latest))
        elif not all(map(passes.left_stream_unchanged, self.passes)):
            planner.follow(planner.full_replay())

    def _planner(self, earlier: list[Pass], record: Pass, mid_pass: bool) -> ReplayPlanner:
        def open_pass(record: Pass, snapshots: list[StreamSnapshot]) -> Iterator[Item]:
            self.set_sampler_epoch(record["epoch"])
            return self._open(record, snapshots)

        # The other ranks wait during a trial, and must not time out.
        trial_seconds = self.ranks.timeout.total_seconds() / 4
        return ReplayPlanner(self.workers, open_pass, earlier, record, mid_pass, trial_seconds)

    def generators(self) -> list[randomness.AnyGenerator]:
        return [] if self.workers.processes else randomness.generators_in(self.stream)

    def layout(self) -> Layout:
        return [*super().layout(), self.workers.processes]

    def can_take_over(self, position: Position, layout: Layout) -> bool:
        # A pass that was read to its end leaves the same stream behind at any batch size.
        ended = all(progress["ended"] for record in position["passes"] for progress in record["lanes"])
        ranks, _, processes = layout
        return ended and (ranks, processes) == (self.ranks.size, self.workers.processes)

    def batches_left(self, position: Position) -> int:
        raise Refused(
            "trainer.devices, data.batch_size and data.num_workers cannot change in the middle of a stream, "
            "because it decides itself who gets which sample. Keep them, or resume from a checkpoint at an "
            "epoch's end."
        )

    def take_fingerprint(self) -> str:
        # A stateful stream's arrays may be its state, such as a shuffle buffer, and not its data.
        state = self.stream.state_dict() if self.stateful else None
        in_state = {fingerprint.digest(value) for value in fingerprint.contents(state)}
        held = map(fingerprint.digest, fingerprint.contents(getattr(self.stream, "dataset", self.stream)))
        return fingerprint.digest([digest for digest in held if digest not in in_state])

    def caveats(self) -> list[str]:
        name = type(self.stream).__name__
        caveats = []
        if not self.stateful:
            caveats.append(
                f"{name} has no state_dict, so a resume reads it again up to the saved position, and is "
                "exact only if it gives the same samples again."
            )
        if getattr(self.loader, "num_workers", 0) and not is_ordinary(self.loader):
            caveats.append(
                f"Resume may not be exact: {name} runs its own workers, whose random state is not saved."
            )
        return caveats
