"""Keeps the ranks' collectives in one order, even when they run different layers.

Before an all-gather or a reduce-scatter, the ranks agree on which one is next, and every rank joins it. That
costs a collective on the host each time, so the order is cached for each segment, which is a call of the
model or a backward pass. Once all ranks have made the same requests in a segment twice in a row, they agree
only on its first request, and follow the cached order from there. A rank that then deviates still joins
every collective of that order, and makes its own requests afterwards. The cache starts out with the order in
which the layers were defined, so a model that runs them in that order is cheap from its first step.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainer.chain.distributed.group import Ranks


class Action(IntEnum):
    """What a rank is about to do. Lower actions go first, so at an end a rank waits for all the others."""

    GATHER = 0
    REDUCE = 1
    END_OF_CALL = 2
    END_OF_PASS = 3
    END_OF_LOADER = 4


class Request(NamedTuple):
    """The collective that a rank needs next, or the end that it has reached."""

    action: int
    unit: int
    present: tuple[bool, ...]
    """For a reduce-scatter, which of the unit's weights have a gradient."""


Key = tuple[int, ...]
"""Names a segment: the kind of pass, its number in that pass, and its first request."""

# The columns of what a rank sends. The gradient flags follow.
_ACTION, _UNIT, _PASS, _SEGMENT, _DEVIATED, _FLAGS = range(6)
# The kind of pass. A forward pass is 1 with autograd, and 0 without.
_BACKWARD, _KINDS = 2, 3


class Lockstep:
    """Makes the ranks agree on their next collective.

    Args:
        ranks: The ranks that share the weights.
        serve: Joins a collective that only other ranks need.
        expect: Gives the requests of a pass through all layers in turn, which is a backward pass if True.
        most_flags: The largest number of weights in a unit.
    """

    def __init__(
        self,
        ranks: Ranks,
        serve: Callable[[Request], None],
        expect: Callable[[bool], list[Request]],
        most_flags: int,
    ) -> None:
        self.serve = serve
        self.expect = expect
        self.most_flags = most_flags
        self.size = ranks.size
        self.group = ranks.new_group("gloo")
        self.orders: dict[Key, tuple[list[Request], bool]] = {}
        """Each segment's latest requests after the first, and whether they were the same the time before."""
        self.may_have_extra_collectives = False
        """Whether the latest segment may have made a collective that no rank needed."""
        self._pass = self._segment = 0
        self._reset_segment()

    def _reset_segment(self) -> None:
        self._key: Key | None = None
        self._done: list[Request] = []
        self._cached: deque[Request] = deque()
        self._same_on_all_ranks = True
        self._deviated = False

    def begin_pass(self, backward: bool, run: int) -> None:
        """Starts counting the segments of a new pass. Each ``run`` of layers has its own cached orders."""
        # Evaluation has its own cached orders, so that it cannot change those of training.
        self._pass = run * _KINDS + (_BACKWARD if backward else int(torch.is_grad_enabled()))
        self._segment = 0

    def request(self, action: Action, unit: int = 0, present: Sequence[bool] = ()) -> Request:
        """Returns the request, with as many flags as any other."""
        return Request(int(action), unit, (*present, *[False] * (self.most_flags - len(present))))

    def wait_for(self, action: Action, unit: int = 0, present: Sequence[bool] = ()) -> Sequence[bool]:
        """Joins other ranks' collectives until this request is next.

        Returns:
            For each weight of the unit, whether any rank has a gradient for it.
        """
        own = self.request(action, unit, present)
        while self._cached:
            cached = self._cached.popleft()
            self._done.append(cached)
            if cached == own:
                return own.present
            self._deviated = True
            self.serve(cached)
        while True:
            rows = self._all_gather(
                [own.action, unit, self._pass, self._segment, self._deviated, *own.present]
            )
            first = min(row[:_PASS] for row in rows)
            flags = (row[_FLAGS:] for row in rows if row[:_PASS] == first)
            agreed = Request(first[_ACTION], first[_UNIT], tuple(map(any, zip(*flags, strict=True))))
            self._same_on_all_ranks &= all(row == rows[0] for row in rows)
            if agreed.action > Action.REDUCE:
                self._end_segment(deviated=any(row[_DEVIATED] for row in rows))
            elif self._key is None:
                self._begin_segment(rows[0])
            else:
                self._done.append(agreed)
            if agreed[:2] == own[:2]:
                return agreed.present
            if agreed.action <= Action.REDUCE:
                self.serve(agreed)

    def _all_gather(self, values: list[int]) -> list[list[int]]:
        own = torch.tensor(values, dtype=torch.int32, device="cpu")
        table = own.new_empty((self.size, len(own)))
        dist.all_gather(list(table.unbind()), own, group=self.group)
        return table.tolist()

    # The next two methods use only what all ranks have seen, so that all ranks make the same decision.

    def _begin_segment(self, row: list[int]) -> None:
        self._key = (row[_PASS], row[_SEGMENT], row[_ACTION], row[_UNIT])
        if self._key not in self.orders and self._same_on_all_ranks and not row[_SEGMENT]:
            expected = self.expect(row[_PASS] % _KINDS == _BACKWARD)
            if expected and expected[0][:2] == self._key[2:]:
                self.orders[self._key] = expected[1:], True
        order, repeated = self.orders.get(self._key, ([], False))
        if repeated and self._same_on_all_ranks:
            self._cached.extend(order)

    def _end_segment(self, deviated: bool) -> None:
        if self._key is not None:
            before, _ = self.orders.get(self._key, (None, False))
            if self._same_on_all_ranks and not deviated:
                self.orders[self._key] = self._done, self._done == before
            else:
                self.orders[self._key] = [], False
        self.may_have_extra_collectives = deviated
        self._segment += 1
        self._reset_segment()

    def backward_orders(self) -> list[Any]:
        """Returns the cached orders of backward passes, as plain values for a checkpoint.

        They decide which ranks' gradients are summed together, and so how the sums are rounded.
        """
        return [
            [list(key), [[r.action, r.unit, list(r.present)] for r in order], repeated]
            for key, (order, repeated) in sorted(self.orders.items())
            if key[0] % _KINDS == _BACKWARD
        ]

    def load_backward_orders(self, saved: list[Any]) -> None:
        """Restores what ``backward_orders`` returned."""
        self.orders = {
            tuple(key): ([Request(action, unit, tuple(present)) for action, unit, present in order], repeated)
            for key, order, repeated in saved
        }

    def close(self) -> None:
        dist.destroy_process_group(self.group)
