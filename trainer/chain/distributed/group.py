"""A group of ranks and its collectives. All of them work in a single process too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from trainer import compat
from trainer.chain.distributed.dtensor import local
from trainer.chain.errors import Refused

T = TypeVar("T")

# Bounds the temporary copy that a flat all-reduce makes.
_BUCKET_VALUES = 1 << 24
# The groups of ``Ranks.group_for``, for as long as the default process group lives.
_KEPT_GROUPS: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


@dataclass
class _Traffic:
    """One count for all groups of a run."""

    bytes_sent: float = 0.0


class Ranks:
    """A group of processes. Every rank of the group must call each collective, in the same order.

    Methods whose names end in an underscore work in place.

    Args:
        rank: This process's number in the group.
        size: The number of processes in the group.
        host_group: A gloo group for objects and host tensors, so that these never wait for a GPU.
        group: The process group for device tensors. None stands for the default one, here and above.
    """

    alone = compat.alias("collectives_disabled")

    def __init__(self, rank: int = 0, size: int = 1, host_group: Any = None, group: Any = None) -> None:
        self.rank, self.size = rank, size
        self.host_group, self.group = host_group, group
        self.timeout = timedelta(minutes=30)
        """How long to wait for a rank that does not answer."""
        self.collectives_disabled = False
        """Whether the other ranks are at other steps, so that none would join a collective."""
        self.averages_in_rank_order = False
        """Whether ``average_`` adds in rank order. An all-reduce's rounding depends on a value's offset."""
        self.members = list(range(size))
        """The global rank of each member."""
        self._partition = [self.members]
        self._traffic = _Traffic()

    def __getstate__(self) -> dict[str, Any]:
        """A Trainer's loaders hold this, and process groups cannot be copied. A copy's collectives fail."""
        return {**vars(self), **dict.fromkeys(("group", "host_group"), "not copied")}

    @property
    def process_group(self) -> Any:
        """``group``, for functions of torch that do not take None for the default one."""
        return dist.group.WORLD if self.group is None else self.group

    @property
    def bytes_sent(self) -> float:
        """What this rank has sent in tensor collectives of any group, as ring algorithms send it."""
        return self._traffic.bytes_sent

    @bytes_sent.setter
    def bytes_sent(self, count: float) -> None:
        self._traffic.bytes_sent = count

    def count_all_reduce(self, size_in_bytes: int, ranks: int | None = None) -> None:
        """Adds to ``bytes_sent`` an all-reduce over this group, or over that many ``ranks``."""
        ranks = ranks or self.size
        self.bytes_sent += 2 * size_in_bytes * (ranks - 1) / ranks

    def split(self, partition: list[list[int]]) -> "Ranks":
        """Divides all ranks of the run into groups, given by their global ranks. Returns this rank's."""
        if len(partition) == 1:
            return self
        members = next(members for members in partition if self.rank in members)
        part = Ranks(members.index(self.rank), len(members))
        part.members, part._partition, part._traffic = members, partition, self._traffic
        part.timeout = self.timeout
        if part.size > 1:
            part.group, part.host_group = part.group_for("device"), part.group_for("host", "gloo")
        return part

    def new_group(self, backend: str | None = None) -> Any:
        """Makes another process group of these ranks, with the run's timeout. All global ranks call it.

        The caller destroys it.
        """
        groups = [
            dist.new_group(members, timeout=self.timeout, backend=backend) for members in self._partition
        ]
        return groups[self._partition.index(self.members)]

    def group_for(self, purpose: str, backend: str | None = None) -> Any:
        """Returns these ranks' process group for ``purpose``, made on first use. All global ranks call it.

        Later runs in this process get the same group, because each one holds threads, sockets and GPU memory.
        """
        groups = _KEPT_GROUPS.setdefault(dist.group.WORLD, {})
        key = purpose, backend, self.timeout, tuple(map(tuple, self._partition))
        if key not in groups:
            groups[key] = self.new_group(backend)
        return groups[key]

    def with_own_group(self, purpose: str) -> "Ranks":
        """Returns these ranks with the device tensors' group for ``purpose``. All global ranks call it."""
        twin = Ranks()
        vars(twin).update(vars(self), group=self.group_for(purpose) if self.size > 1 else self.group)
        return twin

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        """Inside, a collective is refused, where it would otherwise hang."""
        self.collectives_disabled = True
        try:
            yield
        finally:
            self.collectives_disabled = False

    def needs_collective(self) -> bool:
        """Whether there are other ranks to reach. Refuses if they would never join."""
        if self.collectives_disabled:
            raise Refused(
                "A collective was called in a training batch, but asynchronous workers go at their own pace, "
                "so the others would never join it. Move it to the end of an epoch or to validation, or "
                "remove the asynchronous block."
            )
        return self.size > 1

    # Device tensors

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        """Sums ``tensor`` over the ranks, and returns it."""
        if self.needs_collective():
            self.count_all_reduce(tensor.nbytes)
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts ``all_reduce_`` in the background. Returns a function that waits for the result."""
        if not self.needs_collective():
            return lambda: tensor
        self.count_all_reduce(tensor.nbytes)
        return _awaiting(dist.all_reduce(tensor, group=self.group, async_op=True), tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Returns every rank's ``tensor``, stacked."""
        return self.start_all_gather(tensor)()

    def start_all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts ``all_gather`` in the background. Returns a function that waits for the result."""
        if not self.needs_collective():
            return lambda: tensor[None]
        self.bytes_sent += tensor.nbytes * (self.size - 1)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        return _awaiting(dist.all_gather(list(stacked.unbind()), tensor, self.group, async_op=True), stacked)

    def start_all_to_all(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts sending row r to rank r. Returns a function that waits for one row from each rank."""
        if not self.needs_collective():
            return lambda: rows
        self.bytes_sent += rows[0].nbytes * (self.size - 1)
        received = torch.empty_like(rows)
        return _awaiting(dist.all_to_all_single(received, rows, group=self.group, async_op=True), received)

    def all_to_all(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Sends rank r the next ``sent[r]`` of ``values``. Returns ``received[r]`` values from rank r."""
        if not self.needs_collective():
            return values
        self.bytes_sent += (sum(sent) - sent[self.rank]) * values.element_size()
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent, group=self.group)
        return result

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replaces dense tensors with their mean over the ranks, in a few all-reduces."""
        if self.needs_collective():
            add_up = self._sum_in_rank_order if self.averages_in_rank_order else self.all_reduce_
            for bucket in _buckets(tensors):
                _unflatten(add_up(_flatten(bucket).div_(self.size)), bucket)

    def _sum_in_rank_order(self, flat: Tensor) -> Tensor:
        """A reduce-scatter and an all-gather, which send as much as an all-reduce."""
        padded = torch.cat([flat, flat.new_zeros(-len(flat) % self.size)])
        total, *others = self.start_all_to_all(padded.view(self.size, -1))()
        for other in others:
            total.add_(other)
        return self.all_gather(total).flatten()[: len(flat)]

    def sum_each_(self, tensors: Sequence[Tensor]) -> None:
        """Replaces dense tensors with their sum over the ranks, in a few all-reduces."""
        if self.needs_collective():
            for bucket in _buckets(tensors):
                _unflatten(self.all_reduce_(_flatten(bucket)), bucket)

    def broadcast_(self, tensors: Sequence[Tensor]) -> None:
        """Gives every rank the values that rank 0 has."""
        self.broadcast_from_(0, tensors, share=1)

    def broadcast_from_(self, source: int, tensors: Sequence[Tensor], share: float | None = None) -> None:
        """Gives every rank the values that rank ``source`` has.

        ``share`` of the bytes count as sent. The default is the mean when every rank is a source in turn.
        """
        if self.needs_collective():
            for bucket in _buckets(tensors):
                flat = _flatten(bucket)
                self.bytes_sent += flat.nbytes * (share or (self.size - 1) / self.size)
                dist.broadcast(flat.view(torch.uint8), src=self.members[source], group=self.group)
                if self.rank != source:
                    _unflatten(flat, bucket)

    def average_gradients_(self, params: Sequence[Tensor], probed: Sequence[Tensor] = ()) -> list[bool]:
        """Averages the gradients of ``params``. One that is missing on some ranks counts as zero there.

        Returns:
            For each of ``probed``, whether any rank has a gradient for it.
        """
        present = [param.grad is not None for param in (*params, *probed)]
        grads = [torch.zeros_like(param) if param.grad is None else _dense(param.grad) for param in params]
        if self.needs_collective() and present:
            device = (*params, *probed)[0].device
            flags = torch.tensor(present, dtype=torch.float32).to(device, non_blocking=True)
            self.average_([*map(local, grads), flags])
            if not all(present):
                present = (flags > 0).tolist()
        for param, grad, used in zip(params, grads, present, strict=False):
            param.grad = grad if used else None
        return present[len(params) :]

    # Numbers and objects, on the host

    def all_reduce_numbers(self, values: Sequence[float], op: str = "sum") -> list[float]:
        """Returns the ``sum``, ``min`` or ``max`` over the ranks of each of a few Python numbers."""
        if not self.needs_collective():
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size == 2:
            # One message each way, where gloo's all-reduce takes four. On a slow link that is measurable.
            both = tensor.new_empty(2, len(tensor))
            dist.all_to_all_single(both, tensor.repeat(2, 1), group=self.host_group)
            return getattr(both, {"min": "amin", "max": "amax"}.get(op, op))(0).tolist()
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group=self.host_group)
        return tensor.tolist()

    def broadcast_object(self, value: T) -> T:
        """Returns the ``value`` of rank 0."""
        box = [value]
        if self.needs_collective():
            dist.broadcast_object_list(box, src=self.members[0], group=self.host_group)
        return box[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's ``value``."""
        values = [value] * self.size
        if self.needs_collective():
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Returns every rank's ``value`` on rank 0, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.needs_collective():
            # The value of rank 0 can be large, and needs no copy.
            sent = value if self.rank else None
            dist.gather_object(sent, values or None, dst=self.members[0], group=self.host_group)
        return [value, *values[1:]] if self.rank == 0 else []


compat.add_released_names(Ranks, compat.RANKS_METHODS)


def _dense(grad: Tensor) -> Tensor:
    return grad if grad.layout == torch.strided else grad.to_dense()


def _awaiting(work: Any, result: Tensor) -> Callable[[], Tensor]:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait


def _buckets(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        bucket, size = filling.get(tensor.dtype, ([], 0))
        if not bucket or size + tensor.numel() > _BUCKET_VALUES:
            bucket, size = [], 0
            buckets.append(bucket)
        bucket.append(tensor)
        filling[tensor.dtype] = bucket, size + tensor.numel()
    return buckets


def _flatten(bucket: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in bucket])


def _unflatten(flat: Tensor, bucket: list[Tensor]) -> None:
    parts = flat.split([tensor.numel() for tensor in bucket])
    with torch.no_grad():
        torch._foreach_copy_(bucket, [part.view(t.shape) for part, t in zip(parts, bucket, strict=True)])
