"""Which ranks a job has, and making a process one of them."""

import hashlib
import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from trainer.app.meeting import Place, interface_towards, open_store
from trainer.app.settings import Settings
from trainer.chain import Refused
from trainer.chain.ranks import Ranks

_PIECE_BYTES = 1 << 24


@dataclass(frozen=True)
class Layout:
    accelerator: str
    devices: int | list[int]
    timeout: float
    nodes: int = 1
    node_rank: int = 0
    place: Place | None = None
    rendezvous: str = ""
    """On one machine a file, and otherwise the prefix of this attempt in the shared store."""

    @property
    def per_node(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node

    @property
    def is_one_rank(self) -> bool:
        """Whether this process is itself a rank, and has none to start."""
        return self.per_node == (1 if self.place is None else self.place.per_node)


def plan_layout(settings: Settings, place: Place | None) -> Layout:
    wanted, timeout = settings.trainer, settings.cluster.timeout
    gpus = torch.cuda.device_count() if wanted.accelerator != "cpu" and torch.cuda.is_available() else 0
    if wanted.accelerator in ("cuda", "gpu") and not gpus:
        raise Refused(f"trainer.accelerator={wanted.accelerator}: torch finds no GPU. Use cpu or auto.")
    devices = wanted.devices
    if isinstance(devices, list) and not gpus:
        raise Refused(f"trainer.devices={devices} names GPUs, but the run is on the CPU. Give a count.")
    if place is not None and (place.launcher == "torchrun" or place.per_node > 1):
        devices = place.per_node if devices in (1, "auto", -1) else devices
        if (len(devices) if isinstance(devices, list) else devices) != place.per_node:
            raise Refused(
                f"trainer.devices={devices} disagrees with {place.launcher}, which started {place.per_node} "
                "processes on this node. Make them agree, or set trainer.devices=auto."
            )
    devices = max(gpus, 1) if devices in ("auto", -1) else devices
    if gpus and (max(devices) + 1 if isinstance(devices, list) else devices) > gpus:
        raise Refused(f"trainer.devices={devices}: this process sees {gpus} GPUs. Ask for fewer.")
    accelerator = "cuda" if gpus else "cpu"
    if place is None:
        return Layout(accelerator, devices, timeout)
    nodes, uneven = (wanted.num_nodes, 0) if place.count is None else divmod(place.count, place.per_node)
    if uneven or wanted.num_nodes not in (1, nodes) or place.index // place.per_node >= nodes:
        raise Refused(
            f"trainer.num_nodes={wanted.num_nodes} does not fit process {place.index} of "
            f"{place.count or 'those started by hand'}, at {place.per_node} a node. Make them agree."
        )
    return Layout(accelerator, devices, timeout, nodes, place.index // place.per_node, place)


def join(layout: Layout, local_rank: int) -> Ranks:
    """Sets this process up as a rank, and waits for the others."""
    rank, world = layout.node_rank * layout.per_node + local_rank, layout.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(layout.node_rank))
    if layout.accelerator == "cuda":
        torch.cuda.set_device(local_rank if isinstance(layout.devices, int) else layout.devices[local_rank])
    if world == 1:
        return Ranks()
    if "OMP_NUM_THREADS" not in os.environ and not layout.is_one_rank:
        torch.set_num_threads(max(1, torch.get_num_threads() // layout.per_node))
    if layout.nodes == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    elif layout.place is not None and (interface := interface_towards(layout.place.address)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: Any
    if layout.place is None:
        store = dist.FileStore(layout.rendezvous, world)
    else:
        store = dist.PrefixStore(layout.rendezvous, open_store(layout.place, layout.timeout))
    backend, patience = "nccl" if layout.accelerator == "cuda" else "gloo", timedelta(seconds=layout.timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
    ranks = Ranks(rank, world, dist.new_group(backend="gloo", timeout=patience))
    ranks.timeout = patience
    return ranks


def bring_to_every_node(path: Path, layout: Layout, ranks: Ranks, scratch: Path) -> Path:
    """Where this rank can read the first rank's file. A node that cannot see it gets a copy."""
    marks = ranks.collect(_mark(path))
    if len(set(marks)) == 1:
        return path
    if path.is_dir() or not ranks.share(path.is_file()):
        raise Refused(
            f"resume: not every node sees {path}. A sharded checkpoint needs a disk that they share."
        )
    leader = ranks.rank - ranks.rank % layout.per_node
    lacking = marks[leader] != marks[0]
    copy = scratch / path.name
    ends = path if ranks.rank == 0 else os.devnull, copy if lacking and ranks.rank == leader else os.devnull
    with open(ends[0], "rb") as source, open(ends[1], "wb") as target:
        while piece := ranks.share(source.read(_PIECE_BYTES)):
            target.write(piece)
    copies = ranks.collect(copy)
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

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))
