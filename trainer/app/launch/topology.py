"""Which ranks a job has, and making a process one of them."""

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

_PIECE_BYTES = 1 << 24
_ONE_GPU_FOR_EACH_TASK = (
    "Give srun --gpus-per-task=1, or --gpu-bind=none with a --gpus-per-node that covers all tasks."
)


@dataclass(frozen=True)
class Topology:
    accelerator: str
    devices: int | list[int]
    """The ranks on this node: their number, or the index of each one's GPU."""
    timeout: float
    nodes: int = 1
    node_rank: int = 0
    place: LaunchEnvironment | None = None
    rendezvous: str = ""
    """On one machine a file, and otherwise the prefix of this attempt in the shared store."""
    launched: bool = False
    """Whether torchrun or srun started a process for each rank. Otherwise this one starts its node's."""
    even: bool = True
    """Whether all nodes have equally many ranks."""
    interface: str | None = None
    """The network interface that leads to the other nodes."""
    visible_gpus: int = 0

    @property
    def per_node(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def per_process(self) -> int:
        """How many ranks this command is responsible for."""
        return 1 if self.launched else self.per_node

    @property
    def world_size(self) -> int:
        processes = self.place.count if self.place is not None else None
        return (processes or self.nodes) * self.per_process

    @property
    def first_rank(self) -> int:
        """The lowest rank that this command is responsible for."""
        return self.place.index * self.per_process if self.place is not None else 0

    @property
    def is_one_rank(self) -> bool:
        """Whether this process is itself a rank, and has none to start."""
        return self.per_process == 1

    def device(self, local_rank: int) -> torch.device:
        if self.accelerator == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", local_rank if isinstance(self.devices, int) else self.devices[local_rank])

    def strategy_arguments(self) -> dict[str, Any]:
        """For the Lightning strategy of a rank that has joined."""
        devices = [self.device(local_rank) for local_rank in range(self.per_node)]
        if not self.even:
            # Lightning's samplers take devices times nodes for the world size, so it is told of one node.
            devices += devices[-1:] * (self.world_size - self.per_node)
        return {"cluster_environment": JoinedEnvironment(), "parallel_devices": devices}

    def trainer_arguments(self) -> dict[str, Any]:
        """For a Trainer whose strategy has ``strategy_arguments``, and so has its devices already."""
        return {"accelerator": self.accelerator, "devices": 1, "num_nodes": self.nodes if self.even else 1}


def plan_topology(settings: Settings, place: LaunchEnvironment | None, nodes: Sequence[str] = ()) -> Topology:
    """``nodes`` names the node of each process that was started for the job."""
    wanted, timeout = settings.trainer, settings.cluster.timeout
    gpus = count_gpus() if wanted.accelerator != "cpu" else 0
    if wanted.accelerator in ("cuda", "gpu") and not gpus:
        raise Refused(f"trainer.accelerator={wanted.accelerator}: torch finds no GPU. Use cpu or auto.")
    if isinstance(wanted.devices, list) and not gpus:
        raise Refused(
            f"trainer.devices={wanted.devices} names GPUs, but the run is on the CPU. Give a count."
        )
    accelerator, sizes = "cuda" if gpus else "cpu", Counter(nodes)
    launched = place is not None and (place.launcher == "torchrun" or len(sizes) < len(nodes))
    devices: int | list[int]
    if place is not None and launched:
        devices = _devices_of_launched_ranks(wanted.devices, place, sizes[place.node], gpus)
    else:
        devices = max(gpus, 1) if wanted.devices in ("auto", -1) else wanted.devices
    if gpus and (max(devices) + 1 if isinstance(devices, list) else devices) > gpus:
        raise Refused(f"trainer.devices={devices}: this process sees {gpus} GPUs. Ask for fewer.")
    if place is None:
        return Topology(accelerator, devices, timeout, visible_gpus=gpus)
    if wanted.num_nodes not in (1, len(sizes)):
        raise Refused(
            f"trainer.num_nodes={wanted.num_nodes} disagrees with {place.launcher}, which started processes "
            f"on {len(sizes)} nodes. Make them agree, or leave trainer.num_nodes out."
        )
    node_rank, even = list(sizes).index(place.node), len(set(sizes.values())) == 1
    return Topology(
        accelerator,
        devices,
        timeout,
        len(sizes),
        node_rank,
        place,
        launched=launched,
        even=even,
        visible_gpus=gpus,
    )


def _devices_of_launched_ranks(
    wanted: Any, place: LaunchEnvironment, ranks: int, gpus: int
) -> int | list[int]:
    """``ranks`` is the number of processes on this node, and ``gpus`` what this process sees."""
    # With --gpus-per-task=1, each task sees only its own GPU, as number 0.
    has_own_gpu = place.launcher == "slurm" and gpus == 1
    if has_own_gpu and wanted in (1, "auto", -1, ranks, [0]):
        return [0] * ranks
    devices = ranks if wanted in (1, "auto", -1) else wanted
    if (len(devices) if isinstance(devices, list) else devices) != ranks:
        raise Refused(
            f"trainer.devices={devices} disagrees with {place.launcher}, which started {ranks} "
            "processes on this node. Make them agree, or set trainer.devices=auto."
        )
    if 0 < gpus < ranks:
        fix = _ONE_GPU_FOR_EACH_TASK if place.launcher == "slurm" else "Lower --nproc-per-node."
        raise Refused(
            f"{place.launcher} started {ranks} processes on this node, but this one sees {gpus} GPUs. {fix}"
        )
    return devices


def join(layout: Topology, local_rank: int) -> Ranks:
    """Sets this process up as a rank, and waits for the others."""
    rank, world = layout.first_rank + (0 if layout.launched else local_rank), layout.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(layout.node_rank))
    if layout.accelerator == "cuda":
        torch.cuda.set_device(layout.device(local_rank))
    if world == 1:
        return Ranks()
    if "OMP_NUM_THREADS" not in os.environ and not layout.is_one_rank:
        torch.set_num_threads(max(1, torch.get_num_threads() // layout.per_node))
    loopback = "lo" if sys.platform == "linux" else "lo0"
    if layout.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", layout.interface or loopback)
    store: Any
    if layout.place is None:
        store = dist.FileStore(layout.rendezvous, world)
    else:
        store = dist.PrefixStore(layout.rendezvous, open_store(layout.place, layout.timeout))
    backend, patience = "nccl" if layout.accelerator == "cuda" else "gloo", timedelta(seconds=layout.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
    ranks = Ranks(rank, world, dist.new_group(backend="gloo", timeout=patience))
    ranks.timeout = patience
    if layout.accelerator == "cuda" and layout.launched:
        refuse_shared_gpus(ranks, f"{layout.node_rank}/{torch.cuda.get_device_properties().uuid}")
    return ranks


def refuse_shared_gpus(ranks: Ranks, gpu: str) -> None:
    """A task that sees one GPU cannot tell by itself whether that GPU is its own."""
    gpus = ranks.all_gather_object(gpu)
    sharing = [rank for rank, other in enumerate(gpus) if gpus.count(other) > 1]
    if sharing:
        raise Refused(f"Ranks {sharing} share GPUs, which NCCL does not allow. {_ONE_GPU_FOR_EACH_TASK}")


def bring_to_every_node(path: Path, layout: Topology, ranks: Ranks, scratch: Path) -> Path:
    """Where this rank can read the first rank's file. A node that cannot see it gets a copy."""
    marks = ranks.all_gather_object(_mark(path))
    if len(set(marks)) == 1:
        return path
    if path.is_dir() or not ranks.broadcast_object(path.is_file()):
        raise Refused(
            f"resume: not every node sees {path}. A sharded checkpoint needs a disk that they share."
        )
    # The lowest rank of this node keeps its copy.
    leader = ranks.all_gather_object(layout.node_rank).index(layout.node_rank)
    lacking = marks[leader] != marks[0]
    copy = scratch / path.name
    ends = path if ranks.rank == 0 else os.devnull, copy if lacking and ranks.rank == leader else os.devnull
    with open(ends[0], "rb") as source, open(ends[1], "wb") as target:
        while piece := ranks.broadcast_object(source.read(_PIECE_BYTES)):
            target.write(piece)
    copies = ranks.all_gather_object(copy)
    return copies[leader] if lacking else path


def _mark(path: Path) -> str | None:
    """A checkpoint ends with the checksums of all its parts."""
    if not path.is_file():
        return "folder" if path.is_dir() else None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _PIECE_BYTES))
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
