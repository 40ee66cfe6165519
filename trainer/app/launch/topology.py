"""Works out a job's nodes, ranks and devices, and makes a process join the job as one of its ranks."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from trainer.app.config.schema import Settings
from trainer.app.launch.gpus import count_gpus
from trainer.app.launch.rendezvous import LaunchEnvironment, open_store
from trainer.chain import Refused
from trainer.chain.distributed.group import Ranks

_CHUNK_BYTES = 1 << 24
_ONE_GPU_FOR_EACH_TASK = (
    "Give srun --gpus-per-task=1, or --gpu-bind=none with a --gpus-per-node that covers all tasks."
)


@dataclass(frozen=True)
class Topology:
    """A job's nodes and ranks, as one of its commands sees them."""

    accelerator: str
    devices: int | list[int]
    """The ranks on this node: their number, or the index of each one's GPU."""
    timeout: float
    """The seconds that a rank waits for the others."""
    nodes: int = 1
    node_rank: int = 0
    environment: LaunchEnvironment | None = None
    """None if this command is the whole job."""
    rendezvous: str = ""
    """On one machine the path of a ``FileStore``, and otherwise this attempt's prefix in the ``TCPStore``."""
    launched: bool = False
    """Whether torchrun or srun started a process for each rank. Otherwise this command starts its node's."""
    even: bool = True
    """Whether all nodes have equally many ranks."""
    interface: str | None = None
    """The network interface that leads to the other nodes."""
    visible_gpus: int = 0

    @property
    def per_node(self) -> int:
        """The number of ranks on this node."""
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def per_process(self) -> int:
        """The number of ranks that this command is responsible for."""
        return 1 if self.launched else self.per_node

    @property
    def world_size(self) -> int:
        processes = self.environment.count if self.environment is not None else None
        return (processes or self.nodes) * self.per_process

    @property
    def first_rank(self) -> int:
        """The lowest global rank that this command is responsible for."""
        return self.environment.index * self.per_process if self.environment is not None else 0

    @property
    def is_one_rank(self) -> bool:
        """Whether this process is itself a rank, and has none to start."""
        return self.per_process == 1

    def device(self, local_rank: int) -> torch.device:
        """Returns the device of one of this node's ranks."""
        if self.accelerator == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", local_rank if isinstance(self.devices, int) else self.devices[local_rank])

    def strategy_arguments(self) -> dict[str, Any]:
        """Returns the arguments for the Lightning strategy of a rank that has joined the job."""
        devices = [self.device(local_rank) for local_rank in range(self.per_node)]
        if not self.even:
            # Lightning's samplers take devices times nodes for the world size, so it is told of one node.
            devices += devices[-1:] * (self.world_size - self.per_node)
        return {"cluster_environment": JoinedEnvironment(), "parallel_devices": devices}

    def trainer_arguments(self) -> dict[str, Any]:
        """Returns the arguments for a Trainer whose strategy has its devices from ``strategy_arguments``."""
        return {"accelerator": self.accelerator, "devices": 1, "num_nodes": self.nodes if self.even else 1}


def plan_topology(
    settings: Settings, environment: LaunchEnvironment | None, nodes: Sequence[str] = ()
) -> Topology:
    """Works out the job's ranks from its settings, its launcher and the GPUs at hand.

    Args:
        settings: The job's settings.
        environment: How this process was launched, or None if this command is the whole job.
        nodes: The name of the node of each process that was launched for the job.

    Raises:
        Refused: If the settings disagree with the launcher or with the GPUs.
    """
    requested = settings.trainer
    timeout = settings.cluster.timeout
    gpus = count_gpus() if requested.accelerator != "cpu" else 0
    if requested.accelerator in ("cuda", "gpu") and not gpus:
        raise Refused(f"trainer.accelerator={requested.accelerator}: torch finds no GPU. Use cpu or auto.")
    if isinstance(requested.devices, list) and not gpus:
        raise Refused(
            f"trainer.devices={requested.devices} names GPUs, but the run is on the CPU. Give a count."
        )
    accelerator = "cuda" if gpus else "cpu"
    processes_by_node = Counter(nodes)
    launched = environment is not None and (
        environment.launcher == "torchrun" or len(processes_by_node) < len(nodes)
    )
    devices: int | list[int]
    if environment is not None and launched:
        devices = _devices_of_launched_ranks(
            requested.devices, environment, processes_by_node[environment.node], gpus
        )
    else:
        devices = max(gpus, 1) if requested.devices in ("auto", -1) else requested.devices
    gpus_needed = max(devices) + 1 if isinstance(devices, list) else devices
    if 0 < gpus < gpus_needed:
        raise Refused(f"trainer.devices={devices}: this process sees {gpus} GPUs. Ask for fewer.")
    if environment is None:
        return Topology(accelerator, devices, timeout, visible_gpus=gpus)
    if requested.num_nodes not in (1, len(processes_by_node)):
        raise Refused(
            f"trainer.num_nodes={requested.num_nodes} disagrees with {environment.launcher}, which started "
            f"processes on {len(processes_by_node)} nodes. Make them agree, or leave trainer.num_nodes out."
        )
    return Topology(
        accelerator,
        devices,
        timeout,
        nodes=len(processes_by_node),
        node_rank=list(processes_by_node).index(environment.node),
        environment=environment,
        launched=launched,
        even=len(set(processes_by_node.values())) == 1,
        visible_gpus=gpus,
    )


def _devices_of_launched_ranks(
    requested: Any, environment: LaunchEnvironment, ranks: int, gpus: int
) -> int | list[int]:
    """Returns ``Topology.devices`` for a node with ``ranks`` processes, of which this one sees ``gpus``."""
    # With --gpus-per-task=1, each task sees only its own GPU, as number 0.
    has_own_gpu = environment.launcher == "slurm" and gpus == 1
    if has_own_gpu and requested in (1, "auto", -1, ranks, [0]):
        return [0] * ranks
    devices = ranks if requested in (1, "auto", -1) else requested
    count = len(devices) if isinstance(devices, list) else devices
    if count != ranks:
        raise Refused(
            f"trainer.devices={devices} disagrees with {environment.launcher}, which started {ranks} "
            "processes on this node. Make them agree, or set trainer.devices=auto."
        )
    if 0 < gpus < ranks:
        fix = _ONE_GPU_FOR_EACH_TASK if environment.launcher == "slurm" else "Lower --nproc-per-node."
        raise Refused(
            f"{environment.launcher} started {ranks} processes on this node, but this one sees {gpus} GPUs. "
            f"{fix}"
        )
    return devices


def join(topology: Topology, local_rank: int) -> Ranks:
    """Sets this process up as a rank, waits for the others, and returns the group of all ranks."""
    rank = topology.first_rank if topology.launched else topology.first_rank + local_rank
    world_size = topology.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(topology.node_rank))
    if topology.accelerator == "cuda":
        torch.cuda.set_device(topology.device(local_rank))
    if world_size == 1:
        return Ranks()
    if "OMP_NUM_THREADS" not in os.environ and not topology.is_one_rank:
        torch.set_num_threads(max(1, torch.get_num_threads() // topology.per_node))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    if topology.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", topology.interface or loopback)
    store: dist.Store
    if topology.environment is None:
        store = dist.FileStore(topology.rendezvous, world_size)
    else:
        store = dist.PrefixStore(topology.rendezvous, open_store(topology.environment, topology.timeout))
    backend = "nccl" if topology.accelerator == "cuda" else "gloo"
    timeout = timedelta(seconds=topology.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    ranks = Ranks(rank, world_size, dist.new_group(backend="gloo", timeout=timeout))
    ranks.timeout = timeout
    if topology.accelerator == "cuda" and topology.launched:
        refuse_shared_gpus(ranks, f"{topology.node_rank}/{torch.cuda.get_device_properties().uuid}")
    return ranks


def refuse_shared_gpus(ranks: Ranks, gpu: str) -> None:
    """Refuses ranks that name the same ``gpu``. A task that sees one GPU cannot tell if that is its own."""
    gpus = ranks.all_gather_object(gpu)
    sharing = [rank for rank, other in enumerate(gpus) if gpus.count(other) > 1]
    if sharing:
        raise Refused(f"Ranks {sharing} share GPUs, which NCCL does not allow. {_ONE_GPU_FOR_EACH_TASK}")


def bring_to_every_node(path: Path, topology: Topology, ranks: Ranks, scratch: Path) -> Path:
    """Returns where this rank can read the checkpoint that rank 0 has at ``path``. All ranks call it.

    A node that has no file there, or another one, gets a copy in ``scratch``.

    Raises:
        Refused: If a sharded checkpoint is not on a disk that all nodes share.
    """
    fingerprints = ranks.all_gather_object(_fingerprint(path))
    if len(set(fingerprints)) == 1:
        return path
    if path.is_dir() or not ranks.broadcast_object(path.is_file()):
        raise Refused(
            f"resume: not every node sees {path}. A sharded checkpoint needs a disk that they share."
        )
    # The lowest rank of each node writes that node's copy.
    writer = ranks.all_gather_object(topology.node_rank).index(topology.node_rank)
    needs_copy = fingerprints[writer] != fingerprints[0]
    copy = scratch / path.name
    source_path = path if ranks.rank == 0 else os.devnull
    target_path = copy if needs_copy and ranks.rank == writer else os.devnull
    with open(source_path, "rb") as source, open(target_path, "wb") as target:
        while chunk := ranks.broadcast_object(source.read(_CHUNK_BYTES)):
            target.write(chunk)
    copies = ranks.all_gather_object(copy)
    return copies[writer] if needs_copy else path


def _fingerprint(path: Path) -> str | None:
    """Hashes only the end of a file, because a checkpoint ends with the checksums of all its parts."""
    if not path.is_file():
        return "folder" if path.is_dir() else None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _CHUNK_BYTES))
        return hashlib.sha256(file.read()).hexdigest()


class JoinedEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks exist, so that it neither starts any nor asks SLURM."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    # Lightning computes and sets these as if ranks were numbered node by node.

    def global_rank(self) -> int:
        return dist.get_rank() if dist.is_initialized() else 0

    def world_size(self) -> int:
        return dist.get_world_size() if dist.is_initialized() else 1

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))
