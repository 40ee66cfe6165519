"""How separately started processes of one job find each other: under torchrun, SLURM, or by hand."""

import ipaddress
import json
import logging
import os
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from trainer.app.settings import ClusterSettings
from trainer.chain import Refused

log = logging.getLogger("trainer")


@dataclass(frozen=True)
class Place:
    """This process among those that were started for the job."""

    launcher: str
    index: int
    count: int | None
    """None when started by hand, where ``trainer.num_nodes`` tells."""
    address: str
    port: int
    per_node: int = 1
    local_index: int = 0


def find_place(cluster: ClusterSettings, nodes: int, env: Mapping[str, str] = os.environ) -> Place | None:
    """None if this command is the whole job."""
    launcher = cluster.launcher
    tasks = int(
        env.get("SLURM_STEP_NUM_TASKS") or (env.get("SLURM_NTASKS", "1") if "SLURM_PROCID" in env else 1)
    )
    by_torchrun = "RANK" in env and "WORLD_SIZE" in env and "MASTER_ADDR" in env
    if launcher == "auto":
        # A batch script sees its allocation's task count too, but is one process.
        by_srun = tasks > 1 and ("SLURM_STEP_NUM_TASKS" in env or "SLURM_JOB_GID" not in env)
        by_hand = nodes > 1 or bool(cluster.node_rank)
        launcher = "torchrun" if by_torchrun else "slurm" if by_srun else "manual" if by_hand else "local"
    address, port = cluster.address or env.get("MASTER_ADDR"), cluster.port or int(env.get("MASTER_PORT", 0))
    if launcher == "torchrun":
        if not by_torchrun:
            raise Refused(
                "cluster=torchrun: this was not started by it. Run: torchrun [OPTIONS] -m trainer ..."
            )
        local = int(env.get("LOCAL_WORLD_SIZE", 1)), int(env.get("LOCAL_RANK", 0))
        return Place(
            launcher, int(env["RANK"]), int(env["WORLD_SIZE"]), env["MASTER_ADDR"], port or 29500, *local
        )
    if launcher == "slurm":
        if "SLURM_PROCID" not in env:
            raise Refused("cluster=slurm: this was not started by srun. Run: srun python -m trainer ...")
        hosts = (
            env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST", "")
        )
        machines = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
        port = port or 15000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
        local = max(1, tasks // machines), int(env.get("SLURM_LOCALID", 0))
        place = Place(launcher, int(env["SLURM_PROCID"]), tasks, address or first_host(hosts), port, *local)
        return place if tasks > 1 else None
    if launcher == "local" or (nodes == 1 and not cluster.node_rank):
        if nodes > 1:
            raise Refused(f"trainer.num_nodes={nodes} needs cluster=manual, torchrun or slurm, not local.")
        return None
    index = env.get("NODE_RANK") if cluster.node_rank is None else cluster.node_rank
    if address is None or index is None:
        raise Refused(
            "trainer.num_nodes: to start several nodes by hand, give each cluster.address=FIRST_NODE and "
            "its own "
            "cluster.node_rank, from 0. Or use torchrun or srun."
        )
    return Place("manual", int(index), None, address, port or 29500)


def first_host(node_list: str) -> str:
    """The first name in SLURM's notation, such as gpu[07-09,12],cpu3."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0] or "127.0.0.1"


def open_store(place: Place, timeout: float, hosting: bool = False) -> Any:
    from torch import distributed as dist

    hosting = hosting and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        patience = timedelta(seconds=timeout)
        return dist.TCPStore(
            place.address, place.port, is_master=hosting, timeout=patience, wait_for_workers=False
        )
    except (dist.DistError, RuntimeError, ValueError) as error:
        fix = (
            "Choose another cluster.port."
            if hosting
            else "Check cluster.address and that the first node runs."
        )
        cause = str(error).splitlines()[0]
        raise Refused(
            f"cluster: cannot meet at {place.address}:{place.port}: {cause.rstrip('.')}. {fix}"
        ) from error


class Meeting:
    """Passes small JSON values between the processes, before any rank exists."""

    def __init__(self, place: Place, timeout: float) -> None:
        self.place, self.timeout = place, timeout
        if place.launcher == "manual":
            log.info(f"Node {place.index} meets the others at {place.address}:{place.port}.")
        self.store = open_store(place, timeout, hosting=place.index == 0)
        self.attempt = secrets.token_hex(8)
        """torchrun's store outlives a restart, and still holds what the dead ranks put there."""
        if place.index:
            if self.store.add(f"seat/{place.index}", 1) > 1 and place.launcher == "manual":
                raise Refused(f"cluster.node_rank={place.index} is taken. Give each node its own.")
            self.store.set(f"hello/{place.index}", self.attempt)
            self.attempt = self._wait_for(f"welcome/{self.attempt}", "the first node")
            self.tell(f"here/{place.index}", True)

    def welcome(self, count: int) -> None:
        """On the first process: gives the others this attempt's name."""
        deadline = time.monotonic() + self.timeout
        while missing := [n for n in range(1, count) if not self.store.check([f"{self.attempt}/here/{n}"])]:
            for index in (index for index in missing if self.store.check([f"hello/{index}"])):
                self.store.set(f"welcome/{self.store.get(f'hello/{index}').decode()}", self.attempt)
            if time.monotonic() > deadline:
                raise Refused(self._late(f"{'node' if self.place.count is None else 'process'} {missing[0]}"))
            time.sleep(0.02)

    def tell(self, key: str, value: Any) -> None:
        self.store.set(f"{self.attempt}/{key}", json.dumps(value))

    def hear(self, key: str, speaker: str = "the first node") -> Any:
        return json.loads(self._wait_for(f"{self.attempt}/{key}", speaker))

    def _wait_for(self, key: str, speaker: str) -> str:
        # A blocking wait would hold back signals.
        deadline = time.monotonic() + self.timeout
        try:
            while not self.store.check([key]):
                if time.monotonic() > deadline:
                    raise Refused(self._late(speaker))
                time.sleep(0.02)
            return self.store.get(key).decode()
        except RuntimeError as error:
            raise Refused("cluster: the first node has left. Its own output says why.") from error

    def _late(self, who: str) -> str:
        return (
            f"cluster: {who} did not answer within cluster.timeout={self.timeout:g} seconds. See its output."
        )

    def part(self, count: int) -> None:
        """The first process holds the store, so it stays until the others have read what it told them."""
        with suppress(RuntimeError, Refused):
            self.tell(f"read/{self.place.index}", True)
            for index in range(count if self.place.index == 0 else 0):
                self.hear(f"read/{index}")


@cache
def meet(place: Place, timeout: float) -> Meeting:
    return Meeting(place, timeout)


def interface_towards(address: str) -> str | None:
    """The interface that leads to ``address``. gloo would go by the host name, which often misleads."""
    import socket

    import psutil

    with suppress(OSError):
        family, _, _, _, target = socket.getaddrinfo(address, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # This looks a route up, and sends nothing.
            own = probe.getsockname()[0]
        # Some systems map their own name to loopback, which other nodes cannot reach.
        if ipaddress.ip_address(own).is_loopback and address not in (target[0], "localhost"):
            return None
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address.split("%")[0] == own for entry in addresses):
                return name
    return None
