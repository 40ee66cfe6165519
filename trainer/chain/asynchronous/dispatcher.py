"""Assigns a run's steps to asynchronous workers. Importing this does not import torch."""

import threading
from typing import NamedTuple


class Ask(NamedTuple):
    """A worker's request for its next step. It has finished any step that it had."""

    place: int
    """The worker's position in the run: how many steps it has counted, its own and the others'."""
    not_before: int
    """The first step that it has data for."""
    wants_meeting: bool
    """Whether it asks for a barrier, at which all workers stop to save, validate or end the run."""


class Turn(NamedTuple):
    """The answer to an ``Ask``."""

    step: int | None
    """The step that is assigned to the worker, counted from 0, or None if it has none."""
    known: int
    """The last step that is assigned to any worker. No further barrier will be added up to this step."""
    meetings: list[int]
    """The steps before which there is a barrier."""


class Dispatcher:
    """Assigns each step to the worker that has waited longest. Rank 0 holds it for all workers.

    A worker's push interval runs from pulling the weights to pushing its result, and may span several steps.

    Args:
        workers: The number of workers.
        first_step: The run's next step.
        most_overlaps: The bound on staleness, or None. No push interval starts that would make any interval
            overlap more than this many others.
    """

    def __init__(self, workers: int, first_step: int, most_overlaps: int | None) -> None:
        self.next_step = first_step
        self.most_overlaps = most_overlaps
        self.waiting = dict.fromkeys(range(workers), first_step)
        """Each worker without a step, in order of arrival, with the first step that it has data for."""
        self.assigned: dict[int, int] = {}
        """Each worker that has a step, with that step."""
        self.overlaps: dict[int, int] = {}
        """For each worker in a push interval, how many other intervals that one has overlapped."""
        self.barriers: set[int] = set()
        self.positions = [first_step] * workers
        self.failure: BaseException | None = None
        self.changed = threading.Condition()
        self._assign_steps()

    def answer(self, worker: int, ask: Ask, in_stint: bool, patience: float) -> Turn:
        """Waits until the step at the worker's position is assigned, to it or to another worker.

        Args:
            worker: The rank that asks.
            ask: Its request.
            in_stint: Whether it is inside a push interval, that is, has made steps since its last push.
            patience: The timeout, in seconds.
        """
        with self.changed:
            self.positions[worker] = ask.place
            if ask.wants_meeting:
                still_ahead = {step for step in self.barriers if step >= min(self.positions)}
                self.barriers = still_ahead | {self.next_step}
            if worker in self.assigned and self.assigned[worker] < ask.place:
                del self.assigned[worker]
                if not in_stint:
                    del self.overlaps[worker]
            if worker not in self.assigned:
                self.waiting[worker] = ask.not_before
            self._assign_steps()
            if not self.changed.wait_for(lambda: self.failure or self.next_step > ask.place, patience):
                busy = " and ".join(f"worker {other}" for other in self.assigned)
                raise RuntimeError(f"Timed out: {busy} made no step in {patience:g} seconds.")
            if self.failure is not None:
                raise self.failure
            barriers = [step for step in self.barriers if step >= ask.place]
            return Turn(self.assigned.get(worker), self.next_step - 1, barriers)

    def _assign_steps(self) -> None:
        while True:
            allowed = [worker for worker in self.waiting if self._keeps_staleness_bound(worker)]
            with_data = [worker for worker in allowed if self.waiting[worker] <= self.next_step]
            if with_data:
                self._assign(with_data[0])
            elif allowed and not self.assigned:
                # No worker is busy, so the step would never be made unless one without data takes it.
                self._assign(allowed[0])
            else:
                return

    def _keeps_staleness_bound(self, worker: int) -> bool:
        bound = self.most_overlaps
        if bound is None or worker in self.overlaps:
            return True
        return len(self.overlaps) <= bound and all(count < bound for count in self.overlaps.values())

    def _assign(self, worker: int) -> None:
        if worker not in self.overlaps:
            others = {other: count + 1 for other, count in self.overlaps.items()}
            self.overlaps = {**others, worker: len(others)}
        del self.waiting[worker]
        self.assigned[worker] = self.next_step
        self.next_step += 1
        with self.changed:
            self.changed.notify_all()

    def fail(self, error: BaseException) -> None:
        """Makes every present and later call of ``answer`` raise ``error``."""
        with self.changed:
            self.failure = error
            self.changed.notify_all()
