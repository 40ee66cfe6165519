"""Runs a piece of work on every rank that this command is responsible for."""

import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from trainer.app import cluster
from trainer.app.cluster import Layout
from trainer.app.gpus import free_gpus
from trainer.app.launching import Launcher
from trainer.app.outcome import Outcome
from trainer.app.output import start_logging
from trainer.chain.ranks import Ranks
from trainer.engine.checkpoint_io import CheckpointNotWritten
from trainer.engine.running import signals
from trainer.engine.running.divergence import Diverged


@dataclass(frozen=True)
class Seat:
    """A process's place as a rank."""

    layout: Layout
    ranks: Ranks
    local_rank: int
    requests: signals.StopRequests
    scratch: Path


Work = Callable[[Seat], None]


def run_ranks(work: Work, layout: Layout, isolated: bool = False) -> Outcome:
    """``isolated`` gives even a single rank a process of its own."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chain-trainer-")))
        if layout.place is None:
            layout = replace(layout, rendezvous=str(scratch / "store"))
            if layout.accelerator == "cuda" and isinstance(layout.devices, int):
                chosen = stack.enter_context(free_gpus(layout.devices, layout.visible_gpus, wait=isolated))
                layout = replace(layout, devices=chosen)
        as_rank = partial(_as_rank, work, layout, scratch)
        if layout.is_one_rank and not isolated:
            return as_rank(0)
        launcher = Launcher(layout.timeout, layout.first_rank)
        outcome = launcher.run(as_rank, layout.per_process)
        if isolated and launcher.received:
            # The job may have finished all the same, but its sweep must not go on.
            outcome.signal = launcher.received
        return outcome


def _as_rank(work: Work, layout: Layout, scratch: Path, number: int) -> Outcome:
    """``number`` counts the ranks that this command starts."""
    local_rank = layout.place.local_index if layout.place is not None and layout.launched else number
    requests = signals.StopRequests()
    try:
        requests.install()
        signals.shield_loader_workers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        ranks = cluster.join(layout, local_rank)
        start_logging(ranks.rank)
        work(Seat(layout, ranks, local_rank, requests, scratch))
    except (Diverged, CheckpointNotWritten) as error:
        return Outcome("failed", getattr(error, "strerror", None) or str(error))
    except BaseException as error:
        return Outcome.of(error)
    finally:
        requests.deferred = True
    if layout.world_size > 1:
        # A rank that leaves early can break the others' last collective.
        with suppress(RuntimeError):
            ranks.combine([0])
        # An NCCL group that is left to the interpreter's exit can hang it.
        dist.destroy_process_group()
    return Outcome("finished")
