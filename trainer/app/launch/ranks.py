"""Runs a piece of work on every rank that this command is responsible for."""

import signal
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from trainer.app.console import start_logging
from trainer.app.launch.gpus import free_gpus
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.spawn import Launcher
from trainer.app.launch.topology import Topology, join
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Diverged
from trainer.engine.callbacks import signals
from trainer.engine.checkpoint.io import CheckpointNotWritten


@dataclass(frozen=True)
class RankContext:
    """A process's place as a rank."""

    layout: Topology
    ranks: Ranks
    local_rank: int
    requests: signals.StopRequests
    scratch: Path


Work = Callable[[RankContext], None]


def run_ranks(work: Work, layout: Topology, isolated: bool = False) -> Outcome:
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


def _as_rank(work: Work, layout: Topology, scratch: Path, number: int) -> Outcome:
    """``number`` counts the ranks that this command starts."""
    local_rank = layout.place.local_index if layout.place is not None and layout.launched else number
    requests = signals.StopRequests()
    try:
        requests.install()
        signals.shield_loader_workers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        ranks = join(layout, local_rank)
        start_logging(ranks.rank)
        work(RankContext(layout, ranks, local_rank, requests, scratch))
    except (Diverged, CheckpointNotWritten) as error:
        return Outcome("failed", getattr(error, "strerror", None) or str(error))
    except BaseException as error:
        return Outcome.of(error)
    finally:
        requests.deferred = True
    if layout.world_size > 1:
        # A rank that leaves early can break the others' last collective.
        with suppress(RuntimeError):
            ranks.all_reduce_numbers([0])
        # An NCCL group that is left to the interpreter's exit can hang it.
        dist.destroy_process_group()
    return Outcome("finished")
