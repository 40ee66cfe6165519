"""Spreads the orthogonalization over ranks that hold the same matrices, or shards of them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.blocks.muon.newton_schulz import orthogonalize
from trainer.blocks.muon.selection import Matrices
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.group import Ranks

# What one rank orthogonalizes between two exchanges, unless a single tensor is larger.
_ROUND_VALUES = 1 << 25

Span = tuple[tuple[int, int], ...]
"""A shard's start and stop along each dimension."""


class Job(NamedTuple):
    """One tensor, and the rank that orthogonalizes it."""

    param: Tensor
    shape: Matrices
    owner: int


class Team:
    """Each matrix goes whole to one rank, which orthogonalizes it and sends every rank its shard.

    Args:
        ranks: They have the same gradients, or between them the shards of those.
        steps: The number of Newton-Schulz iterations.
    """

    def __init__(self, ranks: Ranks, steps: int) -> None:
        self.ranks, self.steps = ranks, steps
        self.spans: dict[Tensor, list[Span]] = {}
        """Each rank's shard of a parameter."""

    def rounds(self, params: Sequence[Tensor], shapes: Sequence[Matrices]) -> Iterator[list[Job]]:
        """Shares out the work, the largest first, in rounds that bound the memory. All ranks call this."""
        if self.ranks.size > 1:
            self._learn_spans([param for param in params if param not in self.spans])
        loads, room = [0] * self.ranks.size, [0] * self.ranks.size
        batches: list[list[list[Job]]] = [[] for _ in loads]
        for param, shape in sorted(zip(params, shapes, strict=True), key=lambda pair: -pair[1].work):
            owner = loads.index(min(loads))
            loads[owner] += shape.work
            if param.numel() > room[owner]:
                batches[owner].append([])
                room[owner] = _ROUND_VALUES
            batches[owner][-1].append(Job(param, shape, owner))
            room[owner] -= param.numel()
        for together in zip_longest(*batches):
            yield [job for batch in together for job in batch or ()]

    def _learn_spans(self, params: list[Tensor]) -> None:
        if not params:
            return
        own = [tuple((span.start, span.stop) for span in dtensor.shard_slices(param)) for param in params]
        for param, *spans in zip(params, *self.ranks.all_gather_object(own), strict=True):
            self.spans[param] = spans

    def orthogonalize(self, jobs: Sequence[Job], parts: list[Tensor]) -> list[Tensor]:
        """Returns this rank's shards of the results, given its contiguous ``parts``, which it overwrites."""
        if self.ranks.size == 1:
            return orthogonalize(parts, [job.shape for job in jobs], self.steps)
        rank = self.ranks.rank
        wholes = {job.param: parts[0].new_empty(job.param.shape) for job in jobs if job.owner == rank}
        pairs = list(zip(jobs, parts, strict=True))
        own = [job for job in jobs if job.owner == rank]

        def pieces(peer: int, wanted: Callable[[Job, int], bool]) -> list[Tensor]:
            """The places of a peer's shards in this rank's whole tensors."""
            spans = ((job, self.spans[job.param][peer]) for job in own if wanted(job, peer))
            return [wholes[job.param][tuple(slice(*ends) for ends in span)] for job, span in spans]

        peers = range(self.ranks.size)
        self._send(
            [
                [part for job, part in pairs if job.owner == peer and self._supplies(job, rank)]
                for peer in peers
            ],
            [pieces(peer, self._supplies) for peer in peers],
            parts[0],
            is_local=not any(dtensor.is_split(job.param) for job in jobs),
        )
        results = orthogonalize(list(wholes.values()), [job.shape for job in own], self.steps)
        wholes = dict(zip(wholes, results, strict=True))
        self._send(
            [pieces(peer, lambda *_: True) for peer in peers],
            [[part for job, part in pairs if job.owner == peer] for peer in peers],
            parts[0],
        )
        return parts

    def _supplies(self, job: Job, rank: int) -> bool:
        """Whether ``rank`` is the nearest to the job's owner of the ranks that hold its shard."""
        spans = self.spans[job.param]
        holders = (other for other, span in enumerate(spans) if span == spans[rank])
        return rank == min(holders, key=lambda other: abs(other - job.owner))

    def _send(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor, is_local: bool = False
    ) -> None:
        """Copies ``sources[r]`` into rank r's targets. With ``is_local``, no rank has anything to send."""
        rank = self.ranks.rank
        if sources[rank]:
            torch._foreach_copy_(targets[rank], sources[rank])
        if is_local:
            return
        sources[rank], targets[rank] = [], []
        sent = torch.cat([like.new_empty(0), *(tensor.flatten() for row in sources for tensor in row)])
        received = self.ranks.all_to_all(sent, _totals(sources), _totals(targets))
        places = [tensor for row in targets for tensor in row]
        for place, values in zip(places, received.split([t.numel() for t in places] or [0]), strict=False):
            place.copy_(values.view(place.shape))


def _totals(rows: list[list[Tensor]]) -> list[int]:
    return [sum(map(Tensor.numel, row)) for row in rows]
