"""Measures what this machine offers a rank: free memory, compute speed and the speed of the link."""

import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from trainer.chain.costs import ring_all_reduce_bytes
from trainer.chain.distributed.group import Ranks
from trainer.engine.callbacks.meter import peak_resident_bytes

# The fraction of free memory to plan with. The rest is for fragmentation, workspaces and data loaders.
_USABLE = {"cuda": 0.9, "cpu": 0.7}
# A probe on a GPU grows until it takes this many seconds. A shorter one mostly times the launch.
_MIN_PROBE_SECONDS = 0.01
_MESSAGE_SIZES = (1 << 19, 1 << 22, 1 << 25)
_MATRIX_WIDTHS = (1024, 4096, 8192)


@dataclass(frozen=True)
class Machine:
    """The resources of one rank. A speed that was not measured is None."""

    device: torch.device
    memory: int | None
    """The usable bytes, or None when planning for devices that are not here."""
    link_bytes_per_second: float | None = None
    flops_per_second: float | None = None
    per_node: int | None = None
    """The ranks on each node. None if they all share one."""


def free_memory(device: torch.device, local_ranks: int) -> int:
    """Returns the bytes that a rank may use on ``device``. On a CPU, ``local_ranks`` share the memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(_USABLE["cuda"] * torch.cuda.mem_get_info(device)[0])
    return int(_USABLE["cpu"] * max(0, min(_free_host_memory(local_ranks))))


def room_for_a_copy(local_ranks: int) -> int:
    """Returns the bytes of host memory that stay free even when this process is back at its peak."""
    below_peak = peak_resident_bytes() - psutil.Process().memory_info().rss
    return free_memory(torch.device("cpu"), local_ranks) - max(0, below_peak)


def _free_host_memory(local_ranks: int) -> Iterator[float]:
    """Yields what each limit leaves this process: physical memory, ``ulimit`` and control groups."""
    yield psutil.virtual_memory().available / local_ranks
    used = psutil.Process().memory_info()
    for kind, size in (
        (resource.RLIMIT_AS, used.vms),
        (resource.RLIMIT_DATA, getattr(used, "data", used.rss)),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - size
    for limit in _cgroup_limits():
        yield limit / local_ranks - used.rss


def _cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of this process's control group and its ancestors, in cgroup v1 or v2."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
            if name is None:
                continue
            for level in (Path(group), *Path(group).parents):
                # A level without a limit has no such file, or the word "max" in it.
                with suppress(OSError, ValueError):
                    yield int(Path("/sys/fs/cgroup", controller, level.relative_to("/"), name).read_text())


def probe_speeds(device: torch.device, ranks: Ranks, low_precision: bool = False) -> tuple[float, float]:
    """Returns the bytes sent per second and the FLOPs per second of the slowest rank.

    All ranks must call it. It takes about a second on a slow link.
    """
    dtype = torch.float16 if low_precision and device.type != "cpu" else torch.float32

    def all_reduce(numel: int) -> Callable[[], object]:
        return partial(ranks.all_reduce_, torch.zeros(numel, device=device))

    def multiply(width: int) -> Callable[[], object]:
        square = torch.ones(width, width, dtype=dtype, device=device)
        return partial(torch.mm, square, square)

    numel, link_seconds = _probe(all_reduce, _MESSAGE_SIZES, device, ranks)
    width, product_seconds = _probe(multiply, _MATRIX_WIDTHS, device, ranks)
    sent = ring_all_reduce_bytes(numel * torch.float32.itemsize, ranks.size)
    return sent / link_seconds, 2 * width**3 / product_seconds


def _probe(
    work_of: Callable[[int], Callable[[], object]], sizes: Sequence[int], device: torch.device, ranks: Ranks
) -> tuple[int, float]:
    """Times work of growing sizes, and returns the last size with the slowest rank's seconds for it.

    All ranks stop at the same size.
    """
    for size in sizes:
        (seconds,) = ranks.all_reduce_numbers([_best_time(work_of(size), device)], "max")
        if device.type == "cpu" or seconds >= _MIN_PROBE_SECONDS:
            break
    return size, seconds


def _best_time(work: Callable[[], object], device: torch.device) -> float:
    """Returns the shortest of three timings, after one to warm up."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times[1:])
