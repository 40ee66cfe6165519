"""Lets ranks run different layers. Without it, one rank's all-gather would meet another layer's."""

from collections.abc import Callable, Sequence
from enum import IntEnum

import torch
import torch.distributed as dist


class Wish(IntEnum):
    """What a rank is about to do. At an end it waits until no rank is at an earlier wish."""

    GATHER = 0
    REDUCE = 1
    END_OF_CALL = 2
    END_OF_PASS = 3
    END_OF_LOADER = 4


class Lockstep:
    """Before each collective the ranks compare wishes, on the host. Each serves those ahead of its own."""

    def __init__(self, serve: Callable[[Wish, int, list[bool]], None], most_flags: int) -> None:
        self.serve, self.width = serve, 2 + most_flags
        self.group = dist.new_group(backend="gloo")
        self.size = dist.get_world_size()

    def wait_for(self, wish: Wish, unit: int = 0, flags: Sequence[bool] = ()) -> list[bool]:
        """Returns when it is this wish's turn, with the flags that any rank with the same wish has set."""
        own = torch.tensor(
            [wish, unit, *flags, *[0] * (self.width - 2 - len(flags))], dtype=torch.int32, device="cpu"
        )
        while True:
            table = own.new_empty((self.size, self.width))
            dist.all_gather(list(table.unbind()), own, group=self.group)
            rows = table.tolist()
            first = min(row[:2] for row in rows)
            merged = [
                any(column) for column in zip(*(row[2:] for row in rows if row[:2] == first), strict=True)
            ]
            if first == [wish, unit]:
                return merged
            if first[0] <= Wish.REDUCE:
                self.serve(Wish(first[0]), first[1], merged)

    def close(self) -> None:
        dist.destroy_process_group(self.group)
