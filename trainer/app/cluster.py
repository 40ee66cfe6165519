"""Which processes a job has, and how they find each other."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from trainer.app.settings import Settings
from trainer.chain import Refused
from trainer.chain.ranks import Ranks


@dataclass(frozen=True)
class Layout:
    accelerator: str
    devices: int | list[int]
    nodes: int = 1
    node_rank: int = 0
    started_elsewhere: bool = False
    """Whether torchrun has started this process as one rank."""

    @property
    def per_node(self) -> int:
        return self.devices if isinstance(self.devices, int) else len(self.devices)

    @property
    def world_size(self) -> int:
        return self.nodes * self.per_node


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def plan_layout(settings: Settings) -> Layout:
    wanted = settings.trainer
    gpus = torch.cuda.device_count() if wanted.accelerator != "cpu" and torch.cuda.is_available() else 0
    if wanted.accelerator in ("cuda", "gpu") and not gpus:
        raise Refused(
            f"trainer.accelerator={wanted.accelerator}: torch finds no GPU. Use cpu, or a CUDA build of torch."
        )
    accelerator, devices = "cuda" if gpus else "cpu", wanted.devices
    if isinstance(devices, list) and not gpus:
        raise Refused(
            f"trainer.devices={devices} names GPUs, but the run is on the CPU. Give a number of processes."
        )
    if under_torchrun():
        return _torchrun_layout(settings, accelerator)
    devices = max(gpus, 1) if devices in ("auto", -1) else devices
    if gpus and (max(devices) + 1 if isinstance(devices, list) else devices) > gpus:
        raise Refused(f"trainer.devices={devices}: this machine has {gpus} GPUs. Ask for fewer.")
    if wanted.num_nodes > 1:
        raise Refused(f"trainer.num_nodes={wanted.num_nodes}: start one torchrun on each node for that.")
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise Refused(
            "srun has started several copies, which would each train alone. Let srun start torchrun."
        )
    return Layout(accelerator, devices)


def _torchrun_layout(settings: Settings, accelerator: str) -> Layout:
    wanted = settings.trainer
    rank, world, per_node = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    devices = per_node if wanted.devices in (1, "auto", -1) else wanted.devices
    layout = Layout(accelerator, devices, world // per_node, rank // per_node, started_elsewhere=True)
    if layout.world_size != world or layout.per_node != per_node or wanted.num_nodes not in (1, layout.nodes):
        raise Refused(
            f"trainer.devices={wanted.devices} and trainer.num_nodes={wanted.num_nodes} disagree with torchrun, "
            f"which started {world} processes, {per_node} on this node. Leave the two keys out."
        )
    return layout


def join(layout: Layout, local_rank: int, store_file: str, timeout: float) -> Ranks:
    """Sets this process up as a rank, and waits for the others."""
    rank, world = layout.node_rank * layout.per_node + local_rank, layout.world_size
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(layout.node_rank))
    if layout.accelerator == "cuda":
        torch.cuda.set_device(local_rank if isinstance(layout.devices, int) else layout.devices[local_rank])
    if world == 1:
        return Ranks()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // layout.per_node))
    if layout.nodes == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[name] = "lo" if sys.platform == "linux" else "lo0"
    patience = timedelta(seconds=timeout)
    store: Any
    if layout.started_elsewhere:
        store, _, _ = next(dist.rendezvous("env://", timeout=max(patience, timedelta(minutes=5))))
        # torchrun's store outlives a restart, and still holds the addresses of the dead ranks.
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    else:
        store = dist.FileStore(store_file, world)
    backend = "nccl" if layout.accelerator == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
    return Ranks(rank, world, None if backend == "gloo" else dist.new_group(backend="gloo", timeout=patience))


class JoinedEnvironment(LightningEnvironment):
    """Tells Lightning that the ranks exist, so that it neither starts any nor asks SLURM."""

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_port(self) -> int:
        return int(os.environ.get("MASTER_PORT", 0))
