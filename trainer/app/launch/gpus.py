"""Counts GPUs, and gives jobs that run side by side on one machine different ones."""

import fcntl
import logging
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

log = logging.getLogger("trainer")


def count_gpus() -> int:
    """Returns how many GPUs this process can use, without initializing CUDA in it.

    On MIG, or without NVML, torch counts through the CUDA runtime, after which no forked rank could use it.
    """
    if sys.platform != "linux" or torch.cuda.is_initialized():
        return _count_here()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_count_here).result()


def _count_here() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def free_gpus(count: int, visible: int, wait: bool) -> Iterator[list[int]]:
    """Reserves ``count`` ``visible`` GPUs that no other job of this user has, and yields their indices.

    If too few are free, it waits for them. Without ``wait``, it yields the first ``count`` GPUs instead.
    """
    folder = Path(tempfile.gettempdir(), f"chain-trainer-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    lock_files = [folder / f"gpu-{name}" for name in _gpu_names(visible)]
    announced = False
    while True:
        with ExitStack() as locks:
            taken: list[int] = []
            # One job chooses at a time, so that two never end up with half of what they need.
            with (folder / "choosing").open("w") as choosing:
                fcntl.lockf(choosing, fcntl.LOCK_EX)
                for index, path in enumerate(lock_files):
                    if len(taken) < count and _try_lock(locks, path):
                        taken.append(index)
                if len(taken) < count:
                    locks.close()
            if len(taken) == count or not wait:
                yield taken if len(taken) == count else list(range(count))
                return
        if not announced:
            log.info(f"Waiting for {count} free GPUs.")
            announced = True
        time.sleep(0.5)


def _gpu_names(visible: int) -> list[str]:
    """Returns a name for each visible GPU that is the same in every process that sees that GPU."""
    if listed := os.environ.get("CUDA_VISIBLE_DEVICES"):
        names = [name.strip().replace("/", "-") for name in listed.split(",")[:visible]]
    else:
        names = [str(index) for index in range(visible)]
    if job := os.environ.get("SLURM_JOB_ID"):
        # Where SLURM confines a step to its GPUs, it numbers each step's from 0.
        step = os.environ.get("SLURM_STEP_ID", "batch")
        return [f"{job}.{step}-{name}" for name in names]
    return names


def _try_lock(locks: ExitStack, path: Path) -> bool:
    try:
        fcntl.lockf(locks.enter_context(path.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
