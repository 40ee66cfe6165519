"""Starts a job's ranks as child processes, and finds out which of them caused a failure."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType

from trainer.app.launch.outcome import Outcome
from trainer.engine.callbacks.signals import RELAYED_INTERRUPT, REQUEUE_SIGNALS, STOP_SIGNALS, die_with_parent

Work = Callable[[int], Outcome]

# How long the other ranks get to report after one has failed, so that the true cause is among the reports.
_GRACE_SECONDS = 3.0


class Launcher:
    """Starts one process for each rank, passes signals on to them, and combines their outcomes.

    Args:
        timeout: The seconds that the other ranks get to end after one has finished.
        first_rank: The global rank of the first process, for messages.
    """

    def __init__(self, timeout: float, first_rank: int = 0) -> None:
        self.timeout = timeout
        self.first_rank = first_rank
        self.processes: list[BaseProcess] = []
        self.received = 0
        """The first stop signal that reached this process while the job ran, or a later one to requeue."""
        self._interrupts = 0

    def run(self, work: Work, count: int) -> Outcome:
        """Calls ``work(local_rank)`` in each of ``count`` processes, and returns the job's outcome."""
        # A forked process starts with Lightning imported, but forking is safe on Linux only.
        if sys.platform == "linux":
            context = multiprocessing.get_context("fork")
        else:
            context = multiprocessing.get_context("spawn")
        pipes = []
        # Signals are held back until every process has installed its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        handlers = {number: signal.signal(number, self._relay) for number in STOP_SIGNALS}
        try:
            for local_rank in range(count):
                reader, writer = context.Pipe(duplex=False)
                child = context.Process(target=_run_rank, args=(work, local_rank, writer, os.getpid()))
                child.start()
                writer.close()
                self.processes.append(child)
                pipes.append(reader)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            return self._combine(self._gather(pipes))
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _relay(self, number: int, frame: FrameType | None) -> None:
        """Passes a stop signal on to the ranks. A second Ctrl-C kills them."""
        # SLURM sends a preempted job both SIGTERM and the signal that asks for a requeue.
        if not self.received or number in REQUEUE_SIGNALS:
            self.received = number
        if number == signal.SIGINT:
            self._interrupts += 1
            number = RELAYED_INTERRUPT
        if self._interrupts > 1:
            number = signal.SIGKILL
        for process in self.processes:
            if process.pid is not None and process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def _gather(self, pipes: list[Connection]) -> dict[int, Outcome]:
        """Returns the outcomes by local rank. A rank that has not reported in time is left out."""
        outcomes: dict[int, Outcome] = {}
        deadline = float("inf")
        while len(outcomes) < len(pipes) and time.monotonic() < deadline:
            running = [rank for rank in range(len(pipes)) if rank not in outcomes]
            # A rank's DataLoader workers hold its pipe open, so its death has to be polled for.
            wait([pipes[rank] for rank in running], timeout=0.1)
            for rank in running:
                outcome = self._poll(self.processes[rank], pipes[rank])
                if outcome is not None:
                    outcomes[rank] = outcome
                    deadline = min(deadline, time.monotonic() + self._seconds_to_wait_after(outcome))
        if not any(outcome.has_failed for outcome in outcomes.values()):
            # Loggers may still be sending.
            for rank, outcome in outcomes.items():
                self.processes[rank].join(self._seconds_to_wait_after(outcome))
        return outcomes

    def _seconds_to_wait_after(self, outcome: Outcome) -> float:
        return self.timeout if outcome.status == "finished" else _GRACE_SECONDS

    def _poll(self, process: BaseProcess, pipe: Connection) -> Outcome | None:
        """Returns what the process reported or how it died, or None if it is still running."""
        # Read first, so that a process that reports and exits in between is not taken for dead.
        code = process.exitcode
        with suppress(EOFError, OSError):
            if pipe.poll():
                return pipe.recv()
        if code is None:
            return None
        if code == 130 or self._interrupts > 1:
            return Outcome("interrupted", signal=signal.SIGINT)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        error = f"died: process {process.pid} {how}."
        if code == -signal.SIGKILL:
            error += " If memory ran out, +strategy=auto finds settings that fit."
        return Outcome("failed", error, time=0.0)

    def _combine(self, outcomes: dict[int, Outcome]) -> Outcome:
        """Returns the outcome that explains the others: a rank's own error, a signal, or a rank that hung."""
        count = len(self.processes)
        silent = [f"rank {self.first_rank + rank}" for rank in range(count) if rank not in outcomes]
        frozen = f"{' and '.join(silent)} froze: no answer within cluster.timeout={self.timeout:g} seconds."
        failures = {rank: outcome for rank, outcome in outcomes.items() if outcome.has_failed}
        own_failures = {rank: outcome for rank, outcome in failures.items() if outcome.cause == "own"}
        if own_failures:
            rank = min(own_failures, key=lambda rank: own_failures[rank].time)
            outcome = own_failures[rank]
            same_on_all = [other.error for other in own_failures.values()] == [outcome.error] * count
            if not outcome.time:
                outcome.error = f"rank {self.first_rank + rank} {outcome.error}"
            elif not same_on_all:
                outcome.error = f"rank {self.first_rank + rank}: {outcome.error}"
            # NCCL aborts the ranks that wait, and not the one that they wait for.
            if silent and "SIGABRT" in outcome.error:
                outcome.error += f" Before that, perhaps {frozen}"
            return outcome
        for outcome in outcomes.values():
            if outcome.status == "interrupted":
                return outcome
        earliest = min(failures.values(), key=lambda outcome: outcome.time, default=None)
        if silent and (earliest is None or earliest.cause != "lost peer"):
            return Outcome("failed", frozen)
        return next(iter(failures.values())) if failures else outcomes[0]


def _run_rank(work: Work, local_rank: int, pipe: Connection, parent: int) -> None:
    die_with_parent(parent)
    try:
        outcome = work(local_rank)
    except BaseException as error:
        outcome = Outcome.of(error)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pipe.send(outcome)
