"""Finds the cheapest way that really brings a stream with a ``state_dict`` back to its saved position.

A state may be incomplete (Hugging Face's omits the shuffle buffer), or stay in force for later passes. So it
is tried first, in a forked process. An older state must give the batches that the run read after it. The
latest state must then give the same next batches as that older one. Otherwise the stream is read again.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

from trainer.engine.data import passes
from trainer.engine.data.iterable_workers import START, Anchor, Item, IterableWorkers
from trainer.engine.data.passes import Pass
from trainer.engine.data.stream_state import state_digest
from trainer.engine.data.trial import in_forked_process

Opener = Callable[[Pass, list[Anchor]], Iterator[Item]]


@dataclass
class Route:
    """Earlier passes to read, each from its anchors, and then where to enter the saved pass."""

    earlier: list[tuple[Pass, list[Anchor]]]
    anchors: list[Anchor]


@dataclass
class Arrival:
    """What a route has led to."""

    rest: Iterator[Item]
    same_batches: bool = True
    same_state: bool = True
    same_start: bool = True
    """Whether the lanes that began the pass anew found the stream as the saved run did."""
    anchors: dict[int, Anchor] = field(default_factory=dict)
    """For each lane that has read up to its latest anchor: the state that it had there."""


class Outcome(NamedTuple):
    """Of a trial: the digests of the batches after the position, and what ``Arrival`` says of the states."""

    digests: list[str | None]
    same_state: bool
    anchors: dict[int, Anchor]


class Routes:
    """The ways to the position of ``record``, a pass that followed the ``earlier`` ones.

    Args:
        going_on: Whether the run goes on inside that pass, and not with the next one.
        seconds: The time limit of each trial.
    """

    def __init__(
        self,
        lanes: IterableWorkers,
        opener: Opener,
        earlier: list[Pass],
        record: Pass,
        going_on: bool,
        seconds: float,
    ) -> None:
        self.lanes, self.open, self.earlier, self.record = lanes, opener, earlier, record
        self.going_on, self.seconds = going_on, seconds
        self.start = [START] * len(record["lanes"])
        self.latest = passes.latest_anchors(record, going_on)
        self.last_pass_end = [(last, passes.latest_anchors(last, going_on=False)) for last in earlier[-1:]]
        self.has_digests = all("digests" in lane for lane in record["lanes"] if lane["given"])
        """Older checkpoints have only states to check against."""

    @cached_property
    def states_expire(self) -> bool:
        """Whether a loaded state holds for one pass only."""
        return bool(self._trial(self._loaded_state_expires))

    def whole_replay(self) -> Route:
        return Route([(record, self.start) for record in self.earlier], self.start)

    def shortcut(self) -> Route | None:
        """A route that is shown to work and is cheaper than ``whole_replay``, if there is one."""
        older = passes.older_anchors(self.record, self.lanes.window)
        ways_in = [[], self.last_pass_end] if self.earlier else [[]]
        if self.states_expire:
            for earlier in ways_in if START in older else [[]]:
                checked = Route(earlier, older)
                expected = self._trial(partial(self._what_follows, checked, checked=True))
                if expected is not None:
                    direct = Route(earlier if START in self.latest else [], self.latest)
                    return direct if self._latest_state_serves(direct, expected) else checked
        if self.earlier:
            for earlier in ways_in if self.states_expire else [[]]:
                if self._trial(partial(self._begins_alike, route := Route(earlier, self.start))):
                    return route
        return None

    def _latest_state_serves(self, direct: Route, expected: Outcome) -> bool:
        if self._leads_to(direct, expected):
            return True
        if expected.same_state:
            return False
        # Training may have changed the stream, which only the saved state knows. It is right, then, if the
        # state that the trial found in its place is complete.
        anchors = [expected.anchors.get(lane, anchor) for lane, anchor in enumerate(direct.anchors)]
        return self._leads_to(Route(direct.earlier, anchors), expected)

    def _leads_to(self, route: Route, expected: Outcome) -> bool:
        found = self._trial(partial(self._what_follows, route, checked=False))
        return found is not None and found.digests == expected.digests

    def follow(self, route: Route, most: int | None = None) -> Arrival:
        """Reads up to the saved position, or ``most`` items, and stops early at a batch that differs."""
        for record, anchors in route.earlier:
            deque(islice(self.open(record, anchors), passes.items_behind(record, anchors)), maxlen=0)
        arrival = Arrival(self.open(self.record, route.anchors))
        behind = passes.items_behind(self.record, route.anchors)
        if most is not None:
            behind = most if behind is None else min(behind, most)
        for found, note in islice(arrival.rest, behind):
            lane = self.record["lanes"][note.lane]
            if note.before is not None and self.earlier:
                arrival.same_start &= note.before == lane.get("before", note.before)
            at, saved = self.latest[note.lane]
            if note.state is not None and at == note.number + 1:
                arrival.same_state &= state_digest(note.state) == state_digest(saved)
                arrival.anchors[note.lane] = at, note.state
            known = lane.get("digests", {}).get(note.number, note.digest)
            if known != note.digest or bool(found) != (note.number < lane["given"]):
                arrival.same_batches = False
                if self.going_on:
                    break
        return arrival

    def _trial(self, attempt: Callable[[], Any]) -> Any:
        def run() -> Any:
            self.lanes.enter_trial()
            return attempt()

        return in_forked_process(run, self.lanes.stream, self.seconds)

    def _loaded_state_expires(self) -> bool:
        """Whether a second pass starts elsewhere than at a state that was loaded for the first."""
        # The latest state may lie at the stream's end, where no batch would tell.
        earlier = passes.latest_anchors(self.record, going_on=False)
        anchors = [
            late if early is START else early for early, late in zip(earlier, self.latest, strict=True)
        ]
        loaded = {lane for lane, anchor in enumerate(anchors) if anchor is not START}
        first, second = self._first_batches(anchors, loaded), self._first_batches(self.start, loaded)
        return all(second[lane] != batch for lane, batch in first.items() if batch[0] is not None)

    def _first_batches(self, anchors: list[Anchor], lanes: set[int]) -> dict[int, tuple[str | None, str]]:
        # With equal numbers the lanes take turns at once, however far apart their positions are.
        items = self.open(self.record, [(0, state) for _, state in anchors])
        notes = [note for _, note in islice(items, len(anchors)) if note.lane in lanes]
        return {note.lane: (note.digest, state_digest(note.state)) for note in notes}

    def _what_follows(self, route: Route, checked: bool) -> Outcome | None:
        """With ``checked``, None if the route does not repeat what the saved run read."""
        arrival = self.follow(route)
        # A stream that reads ahead in threads may give the same batches with other states.
        repeats = arrival.same_batches and arrival.same_start and (self.has_digests or arrival.same_state)
        if checked and not repeats:
            return None
        count = 2 * self.lanes.window * len(self.start)
        digests = [note.digest for _, note in islice(arrival.rest, count if self.going_on else 0)]
        # What the state lacks may show only in the next pass.
        if len(digests) < count and self.lanes.keeps_stream:
            digests += [note.digest for _, note in islice(self.open(self.record, self.start), count // 2)]
        return Outcome(digests, arrival.same_state, arrival.anchors)

    def _begins_alike(self, route: Route) -> bool:
        arrival = self.follow(route, most=self.lanes.window * len(self.start))
        return arrival.same_batches and arrival.same_start and self.has_digests
