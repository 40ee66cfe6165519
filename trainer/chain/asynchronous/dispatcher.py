"""Handing out a run's steps to workers that go at their own pace. Importing this does not import torch."""

import threading
from typing import NamedTuple


class Ask(NamedTuple):
    """A worker has finished any step that it had, and wants to know what follows."""

    place: int
    """How many of the run's steps it has been through, its own and the others'."""
    not_before: int
    """The first step that it has data for."""
    wants_meeting: bool


class Turn(NamedTuple):
    step: int | None
    """The step that is the worker's to make, counted from 0."""
    known: int
    """The last step that is given out. Up to here, no further meeting will be called."""
    meetings: list[int]
    """The steps before which all workers meet."""


class Dispatcher:
    """Gives each step to the worker that has waited longest. One rank holds it for all.

    A worker's stint runs from taking the weights to handing in what it made of them, and may span several
    steps. With ``most_overlaps``, none starts that would make any stint overlap more than that many others.
    """

    def __init__(self, workers: int, first_step: int, most_overlaps: int | None) -> None:
        self.next_step, self.most_overlaps = first_step, most_overlaps
        self.waiting = dict.fromkeys(range(workers), first_step)
        """Each worker without a step, in order of arrival, with the first step that it would take."""
        self.given: dict[int, int] = {}
        self.overlaps: dict[int, int] = {}
        """For each worker in a stint, how many other stints it has overlapped."""
        self.meetings: set[int] = set()
        self.places = [first_step] * workers
        self.failure: BaseException | None = None
        self.changed = threading.Condition()
        self._give_out()

    def answer(self, worker: int, ask: Ask, in_stint: bool, patience: float) -> Turn:
        """Returns once the step at the worker's place is given out, to it or to another."""
        with self.changed:
            self.places[worker] = ask.place
            if ask.wants_meeting:
                self.meetings = {self.next_step, *(s for s in self.meetings if s >= min(self.places))}
            if worker in self.given and self.given[worker] < ask.place:
                del self.given[worker]
                if not in_stint:
                    del self.overlaps[worker]
            if worker not in self.given:
                self.waiting[worker] = ask.not_before
            self._give_out()
            if not self.changed.wait_for(lambda: self.failure or self.next_step > ask.place, patience):
                busy = " and ".join(f"worker {other}" for other in self.given)
                raise RuntimeError(f"Timed out: {busy} made no step in {patience:g} seconds.")
            if self.failure is not None:
                raise self.failure
            meetings = [step for step in self.meetings if step >= ask.place]
            return Turn(self.given.get(worker), self.next_step - 1, meetings)

    def _give_out(self) -> None:
        while True:
            able = [worker for worker in self.waiting if self._may_go(worker)]
            ready = [worker for worker in able if self.waiting[worker] <= self.next_step]
            # With nobody at work, a step goes to a worker whose data is used up, or it would never be made.
            choice = ready or ([] if self.given else able)
            if not choice:
                return
            self._give(choice[0])

    def _may_go(self, worker: int) -> bool:
        most = self.most_overlaps
        if most is None or worker in self.overlaps:
            return True
        return len(self.overlaps) <= most and all(count < most for count in self.overlaps.values())

    def _give(self, worker: int) -> None:
        if worker not in self.overlaps:
            others = {other: count + 1 for other, count in self.overlaps.items()}
            self.overlaps = {**others, worker: len(others)}
        del self.waiting[worker]
        self.given[worker] = self.next_step
        self.next_step += 1
        with self.changed:
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        with self.changed:
            self.failure = error
            self.changed.notify_all()
