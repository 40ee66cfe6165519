"""Stop signals. A handler only records them, and the run saves and stops between updates."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

if sys.platform == "linux":
    RELAYED_INTERRUPT = signal.SIGRTMIN
else:
    RELAYED_INTERRUPT = signal.SIGVTALRM
"""How a launcher passes Ctrl-C on. The ranks get SIGINT from the terminal, and a second would abort them."""
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
"""What SLURM is asked to send before a time limit. submitit asks for the second."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *REQUEUE_SIGNALS, RELAYED_INTERRUPT)

_PR_SET_PDEATHSIG = 1


def exit_code(number: int) -> int:
    """Returns the exit code of a run that the signal ``number`` has stopped."""
    return 130 if number in (signal.SIGINT, RELAYED_INTERRUPT) else 143


class Stopped(BaseException):
    """Unwinds a run that a signal has ended."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class StopRequests:
    """Records this process's stop signals. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self.received = 0
        """The first stop signal that came, or 0."""
        self.deferred = False
        """Whether a signal is only recorded. Until there is something to save, it raises ``Stopped``."""
        self.before_abort: Callable[[], object] = lambda: None
        """Runs on a second Ctrl-C, before the process ends."""
        self._interrupts = 0
        self._owner = os.getpid()

    def install(self) -> None:
        """Installs the signal handlers in this process."""
        self._owner = os.getpid()
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._owner:
            # A helper process that inherited this handler must still obey its parent's terminate().
            if number == signal.SIGTERM:
                os._exit(exit_code(number))
            return
        if number == signal.SIGINT:
            self._interrupts += 1
        if self._interrupts > 1:
            try:
                self.before_abort()
            finally:
                os._exit(exit_code(number))
        if not self.received:
            self.received = number
            if not self.deferred:
                raise Stopped(number)


def die_with_parent(parent: int) -> None:
    """Makes this process end when its parent, the process ``parent``, does."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=_exit_after, args=(parent,), daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def _exit_after(parent: int) -> None:
    while os.getppid() == parent:
        threading.Event().wait(0.5)
    os._exit(1)


def shield_loader_workers() -> None:
    """Makes forked DataLoader workers ignore a signal to the whole job, but still end with their rank.

    torch ends a worker on SIGTERM, which fails the step that the run must finish before it saves.
    """
    if sys.platform == "linux":
        parent = os.getpid()
        os.register_at_fork(after_in_child=lambda: _shield_if_loader_worker(parent))


def _shield_if_loader_worker(parent: int) -> None:
    # torch has not marked the process as a worker yet, so only the stack shows who forked it.
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if os.getppid() == parent and "torch.utils.data.dataloader" in callers:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_exit_on_parents_signal, args=(parent,), daemon=True).start()


def _exit_on_parents_signal(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
        if received is not None and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            break
    os._exit(0)
