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
    """How many GPUs this process can use. Unlike torch's own count, it never starts CUDA here.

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
    """Holds ``count`` GPUs that no other job of this user holds. Without ``wait``, it may share them."""
    folder = Path(tempfile.gettempdir(), f"chain-trainer-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (listed.replace("/", "-").split(",") if listed else list(map(str, range(visible))))[:visible]
    if job := os.environ.get("SLURM_JOB_ID"):
        # Where SLURM confines a step to its GPUs, it numbers each step's from 0.
        names = [f"{job}.{os.environ.get('SLURM_STEP_ID', 'batch')}-{name.strip()}" for name in names]
    announced = False
    while True:
        with ExitStack() as held:
            taken: list[int] = []
            # One job chooses at a time, so that two never end up with half of what they need.
            with (folder / "choosing").open("w") as turn:
                fcntl.lockf(turn, fcntl.LOCK_EX)
                for index, name in enumerate(names):
                    if len(taken) < count and _hold(held, folder / f"gpu-{name.strip()}"):
                        taken.append(index)
                if len(taken) < count:
                    held.close()
            if len(taken) == count or not wait:
                yield taken if len(taken) == count else list(range(count))
                return
        if not announced:
            log.info(f"Waiting for {count} free GPUs.")
            announced = True
        time.sleep(0.5)


def _hold(held: ExitStack, path: Path) -> bool:
    try:
        fcntl.lockf(held.enter_context(path.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
