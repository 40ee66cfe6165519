"""Runs a function on every rank that this command is responsible for."""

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
    """What a process is given once it has joined its job as a rank."""

    topology: Topology
    ranks: Ranks
    """All ranks of the job. The strategy arranges them as a mesh later."""
    local_rank: int
    requests: signals.StopRequests
    scratch: Path
    """A temporary folder that lasts until this command ends."""


Work = Callable[[RankContext], None]


def run_ranks(work: Work, topology: Topology, isolated: bool = False) -> Outcome:
    """Runs ``work`` on this command's ranks, and returns how they ended.

    A single rank runs in this process. With ``isolated``, as in a sweep, even that one gets a process of its
    own, and the job waits for GPUs that other jobs hold.
    """
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chain-trainer-")))
        if topology.environment is None:
            topology = replace(topology, rendezvous=str(scratch / "store"))
            if topology.accelerator == "cuda" and isinstance(topology.devices, int):
                gpus = stack.enter_context(free_gpus(topology.devices, topology.visible_gpus, wait=isolated))
                topology = replace(topology, devices=gpus)
        as_rank = partial(_as_rank, work, topology, scratch)
        if topology.is_one_rank and not isolated:
            return as_rank(0)
        launcher = Launcher(topology.timeout, topology.first_rank)
        outcome = launcher.run(as_rank, topology.per_process)
        if isolated and launcher.received:
            # The job may have finished despite the signal, but its sweep must not continue.
            outcome.signal = launcher.received
        return outcome


def _as_rank(work: Work, topology: Topology, scratch: Path, index: int) -> Outcome:
    """Runs ``work`` as one rank. ``index`` is its number among those that this command starts."""
    environment = topology.environment
    local_rank = environment.local_index if environment is not None and topology.launched else index
    requests = signals.StopRequests()
    try:
        requests.install()
        signals.shield_loader_workers()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        ranks = join(topology, local_rank)
        start_logging(ranks.rank)
        work(RankContext(topology, ranks, local_rank, requests, scratch))
    except Diverged as error:
        return Outcome("failed", str(error))
    except CheckpointNotWritten as error:
        return Outcome("failed", error.strerror or str(error))
    except BaseException as error:
        return Outcome.of(error)
    finally:
        requests.deferred = True
    if topology.world_size > 1:
        # A rank that exits early can break the others' last collective.
        with suppress(RuntimeError):
            ranks.all_reduce_numbers([0])
        # An NCCL group that is left to the interpreter's exit can hang it.
        dist.destroy_process_group()
    return Outcome("finished")
