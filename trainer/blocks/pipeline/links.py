"""Sends activations and their gradients between neighbouring stages, in whatever shapes they have."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.chain.distributed.group import Ranks

_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_MOST_DIMENSIONS = 8


def header_length(tensors: int, scalars: int) -> int:
    """Returns the length of a header with room for that many tensors and single numbers."""
    return 1 + (3 + _MOST_DIMENSIONS) * tensors + 3 * scalars


class Link:
    """One direction between this rank and a neighbour. Messages arrive in the order in which they were sent.

    Args:
        ranks: The stages.
        group: A process group of the stages in which this rank has no other link.
        peer: The neighbour's stage.
        device: Where the tensors are.
        most_pending: How many messages may be under way. Each keeps its tensors in memory.
    """

    def __init__(self, ranks: Ranks, group: Any, peer: int, device: torch.device, most_pending: int) -> None:
        self.ranks, self.group, self.peer = ranks, group, ranks.members[peer]
        self.device, self.most_pending = device, most_pending
        # gloo's point-to-point operations take only host memory.
        self.wire = torch.device("cpu") if dist.get_backend(group) == "gloo" else device
        self._pending: deque[list[tuple[Any, Tensor]]] = deque()

    def send(self, tensors: Sequence[Tensor | None], length: int) -> Tensor:
        """Starts sending ``tensors``. Returns the header, of ``length`` values, that the peer needs."""
        self.wait(self.most_pending - 1)
        header, works = [len(tensors)], []
        for tensor in tensors:
            if tensor is None:
                header += [-1, 0, 0]
                continue
            header += [_DTYPES.index(tensor.dtype), tensor.requires_grad, tensor.dim(), *tensor.shape]
            sent = tensor.detach().to(self.wire).contiguous()
            self.ranks.bytes_sent += sent.nbytes
            works.append((dist.isend(sent, self.peer, self.group), sent))
        self._pending.append(works)
        return torch.tensor([header + [0] * (length - len(header))], dtype=torch.float64)

    def receive(self, header: Tensor) -> list[Tensor | None]:
        """Returns the tensors that ``header`` announces, as leaves of the autograd graph."""
        numbers = iter(map(int, header[0].tolist()))
        tensors: list[Tensor | None] = []
        for _ in range(next(numbers)):
            dtype, requires_grad, dimensions = next(numbers), next(numbers), next(numbers)
            if dtype < 0:
                tensors.append(None)
                continue
            shape = [next(numbers) for _ in range(dimensions)]
            tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=self.wire)
            dist.recv(tensor, self.peer, self.group)
            tensors.append(tensor.to(self.device).requires_grad_(bool(requires_grad)))
        return tensors

    def wait(self, pending: int = 0) -> None:
        """Waits until at most ``pending`` messages are under way."""
        while len(self._pending) > pending:
            for work, _ in self._pending.popleft():
                work.wait()


class Links:
    """This rank's links to the stages before and after it. All ranks of the run create them together.

    Under NCCL, the messages of a group wait for each other, so each link of a rank has a group of its own.

    Args:
        ranks: The stages.
        device: Where the tensors are.
        ring: Whether the last stage also sends to the first one, as in the interleaved schedule.
    """

    def __init__(self, ranks: Ranks, device: torch.device, ring: bool) -> None:
        # A stage is at most this far ahead of its neighbour, so waiting for older messages cannot deadlock.
        most_pending = 4 * ranks.size if ring else 1
        self._groups: dict[tuple[int, bool], Any] = {}
        self.header_group = ranks.new_group("gloo")
        """For the schedule. A failed step leaves messages in its groups, so no other run may share them."""
        self.to: dict[int, Link] = {}
        """The links to the next stage, at 1, and to the one before, at -1."""
        self.of: dict[int, Link] = {}
        """The links from them."""
        for first in range(ranks.size if ring else ranks.size - 1):
            second = (first + 1) % ranks.size
            for step, sender, receiver in ((1, first, second), (-1, second, first)):
                key = (first % 2 if second else 2), step > 0
                if key not in self._groups:
                    self._groups[key] = ranks.new_group()
                group = self._groups[key]
                # NCCL connects at the first message, and blocks the sender's host until it has.
                if ranks.rank == sender:
                    link = self.to[step] = Link(ranks, group, receiver, device, most_pending)
                    dist.send(torch.zeros(1, device=link.wire), link.peer, link.group)
                elif ranks.rank == receiver:
                    link = self.of[-step] = Link(ranks, group, sender, device, most_pending)
                    dist.recv(torch.zeros(1, device=link.wire), link.peer, link.group)

    def wait(self) -> None:
        """Waits until everything has been sent."""
        for link in self.to.values():
            link.wait()

    def close(self) -> None:
        """Frees the process groups. No message may be under way."""
        for group in (self.header_group, *self._groups.values()):
            dist.destroy_process_group(group)
