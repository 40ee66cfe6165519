"""Finds the cheapest way that really brings a stream with a ``state_dict`` back to its saved position.

A state may be incomplete (Hugging Face's omits the shuffle buffer), or may stay in force for later passes.
So it is first tried in a forked process. An older state must give the batches that the run read after it.
The latest state must then give the same next batches as that older one. If neither works, the stream is
replayed, which means read again from its start.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, TypeVar

from trainer.engine.data import passes
from trainer.engine.data.iterable_workers import START, Item, IterableWorkers, StreamSnapshot
from trainer.engine.data.passes import Pass
from trainer.engine.data.stream_state import state_digest
from trainer.engine.data.trial import in_forked_process

T = TypeVar("T")
EarlierPasses = list[tuple[Pass, list[StreamSnapshot]]]


@dataclass
class ReplayPlan:
    """One way to reach the saved position."""

    earlier: EarlierPasses
    """The earlier passes to read first, each with the snapshots to read it from."""
    snapshots: list[StreamSnapshot]
    """Where each worker enters the saved pass."""


@dataclass
class ReplayResult:
    """What following a plan has led to, compared with what the saved run had read."""

    rest: Iterator[Item]
    """The items after the saved position."""
    same_batches: bool = True
    same_state: bool = True
    same_start: bool = True
    """Whether the workers that began the pass anew found the stream as the saved run did."""
    snapshots: dict[int, StreamSnapshot] = field(default_factory=dict)
    """For each worker that has read up to its latest saved snapshot: the state that it had there."""


class TrialResult(NamedTuple):
    """The digests of the batches after the saved position, and what ``ReplayResult`` says of the states."""

    digests: list[str | None]
    same_state: bool
    snapshots: dict[int, StreamSnapshot]


class ReplayPlanner:
    """Makes, tries and follows plans that reach the saved position of a pass.

    Args:
        workers: The reader of the stream.
        open_pass: Returns the items of a pass, from the given snapshots on.
        earlier: The passes before the saved one.
        record: The saved pass.
        mid_pass: Whether the run continues inside that pass, and not with the next one.
        trial_seconds: The time limit of each trial.
    """

    def __init__(
        self,
        workers: IterableWorkers,
        open_pass: Callable[[Pass, list[StreamSnapshot]], Iterator[Item]],
        earlier: list[Pass],
        record: Pass,
        mid_pass: bool,
        trial_seconds: float,
    ) -> None:
        self.workers = workers
        self.open_pass = open_pass
        self.earlier = earlier
        self.record = record
        self.mid_pass = mid_pass
        self.trial_seconds = trial_seconds
        self.start = passes.start_snapshots(record)
        self.latest = passes.latest_snapshots(record, mid_pass)
        self.has_digests = all("digests" in progress for progress in record["lanes"] if progress["given"])
        """Whether batches can be checked. Older checkpoints have only states to check against."""

    @cached_property
    def states_expire(self) -> bool:
        """Whether a loaded state holds for one pass only, as it should."""
        return bool(self._trial(self._loaded_state_expires))

    def full_replay(self) -> ReplayPlan:
        """Returns the plan that reads every pass again from its start."""
        return ReplayPlan([(record, self.start) for record in self.earlier], self.start)

    def shortcut(self) -> ReplayPlan | None:
        """Returns a plan that is cheaper than ``full_replay`` and has worked in a trial, if there is one."""
        # A worker that starts the pass anew may need what the end of the previous pass left in the stream.
        preludes: list[EarlierPasses] = [[]]
        if self.earlier and self.states_expire:
            previous = self.earlier[-1]
            preludes.append([(previous, passes.latest_snapshots(previous, mid_pass=False))])

        if self.states_expire:
            older = passes.verifiable_snapshots(self.record, self.workers.batches_to_verify)
            for prelude in preludes:
                if prelude and START not in older:
                    break
                verified = ReplayPlan(prelude, older)
                expected = self._trial(partial(self._what_follows, verified, verify=True))
                if expected is not None:
                    direct = ReplayPlan(prelude if START in self.latest else [], self.latest)
                    return direct if self._latest_state_works(direct, expected) else verified
        if self.earlier:
            for prelude in preludes:
                plan = ReplayPlan(prelude, self.start)
                if self._trial(partial(self._begins_alike, plan)):
                    return plan
        return None

    def follow(self, plan: ReplayPlan, max_items: int | None = None) -> ReplayResult:
        """Reads up to the saved position, or ``max_items`` of the saved pass.

        If the pass is to be continued, it stops early at a batch that differs from the saved run's.
        """
        for record, snapshots in plan.earlier:
            deque(islice(self.open_pass(record, snapshots), passes.items_behind(record, snapshots)), maxlen=0)
        result = ReplayResult(self.open_pass(self.record, plan.snapshots))
        behind = passes.items_behind(self.record, plan.snapshots)
        if max_items is not None:
            behind = max_items if behind is None else min(behind, max_items)
        for found, info in islice(result.rest, behind):
            progress = self.record["lanes"][info.worker]
            if info.before is not None and self.earlier:
                result.same_start &= info.before == progress.get("before", info.before)
            number, saved_state = self.latest[info.worker]
            if info.state is not None and number == info.number + 1:
                result.same_state &= state_digest(info.state) == state_digest(saved_state)
                result.snapshots[info.worker] = number, info.state
            saved_digest = progress.get("digests", {}).get(info.number, info.digest)
            had_batch = info.number < progress["given"]
            if saved_digest != info.digest or bool(found) != had_batch:
                result.same_batches = False
                if self.mid_pass:
                    break
        return result

    def _latest_state_works(self, direct: ReplayPlan, expected: TrialResult) -> bool:
        if self._leads_to(direct, expected):
            return True
        if expected.same_state:
            return False
        # Training may have changed the stream, which only the saved state knows. That state can be trusted
        # if the one that the trial found at the same point is complete.
        snapshots = [expected.snapshots.get(worker, saved) for worker, saved in enumerate(direct.snapshots)]
        return self._leads_to(ReplayPlan(direct.earlier, snapshots), expected)

    def _leads_to(self, plan: ReplayPlan, expected: TrialResult) -> bool:
        found = self._trial(partial(self._what_follows, plan, verify=False))
        return found is not None and found.digests == expected.digests

    def _trial(self, attempt: Callable[[], T]) -> T | None:
        def run() -> T:
            self.workers.enter_trial()
            return attempt()

        return in_forked_process(run, self.workers.stream, self.trial_seconds)

    # These run in a trial's process.

    def _loaded_state_expires(self) -> bool:
        """Whether a second pass starts elsewhere than at a state that was loaded for the first."""
        # The latest state may lie at the stream's end, where no batch would tell.
        earlier = passes.latest_snapshots(self.record, mid_pass=False)
        pairs = zip(earlier, self.latest, strict=True)
        snapshots = [late if early is START else early for early, late in pairs]
        loaded = {worker for worker, snapshot in enumerate(snapshots) if snapshot is not START}
        first = self._first_batches(snapshots, loaded)
        second = self._first_batches(self.start, loaded)
        return all(second[worker] != digests for worker, digests in first.items() if digests[0] is not None)

    def _first_batches(
        self, snapshots: list[StreamSnapshot], workers: set[int]
    ) -> dict[int, tuple[str | None, str]]:
        """Returns, for each of ``workers``, the digests of its first batch and of its state after that."""
        # With equal batch numbers the workers alternate at once, however far apart their positions are.
        items = self.open_pass(self.record, [(0, state) for _, state in snapshots])
        reports = [info for _, info in islice(items, len(snapshots)) if info.worker in workers]
        return {info.worker: (info.digest, state_digest(info.state)) for info in reports}

    def _what_follows(self, plan: ReplayPlan, verify: bool) -> TrialResult | None:
        """Follows ``plan`` and reads on. With ``verify``, returns None unless it repeats the saved run."""
        result = self.follow(plan)
        # A stream that reads ahead in threads may give the same batches with other states.
        repeats = result.same_batches and result.same_start and (self.has_digests or result.same_state)
        if verify and not repeats:
            return None
        count = 2 * self.workers.batches_to_verify * len(self.start)
        digests = []
        if self.mid_pass:
            digests = [info.digest for _, info in islice(result.rest, count)]
        # What the state lacks may show only in the next pass.
        if len(digests) < count and self.workers.keeps_stream:
            next_pass = self.open_pass(self.record, self.start)
            digests += [info.digest for _, info in islice(next_pass, count // 2)]
        return TrialResult(digests, result.same_state, result.snapshots)

    def _begins_alike(self, plan: ReplayPlan) -> bool:
        """Whether the saved pass begins under ``plan`` as it did in the saved run."""
        result = self.follow(plan, max_items=self.workers.batches_to_verify * len(self.start))
        return result.same_batches and result.same_start and self.has_digests
