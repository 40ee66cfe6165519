"""The processes of a run, as blocks and the engine talk to them. All of it works in one process too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.chain.errors import Refused

T = TypeVar("T")

# Bounds the temporary copy that a flat all-reduce makes.
_BUCKET_VALUES = 1 << 24


class Ranks:
    def __init__(self, rank: int = 0, size: int = 1, host_group: Any = None) -> None:
        self.rank, self.size = rank, size
        # A gloo group beside NCCL's, so that control messages never wait for the GPU.
        self._host_group = host_group
        self.bytes_sent = 0.0
        """What this rank has sent in tensor collectives, as ring algorithms send it."""
        self.timeout = timedelta(minutes=30)
        """How long to wait for a rank that does not answer."""
        self.collectives_disabled = False
        """Whether the other ranks are elsewhere in the run, so that none would join a collective."""

    @contextmanager
    def without_collectives(self) -> Iterator[None]:
        self.collectives_disabled = True
        try:
            yield
        finally:
            self.collectives_disabled = False

    def needs_collective(self) -> bool:
        """Whether a collective has other ranks to reach. Refuses one that they would never join."""
        if self.collectives_disabled:
            raise Refused(
                "A collective was called in a training batch, but under this exchange the workers go at "
                "their own pace, so the others would never join it. Move it to the end of an epoch or to "
                "validation, or choose another exchange."
            )
        return self.size > 1

    @property
    def host_group(self) -> Any:
        """The process group for objects and host tensors. None stands for the default one."""
        return self._host_group

    def count_all_reduce(self, size_in_bytes: int) -> None:
        self.bytes_sent += 2 * size_in_bytes * (self.size - 1) / self.size

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.needs_collective():
            self.count_all_reduce(tensor.nbytes)
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked, on every rank."""
        if not self.needs_collective():
            return tensor[None]
        self.bytes_sent += tensor.nbytes * (self.size - 1)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        dist.all_gather(list(stacked.unbind()), tensor)
        return stacked

    def start_all_gather(self, tensor: Tensor) -> Callable[[], Tensor]:
        """``all_gather`` in the background. What it returns waits for the result."""
        if not self.needs_collective():
            return lambda: tensor[None]
        self.bytes_sent += tensor.nbytes * (self.size - 1)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        return _awaiting(dist.all_gather(list(stacked.unbind()), tensor, async_op=True), stacked)

    def start_all_to_all(self, rows: Tensor) -> Callable[[], Tensor]:
        """Sends row r to rank r in the background. What it returns waits for a row from each rank."""
        if not self.needs_collective():
            return lambda: rows
        self.bytes_sent += rows[0].nbytes * (self.size - 1)
        received = torch.empty_like(rows)
        return _awaiting(dist.all_to_all_single(received, rows, async_op=True), received)

    def average_(self, tensors: Sequence[Tensor]) -> None:
        """Replaces dense tensors with their mean over ranks, in few collectives of a fixed layout."""
        if self.needs_collective():
            for bucket in _buckets(tensors):
                _unflatten(self.all_reduce_(_flatten(bucket).div_(self.size)), bucket)

    def broadcast_(self, tensors: Sequence[Tensor]) -> None:
        self.copy_from_(0, tensors, share=1)

    def copy_from_(self, source: int, tensors: Sequence[Tensor], share: float | None = None) -> None:
        """``broadcast_object`` of the bytes count as sent. By default, the mean over ranks that take turns as source."""
        if self.needs_collective():
            for bucket in _buckets(tensors):
                flat = _flatten(bucket)
                self.bytes_sent += flat.nbytes * (share or (self.size - 1) / self.size)
                dist.broadcast(flat.view(torch.uint8), src=source)
                if self.rank != source:
                    _unflatten(flat, bucket)

    def average_gradients_(self, params: Sequence[Tensor], probed: Sequence[Tensor] = ()) -> list[bool]:
        """Averages the gradients of ``params``. One that is missing on some ranks counts as zero there.

        Returns, for each of ``probed``, whether any rank has a gradient for it.
        """
        present = [param.grad is not None for param in (*params, *probed)]
        grads = [torch.zeros_like(param) if param.grad is None else param.grad.to_dense() for param in params]
        if self.needs_collective() and present:
            flags = torch.tensor(present, dtype=torch.float32).to(
                (*params, *probed)[0].device, non_blocking=True
            )
            self.average_([*grads, flags])
            if not all(present):
                present = (flags > 0).tolist()
        for param, grad, used in zip(params, grads, present, strict=False):
            param.grad = grad if used else None
        return present[len(params) :]

    def all_reduce_numbers(self, values: Sequence[float], op: str = "sum") -> list[float]:
        """The sum, min or max over ranks of a few host numbers."""
        if not self.needs_collective():
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size == 2:
            # One message each way, where gloo's all-reduce takes four. It shows beside dgc's few bytes.
            both = tensor.new_empty(2, len(tensor))
            dist.all_to_all_single(both, tensor.repeat(2, 1), group=self._host_group)
            return getattr(both, {"min": "amin", "max": "amax"}.get(op, op))(0).tolist()
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group=self._host_group)
        return tensor.tolist()

    def broadcast_object(self, value: T) -> T:
        """The first rank's value, on every rank."""
        box = [value]
        if self.needs_collective():
            dist.broadcast_object_list(box, src=0, group=self._host_group)
        return box[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.needs_collective():
            dist.all_gather_object(values, value, group=self._host_group)
        return values

    def gather_object(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.needs_collective():
            # The first rank's own value can be large, and needs no copy.
            dist.gather_object(value if self.rank else None, values or None, dst=0, group=self._host_group)
        return [value, *values[1:]] if self.rank == 0 else []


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
