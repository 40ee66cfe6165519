"""Requests to stop. A handler only takes note; the run acts on it between updates."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

if sys.platform == "linux":
    RELAYED_INTERRUPT = signal.SIGRTMIN
else:
    RELAYED_INTERRUPT = signal.SIGVTALRM
"""How a launcher passes Ctrl-C on. A terminal sends SIGINT to the ranks too, and two would stop at once."""
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""What SLURM is asked to send before a time limit. submitit asks for the second."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *REQUEUE_SIGNALS, RELAYED_INTERRUPT)

_PR_SET_PDEATHSIG = 1


def exit_code(number: int) -> int:
    return 130 if number in (signal.SIGINT, RELAYED_INTERRUPT) else 143


class Stopped(BaseException):
    """Unwinds a run that a signal has ended."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopRequests:
    """This process's stop signals. Until ``deferred`` is set there is nothing to save, so they stop it."""

    def __init__(self) -> None:
        self.received = 0
        self.deferred = False
        self.before_abort: Callable[[], object] = lambda: None
        self._interrupts = 0
        self._owner = os.getpid()

    def install(self) -> None:
        self._owner = os.getpid()
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        if os.getpid() != self._owner:
            # A helper process that inherited this handler must still obey its parent's terminate().
            if number == signal.SIGTERM:
                os._exit(exit_code(number))
            return
        self._interrupts += number == signal.SIGINT
        if self._interrupts > 1:
            try:
                self.before_abort()
            finally:
                os._exit(exit_code(number))
        first, self.received = not self.received, self.received or number
        if first and not self.deferred:
            raise Stopped(number)


def die_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(0.5)
    os._exit(1)


def shield_loader_workers() -> None:
    """Lets forked loader workers outlast a signal to the whole job, but never their rank.

    torch ends a worker on SIGTERM, which fails the step that the run must finish before it saves.
    """
    if sys.platform == "linux":
        parent = os.getpid()
        os.register_at_fork(after_in_child=lambda: _shield(parent))


def _shield(parent: int) -> None:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if os.getppid() == parent and "torch.utils.data.dataloader" in callers:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_obey_only, args=(parent,), daemon=True).start()


def _obey_only(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
        if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            break
    os._exit(0)
