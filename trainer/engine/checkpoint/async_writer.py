"""Writes checkpoints in a background thread, while training continues."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from trainer.engine.checkpoint.memory import snapshot

T = TypeVar("T")
Task = Callable[[], object]

log = logging.getLogger("trainer")

THREAD_NAME = "checkpoint writer"
# A thread's stack, and the address space that malloc reserves for it.
_THREAD_BYTES = 1 << 27


class AsyncWriter:
    """Runs the tasks of a save in a thread, in order. One save is under way at a time.

    Args:
        room: Returns how many bytes of host memory a copy of the checkpoint may take.
    """

    def __init__(self, room: Callable[[], int] = lambda: 0) -> None:
        self.room = room
        self._tasks: list[Task] | None = None
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._has_warned = False
        self._pinned = snapshot.PinnedBuffer()
        self._pinned_is_free = True

    @property
    def defers(self) -> bool:
        """Whether the caller is inside ``deferring``."""
        return self._tasks is not None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Collects the tasks given inside, and then starts them in the thread. A failure cancels the rest."""
        self.finish()
        self._tasks = []
        self._pinned_is_free = True
        try:
            yield
            tasks = self._tasks
        finally:
            self._tasks = None
        if tasks:
            gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            self._thread = threading.Thread(
                target=self._work, args=(tasks, gpu), name=THREAD_NAME, daemon=True
            )
            self._thread.start()

    def run(self, task: Task) -> None:
        """Queues ``task`` inside ``deferring``. Otherwise waits for the save under way, and runs it."""
        if self._tasks is None:
            self.wait()
            task()
        else:
            self._tasks.append(task)

    def write(self, write: Callable[[T], object], state: T) -> None:
        """Calls ``write`` later on a copy of ``state``, or now on ``state`` if no copy can be made."""
        copied = self._copy(state) if self._tasks is not None else None
        if copied is not None:
            self.run(lambda: write(copied))
            return
        earlier = self._tasks or []
        self._tasks = None
        for task in [*earlier, lambda: write(state)]:
            self.run(task)

    def _copy(self, state: T) -> T | None:
        """Returns a copy of ``state`` on the host, or None if none can be made."""
        pinned = self._pinned if self._pinned_is_free else None
        self._pinned_is_free = False
        try:
            # The host counts the pinned buffer as used, although the copy goes into it.
            room = self.room() + (0 if pinned is None else pinned.nbytes)
            if snapshot.size_of(state) + _THREAD_BYTES <= room:
                return snapshot.snapshot(state, pinned)
            reason = "host memory has no room for a copy"
        except Exception as error:
            # Some things that torch saves it cannot copy, such as a tensor inside a graph.
            reason = f"it cannot be copied ({type(error).__name__})"
        if not self._has_warned:
            self._has_warned = True
            log.info(f"Training waits while a checkpoint is written, because {reason}.")
        return None

    def _work(self, tasks: list[Task], gpu: int | None) -> None:
        try:
            if gpu is not None:
                # A new thread starts on GPU 0, and would take memory there.
                torch.cuda.set_device(gpu)
            while tasks:
                tasks.pop(0)()
        except BaseException as error:
            self._error = error

    def wait(self) -> None:
        """Waits for the save under way, if there is one."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def check(self) -> None:
        """Raises the error of a save that has failed, once."""
        error = self._error
        if error is not None:
            self._error = None
            raise error

    def finish(self) -> None:
        """Waits for the save under way, and raises its error if it failed."""
        self.wait()
        self.check()
