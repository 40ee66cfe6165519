"""How separately started processes of one job find each other: under torchrun, SLURM, or by hand."""

import json
import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import psutil

from trainer.app.config.schema import ClusterSettings
from trainer.chain import Refused
from trainer.engine.distributed.network import own_address_towards

log = logging.getLogger("trainer")

# After this many seconds, a process that waits for others says so.
_QUIET_SECONDS = 5.0


@dataclass(frozen=True)
class LaunchEnvironment:
    """This process among those that were started for the job."""

    launcher: str
    index: int
    count: int | None
    """None when started by hand, where ``trainer.num_nodes`` tells."""
    address: str
    port: int
    local_index: int = 0
    node: str = ""
    """The same for all processes of one node."""


def find_launch_environment(
    cluster: ClusterSettings, nodes: int, env: Mapping[str, str] = os.environ
) -> LaunchEnvironment | None:
    """None if this command is the whole job.

    The launcher's own numbers are taken as they are. Lightning's ``SLURMEnvironment`` cannot do that here: it
    raises an error for a step that has ``--ntasks`` without ``--ntasks-per-node``.
    """
    launcher = cluster.launcher
    by_torchrun = "RANK" in env and "WORLD_SIZE" in env and "MASTER_ADDR" in env
    tasks = _srun_tasks(env)
    if launcher == "auto":
        if not tasks and "SLURM_PROCID" in env and not env.keys() & {"SLURM_JOB_GID", "SLURM_PTY_PORT"}:
            # Not SLURM's whole environment: a container was given only what Lightning reads.
            tasks = int(env.get("SLURM_NTASKS", 1))
        by_hand = nodes > 1 or bool(cluster.node_rank)
        launcher = "torchrun" if by_torchrun else "slurm" if tasks > 1 else "manual" if by_hand else "local"
    address, port = cluster.address or env.get("MASTER_ADDR"), cluster.port or int(env.get("MASTER_PORT", 0))
    if launcher == "torchrun":
        if not by_torchrun:
            raise Refused(
                "cluster=torchrun: this was not started by it. Run: torchrun [OPTIONS] -m trainer ..."
            )
        rank, local = int(env["RANK"]), int(env.get("LOCAL_RANK", 0))
        node = env.get("GROUP_RANK", str(rank - local))
        return LaunchEnvironment(
            launcher, rank, int(env["WORLD_SIZE"]), env["MASTER_ADDR"], port or 29500, local, node
        )
    if launcher == "slurm":
        if not tasks:
            raise Refused(
                "cluster=slurm: this was not started by srun, but by a batch script or an interactive shell. "
                "Run: srun python -m trainer ..."
            )
        if by_torchrun and int(env.get("LOCAL_WORLD_SIZE", 1)) > 1:
            raise Refused("cluster=slurm: srun started torchrun, which started this. Set cluster=torchrun.")
        rank, local = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
        node = env.get("SLURMD_NODENAME") or env.get("SLURM_NODEID", str(rank - local))
        hosts = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", "")
        # Steps of one job, and jobs with neighbouring ids, may start on the same node.
        number = int(env.get("SLURM_JOB_ID", 0)) + 1009 * int(env.get("SLURM_STEP_ID", 0))
        port = port or 15000 + number % 10000
        place = LaunchEnvironment(launcher, rank, tasks, address or first_host(hosts), port, local, node)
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
    return LaunchEnvironment("manual", int(index), None, address, port or 29500, node=str(index))


def _srun_tasks(env: Mapping[str, str]) -> int:
    """How many tasks of an srun step run this command. 0 in a batch script or an interactive shell."""
    if "SLURM_PROCID" not in env or _in_interactive_shell(env):
        return 0
    return int(env.get("SLURM_STEP_NUM_TASKS", 0))


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """Whether the task is the shell of ``srun --pty``, where what is typed runs in task 0 alone."""
    if "SLURM_PTY_PORT" not in env:
        return False
    # An srun that is typed in such a shell passes the variable on, but its tasks have no terminal.
    with suppress(KeyError, psutil.Error):
        task = psutil.Process(int(env["SLURM_TASK_PID"]))
        return task.pid != os.getpid() and task.terminal() is not None
    return True


def first_host(node_list: str) -> str:
    """The first name in SLURM's notation, such as gpu[07-09,12],cpu3."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0] or "127.0.0.1"


def open_store(place: LaunchEnvironment, timeout: float, hosting: bool = False) -> Any:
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


class Rendezvous:
    """Passes small JSON values between the processes, before any rank exists."""

    def __init__(self, place: LaunchEnvironment, timeout: float) -> None:
        self.place, self.timeout = place, timeout
        self.attempt = secrets.token_hex(8)
        """torchrun's store outlives a restart, and still holds what the dead ranks put there."""
        if place.index == 0:
            self.store = open_store(place, timeout, hosting=True)
            return
        # Connecting blocks this thread until the first process has opened the store.
        text = f"Process {place.index} is waiting for the first one, at {place.address}:{place.port}."
        notice = threading.Timer(_QUIET_SECONDS, log.warning, [text])
        notice.start()
        try:
            self.store = open_store(place, timeout)
        finally:
            notice.cancel()
            notice.join()
        if self.store.add(f"seat/{place.index}", 1) > 1 and place.launcher == "manual":
            raise Refused(f"cluster.node_rank={place.index} is taken. Give each node its own.")
        self.store.set(f"hello/{place.index}", self.attempt)
        self.attempt = self._wait_for(f"welcome/{self.attempt}", "the first node", timeout)
        self.tell(f"here/{place.index}", self._whereabouts())

    def _whereabouts(self) -> tuple[str, str | None]:
        return self.place.node, own_address_towards(self.place.address)

    def gather_nodes(self, count: int) -> tuple[list[str], list[str | None]]:
        """Waits for all ``count`` processes. Gives the node of each, and its address towards the first."""
        if self.place.index == 0:
            self._welcome(count)
            others = [self.hear(f"here/{index}") for index in range(1, count)]
            self.tell("everyone", [self._whereabouts(), *others])
        everyone = self.hear("everyone")
        return [node for node, _ in everyone], [address for _, address in everyone]

    def _welcome(self, count: int) -> None:
        """On the first process: gives the others this attempt's name."""
        began, announced = time.monotonic(), False
        while missing := [n for n in range(1, count) if not self.store.check([f"{self.attempt}/here/{n}"])]:
            for index in (index for index in missing if self.store.check([f"hello/{index}"])):
                self.store.set(f"welcome/{self.store.get(f'hello/{index}').decode()}", self.attempt)
            waited, kind = time.monotonic() - began, "node" if self.place.count is None else "process"
            if waited > self.timeout:
                raise Refused(self._late(f"{kind} {missing[0]}"))
            if waited > _QUIET_SECONDS and not announced:
                announced = True
                log.warning(
                    f"Waiting at {self.place.address}:{self.place.port} for {kind} "
                    f"{', '.join(map(str, missing))} of {count}. To train without them, set cluster=local."
                )
            time.sleep(0.02)

    def tell(self, key: str, value: Any) -> None:
        self.store.set(f"{self.attempt}/{key}", json.dumps(value))

    def hear(self, key: str, speaker: str = "the first node", timeout: float | None = None) -> Any:
        return json.loads(self._wait_for(f"{self.attempt}/{key}", speaker, timeout or self.timeout))

    def _wait_for(self, key: str, speaker: str, timeout: float) -> str:
        # A blocking wait would hold back signals.
        deadline = time.monotonic() + timeout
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
def meet(place: LaunchEnvironment, timeout: float) -> Rendezvous:
    return Rendezvous(place, timeout)
