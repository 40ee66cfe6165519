"""Training loops that take turns. Each has a process of its own, and only one runs at a time."""

import logging
import multiprocessing
import os
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

import psutil
import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.peers.figures import now
from benchmarks.peers.setting import Setting
from trainer.engine.checkpoint.async_writer import THREAD_NAME

# The server has imported Lightning and has not touched CUDA.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "trainer.app.cli", "trainer.app.commands.job", "torch._dynamo"])


@dataclass(frozen=True)
class Turn:
    seconds: float
    """For each step."""
    resident: int
    tensors: int
    """The peak of all tensors' bytes up to the first turn, if that was asked for."""


@dataclass(frozen=True)
class Entrant:
    loop: Callable[[], object]
    """Trains without end, and calls ``Baton.held.before_step()`` before each step."""
    steps: int
    warm_up: int = 3
    count_tensors: bool = False
    wall: bool = False


class Baton:
    held: ClassVar["Baton"]

    def __init__(self, entrant: Entrant, device: str, pipe: Connection) -> None:
        self.entrant, self.device, self.pipe = entrant, device, pipe
        self.left, self.since, self.tensors = entrant.warm_up, 0.0, 0
        self.profiler: Any = None
        if entrant.count_tensors and device == "cpu":
            self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
            self.profiler.start()

    def before_step(self) -> None:
        if not self.left:
            seconds = (now(self.device, self.entrant.wall) - self.since) / self.entrant.steps
            self.tensors = self.tensors or self._peak()
            # Periodic saves are far apart, and a write that went on would disturb the next one's turn.
            for thread in threading.enumerate():
                if thread.name == THREAD_NAME:
                    thread.join()
            self.pipe.send(Turn(seconds, psutil.Process().memory_info().rss, self.tensors))
            self.left = self.pipe.recv()
            self.since = now(self.device, self.entrant.wall)
        self.left -= 1

    def _peak(self) -> int:
        if self.profiler is None:
            return torch.cuda.max_memory_allocated() if self.device == "cuda" else 0
        self.profiler.stop()
        events = [e for e in self.profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


class PassBaton(pl.Callback):
    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        Baton.held.before_step()


def send_output_to(path: Path) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def _enter(entrant: Entrant, device: str, pipe: Connection, folder: Path) -> None:
    send_output_to(folder / "output.txt")
    os.chdir(folder)
    # The loop is killed, so whatever it leaves must lie in the scratch folder.
    tempfile.tempdir = str(folder)
    warnings.simplefilter("ignore")
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    Baton.held = Baton(entrant, device, pipe)
    entrant.loop()


@contextmanager
def started(entrants: Mapping[str, Entrant], setting: Setting) -> Iterator[dict[str, Callable[[], Turn]]]:
    """For each entrant, warmed up, the function that gives it a turn."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(_running(entrant, setting)) for name, entrant in entrants.items()}


@contextmanager
def _running(entrant: Entrant, setting: Setting) -> Iterator[Callable[[], Turn]]:
    folder = Path(tempfile.mkdtemp(dir=setting.scratch))
    near, far = CONTEXT.Pipe()
    process = CONTEXT.Process(target=_enter, args=(entrant, setting.device, far, folder))
    process.start()
    far.close()

    def wait() -> Turn:
        try:
            return near.recv()
        except EOFError:
            raise RuntimeError(f"A loop ended early:\n{(folder / 'output.txt').read_text()}") from None

    def turn() -> Turn:
        near.send(entrant.steps)
        return wait()

    try:
        wait()
        yield turn
    finally:
        process.kill()
        process.join()
