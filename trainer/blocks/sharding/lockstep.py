"""Keeps the ranks' collectives in one order, even when they run different layers.

Before an all-gather or a reduce-scatter, the ranks agree on the host which one is next, and every rank joins
it. That costs a host collective each time. So once all ranks have twice made the same requests in a segment,
which is a call of the model or a backward pass, they agree only on its start and follow that order from
there. A rank that then needs something else still joins every collective of the order, and takes it up with
the others afterwards.
"""

from collections import deque
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainer.chain.distributed.group import Ranks


class Action(IntEnum):
    """What a rank is about to do. At an end it waits until no rank is at an earlier action."""

    GATHER = 0
    REDUCE = 1
    END_OF_CALL = 2
    END_OF_PASS = 3
    END_OF_LOADER = 4


class Request(NamedTuple):
    action: int
    unit: int
    present: tuple[bool, ...]
    """For a reduce-scatter, which of the unit's weights have a gradient."""


Key = tuple[int, ...]
"""Names a segment: the kind of pass, its number in that pass, and its first request."""

# The columns of what a rank sends. The gradient flags follow.
_ACTION, _UNIT, _PASS, _SEGMENT, _STRAYED, _FLAGS = range(6)
# The kind of pass. A forward pass is 1 with autograd, and 0 without.
_BACKWARD = 2


class Lockstep:
    def __init__(self, ranks: Ranks, serve: Callable[[Request], None], most_flags: int) -> None:
        """``serve`` joins a collective that only other ranks need."""
        self.serve, self.most_flags, self.size = serve, most_flags, ranks.size
        self.group = ranks.new_group("gloo")
        self.orders: dict[Key, tuple[list[Request], bool]] = {}
        """Each segment's latest requests after the first, and whether they were the same the time before."""
        self.served_in_vain = False
        """Whether the latest segment may have made a collective that no rank needed."""
        self._pass = self._segment = 0
        self._reset_segment()

    def _reset_segment(self) -> None:
        self._key: Key | None = None
        self._made: list[Request] = []
        self._planned: deque[Request] = deque()
        self._alike, self._strayed = True, False

    def begin_pass(self, backward: bool) -> None:
        # Evaluation has its own orders, so that it has no bearing on training's.
        self._pass, self._segment = _BACKWARD if backward else int(torch.is_grad_enabled()), 0

    def wait_for(self, action: Action, unit: int = 0, present: Sequence[bool] = ()) -> Sequence[bool]:
        """Returns when it is this request's turn, with the gradients that any rank has for it."""
        own = Request(int(action), unit, (*present, *[False] * (self.most_flags - len(present))))
        while self._planned:
            planned = self._planned.popleft()
            self._made.append(planned)
            if planned == own:
                return own.present
            self._strayed = True
            self.serve(planned)
        while True:
            rows = self._all_gather(
                [own.action, unit, self._pass, self._segment, self._strayed, *own.present]
            )
            first = min(row[:_PASS] for row in rows)
            flags = (row[_FLAGS:] for row in rows if row[:_PASS] == first)
            agreed = Request(first[_ACTION], first[_UNIT], tuple(map(any, zip(*flags, strict=True))))
            self._alike &= all(row == rows[0] for row in rows)
            if agreed.action > Action.REDUCE:
                self._end_segment(strayed=any(row[_STRAYED] for row in rows))
            elif self._key is None:
                self._begin_segment(rows[0])
            else:
                self._made.append(agreed)
            if agreed[:2] == own[:2]:
                return agreed.present
            if agreed.action <= Action.REDUCE:
                self.serve(agreed)

    def _all_gather(self, values: list[int]) -> list[list[int]]:
        own = torch.tensor(values, dtype=torch.int32, device="cpu")
        table = own.new_empty((self.size, len(own)))
        dist.all_gather(list(table.unbind()), own, group=self.group)
        return table.tolist()

    # Both of these use only what all ranks have seen, so that all of them decide alike.

    def _begin_segment(self, row: list[int]) -> None:
        self._key = (row[_PASS], row[_SEGMENT], row[_ACTION], row[_UNIT])
        order, repeated = self.orders.get(self._key, ([], False))
        if repeated and self._alike:
            self._planned.extend(order)

    def _end_segment(self, strayed: bool) -> None:
        if self._key is not None:
            before, _ = self.orders.pop(self._key, (None, False))
            if self._alike and not strayed:
                self.orders[self._key] = self._made, self._made == before
        self.served_in_vain = strayed
        self._segment += 1
        self._reset_segment()

    def backward_orders(self) -> list[Any]:
        """These decide which ranks' gradients are summed together, and with that the rounding."""
        return [
            [list(key), [[r.action, r.unit, list(r.present)] for r in order], repeated]
            for key, (order, repeated) in sorted(self.orders.items())
            if key[0] == _BACKWARD
        ]

    def load_backward_orders(self, saved: list[Any]) -> None:
        self.orders = {
            tuple(key): ([Request(action, unit, tuple(present)) for action, unit, present in order], repeated)
            for key, order, repeated in saved
        }

    def close(self) -> None:
        dist.destroy_process_group(self.group)
