"""Gives jobs that run side by side on one machine different GPUs."""

import fcntl
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

log = logging.getLogger("trainer")


@contextmanager
def free_gpus(count: int, visible: int, wait: bool) -> Iterator[list[int]]:
    """Holds ``count`` GPUs that no other job of this user holds. Without ``wait``, it may share them."""
    folder = Path(tempfile.gettempdir(), f"chain-trainer-gpus-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (listed.replace("/", "-").split(",") if listed else list(map(str, range(visible))))[:visible]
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
