"""Runs a job's ranks as fresh processes, and tells which of them ended it."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from trainer.app.launch.outcome import Outcome
from trainer.engine.callbacks.signals import RELAYED_INTERRUPT, REQUEUE_SIGNALS, STOP_SIGNALS, die_with_parent

Work = Callable[[int], Outcome]

# How long the others get to report after one rank has ended badly, so that the true cause is among them.
_GRACE_SECONDS = 3.0


class Launcher:
    def __init__(self, timeout: float, first_rank: int = 0) -> None:
        self.timeout, self.first_rank = timeout, first_rank
        self.processes: list[Any] = []
        self.received = 0
        """The first stop signal that reached this process while the job ran, or else a request to requeue."""
        self._interrupts = 0

    def run(self, work: Work, count: int) -> Outcome:
        # A fork starts with Lightning imported. Only on Linux is that safe.
        context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        pipes = []
        # Until every process has its handlers, signals wait.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        handlers = {number: signal.signal(number, self._relay) for number in STOP_SIGNALS}
        try:
            for local_rank in range(count):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(target=_run_rank, args=(work, local_rank, writer, os.getpid()))
                process.start()
                writer.close()
                self.processes.append(process)
                pipes.append(reader)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            return self._verdict(self._gather(pipes))
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _relay(self, number: int, frame: Any) -> None:
        # SLURM sends a preempted job both SIGTERM and the signal that asks for a requeue.
        if not self.received or number in REQUEUE_SIGNALS:
            self.received = number
        self._interrupts += number == signal.SIGINT
        relayed = RELAYED_INTERRUPT if number == signal.SIGINT else number
        for process in self.processes:
            with suppress(ProcessLookupError):
                if process.exitcode is None:
                    os.kill(process.pid, signal.SIGKILL if self._interrupts > 1 else relayed)

    def _gather(self, pipes: list[Connection]) -> dict[int, Outcome]:
        """By local rank. One that is left out was still silent when the others had given up."""
        outcomes: dict[int, Outcome] = {}
        deadline = float("inf")
        while len(outcomes) < len(pipes) and time.monotonic() < deadline:
            # A rank's loader workers hold its pipe open, so its death has to be polled for.
            wait([pipe for rank, pipe in enumerate(pipes) if rank not in outcomes], timeout=0.1)
            for rank, pipe in enumerate(pipes):
                if rank not in outcomes and (outcome := self._report(rank, pipe)):
                    outcomes[rank] = outcome
                    patience = self.timeout if outcome.status == "finished" else _GRACE_SECONDS
                    deadline = min(deadline, time.monotonic() + patience)
        if all(outcome.status in ("finished", "interrupted") for outcome in outcomes.values()):
            # Loggers may still be sending.
            for rank in outcomes:
                self.processes[rank].join(
                    self.timeout if outcomes[rank].status == "finished" else _GRACE_SECONDS
                )
        return outcomes

    def _report(self, local_rank: int, pipe: Connection) -> Outcome | None:
        process = self.processes[local_rank]
        code = process.exitcode
        with suppress(EOFError, OSError):
            if pipe.poll():
                return pipe.recv()
        if code is None:
            return None
        if code == 130 or self._interrupts > 1:
            return Outcome("interrupted", signal=signal.SIGINT)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = (
            " If memory ran out, +strategy=auto finds settings that fit." if code == -signal.SIGKILL else ""
        )
        return Outcome("failed", f"died: process {process.pid} {how}.{hint}", time=0.0)

    def _verdict(self, outcomes: dict[int, Outcome]) -> Outcome:
        silent = [
            f"rank {self.first_rank + rank}" for rank in range(len(self.processes)) if rank not in outcomes
        ]
        bad = [
            (rank, outcome) for rank, outcome in outcomes.items() if outcome.status in ("failed", "refused")
        ]
        stopped = [outcome for outcome in outcomes.values() if outcome.status == "interrupted"]
        own = sorted((pair for pair in bad if pair[1].cause == "own"), key=lambda pair: pair[1].time)
        frozen = f"{' and '.join(silent)} froze: no answer within cluster.timeout={self.timeout:g} seconds."
        if own:
            rank, outcome = own[0]
            on_all = len({other.error for _, other in own}) == 1 and len(own) == len(self.processes)
            if not outcome.time or not on_all:
                outcome.error = f"rank {self.first_rank + rank}{':' if outcome.time else ''} {outcome.error}"
            # NCCL aborts the ranks that wait, and not the one that they wait for.
            if silent and "SIGABRT" in outcome.error:
                outcome.error += f" Before that, perhaps {frozen}"
            return outcome
        if stopped:
            return stopped[0]
        if silent and all(
            outcome.cause != "lost peer" for _, outcome in sorted(bad, key=lambda p: p[1].time)[:1]
        ):
            return Outcome("failed", frozen)
        return bad[0][1] if bad else outcomes[0]


def _run_rank(work: Work, local_rank: int, pipe: Connection, parent: int) -> None:
    die_with_parent(parent)
    try:
        outcome = work(local_rank)
    except BaseException as error:
        outcome = Outcome.of(error)
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    pipe.send(outcome)
