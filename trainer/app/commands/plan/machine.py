"""What this machine offers a rank: memory, arithmetic and the link to the others."""

import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import torch

from trainer.chain.distributed.group import Ranks
from trainer.engine.callbacks.progress import peak_resident_bytes

# Left for the allocator's gaps, workspaces and loaders.
_USABLE = {"cuda": 0.9, "cpu": 0.7}
# A probe on a GPU grows until it takes this long. A shorter one mostly times the launch.
_LONG_ENOUGH = 0.01
_MESSAGE_VALUES = (1 << 19, 1 << 22, 1 << 25)
_MATRIX_WIDTHS = (1024, 4096, 8192)


@dataclass(frozen=True)
class Machine:
    device: torch.device
    memory: int | None
    """None when planning for devices that are not here."""
    link_bytes_per_second: float | None = None
    flops_per_second: float | None = None


def free_memory(device: torch.device, ranks_here: int) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(_USABLE["cuda"] * torch.cuda.mem_get_info(device)[0])
    return int(_USABLE["cpu"] * max(0, min(_host_room(ranks_here))))


def room_for_a_copy(ranks_here: int) -> int:
    """Host memory that stays free even when this process is back at its peak."""
    given_back = peak_resident_bytes() - psutil.Process().memory_info().rss
    return free_memory(torch.device("cpu"), ranks_here) - max(0, given_back)


def _host_room(ranks_here: int) -> Iterator[float]:
    yield psutil.virtual_memory().available / ranks_here
    used = psutil.Process().memory_info()
    for kind, size in (
        (resource.RLIMIT_AS, used.vms),
        (resource.RLIMIT_DATA, getattr(used, "data", used.rss)),
    ):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - size
    for limit in _cgroup_limits():
        yield limit / ranks_here - used.rss


def _cgroup_limits() -> Iterator[int]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            name = {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller)
            for level in (Path(group), *Path(group).parents) if name else ():
                with suppress(OSError, ValueError):
                    yield int(
                        Path("/sys/fs/cgroup", controller, level.relative_to("/"), name or "").read_text()
                    )


def probe_speeds(device: torch.device, ranks: Ranks, in_16_bits: bool = False) -> tuple[float, float]:
    """Bytes sent and FLOPs done in a second, on the slowest rank. Takes about a second on a slow link."""
    dtype = torch.float16 if in_16_bits and device.type != "cpu" else torch.float32

    def all_reduce(values: int) -> Callable[[], object]:
        return partial(ranks.all_reduce_, torch.zeros(values, device=device))

    def multiply(width: int) -> Callable[[], object]:
        square = torch.ones(width, width, dtype=dtype, device=device)
        return partial(torch.mm, square, square)

    values, link_seconds = _probe(all_reduce, _MESSAGE_VALUES, device, ranks)
    width, product_seconds = _probe(multiply, _MATRIX_WIDTHS, device, ranks)
    sent = 2 * 4 * values * (ranks.size - 1) / ranks.size
    return sent / link_seconds, 2 * width**3 / product_seconds


def _probe(
    work_of: Callable[[int], Callable[[], object]], sizes: Sequence[int], device: torch.device, ranks: Ranks
) -> tuple[int, float]:
    """The size that was timed last, and the slowest rank's seconds. All ranks stop at the same size."""
    for size in sizes:
        (seconds,) = ranks.all_reduce_numbers([_best_time(work_of(size), device)], "max")
        if device.type == "cpu" or seconds >= _LONG_ENOUGH:
            break
    return size, seconds


def _best_time(work: Callable[[], object], device: torch.device) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times[1:])
