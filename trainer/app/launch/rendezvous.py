"""The rendezvous: how a job's processes find each other when torchrun, SLURM or a person starts them.

Importing this does not import torch.
"""

from __future__ import annotations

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
from typing import TYPE_CHECKING, Any

import psutil

from trainer.app.config.schema import ClusterSettings
from trainer.chain import Refused
from trainer.chain.lazy import torch
from trainer.engine.distributed.network import own_address_towards

if TYPE_CHECKING:
    from torch.distributed import TCPStore

log = logging.getLogger("trainer")

# After this many seconds, a process that waits for others says so.
_QUIET_SECONDS = 5.0
_POLL_SECONDS = 0.02
_DEFAULT_PORT = 29500


@dataclass(frozen=True)
class LaunchEnvironment:
    """What the launcher says about this process, one of several that were started for the job."""

    launcher: str
    """``torchrun``, ``slurm`` or ``manual``."""
    index: int
    """This process's number, from 0."""
    count: int | None
    """The number of processes. It is None for ``manual``, where ``trainer.num_nodes`` gives it."""
    address: str
    """The host of process 0, which serves the store at ``port``."""
    port: int
    local_index: int = 0
    """This process's number on its node."""
    node: str = ""
    """A name that is the same for all processes of one node."""


def find_launch_environment(
    cluster: ClusterSettings, nodes: int, env: Mapping[str, str] = os.environ
) -> LaunchEnvironment | None:
    """Reads the launcher's environment variables. Returns None if this command is the whole job.

    The launcher's own numbers are taken as they are. Lightning's ``SLURMEnvironment`` cannot do that here: it
    raises an error for a step that has ``--ntasks`` without ``--ntasks-per-node``.

    Args:
        cluster: The ``cluster`` section of the config.
        nodes: ``trainer.num_nodes``.
        env: The environment variables.

    Raises:
        Refused: If the config names a launcher that did not start this process, or lacks what it needs.
    """
    launcher = cluster.launcher
    tasks = _srun_tasks(env)
    several_nodes = nodes > 1 or bool(cluster.node_rank)
    if launcher == "auto":
        if not tasks and "SLURM_PROCID" in env and not env.keys() & {"SLURM_JOB_GID", "SLURM_PTY_PORT"}:
            # This is not SLURM's whole environment: a container was given only what Lightning reads.
            tasks = int(env.get("SLURM_NTASKS", 1))
        if _started_by_torchrun(env):
            launcher = "torchrun"
        elif tasks > 1:
            launcher = "slurm"
    address = cluster.address or env.get("MASTER_ADDR")
    port = cluster.port or int(env.get("MASTER_PORT", 0))
    if launcher == "torchrun":
        return _torchrun_environment(env, port)
    if launcher == "slurm":
        return _slurm_environment(env, tasks, address, port)
    if launcher == "local" and nodes > 1:
        raise Refused(f"trainer.num_nodes={nodes} needs cluster=manual, torchrun or slurm, not local.")
    if launcher == "local" or not several_nodes:
        return None
    index = env.get("NODE_RANK") if cluster.node_rank is None else cluster.node_rank
    if address is None or index is None:
        raise Refused(
            "trainer.num_nodes: to start several nodes by hand, give each cluster.address=FIRST_NODE and its "
            "own cluster.node_rank, from 0. Or use torchrun or srun."
        )
    return LaunchEnvironment("manual", int(index), None, address, port or _DEFAULT_PORT, node=str(index))


def _started_by_torchrun(env: Mapping[str, str]) -> bool:
    return "RANK" in env and "WORLD_SIZE" in env and "MASTER_ADDR" in env


def _torchrun_environment(env: Mapping[str, str], port: int) -> LaunchEnvironment:
    if not _started_by_torchrun(env):
        raise Refused("cluster=torchrun: this was not started by it. Run: torchrun [OPTIONS] -m trainer ...")
    rank = int(env["RANK"])
    local_rank = int(env.get("LOCAL_RANK", 0))
    node = env.get("GROUP_RANK", str(rank - local_rank))
    return LaunchEnvironment(
        "torchrun", rank, int(env["WORLD_SIZE"]), env["MASTER_ADDR"], port or _DEFAULT_PORT, local_rank, node
    )


def _slurm_environment(
    env: Mapping[str, str], tasks: int, address: str | None, port: int
) -> LaunchEnvironment | None:
    if not tasks:
        raise Refused(
            "cluster=slurm: this was not started by srun, but by a batch script or an interactive shell. "
            "Run: srun python -m trainer ..."
        )
    if _started_by_torchrun(env) and int(env.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise Refused("cluster=slurm: srun started torchrun, which started this. Set cluster=torchrun.")
    if tasks == 1:
        return None
    rank = int(env["SLURM_PROCID"])
    local_rank = int(env.get("SLURM_LOCALID", 0))
    node = env.get("SLURMD_NODENAME") or env.get("SLURM_NODEID", str(rank - local_rank))
    if not address:
        address = first_host(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_NODELIST", ""))
    if not port:
        # Steps of one job, and jobs with neighbouring ids, may start on the same node.
        number = int(env.get("SLURM_JOB_ID", 0)) + 1009 * int(env.get("SLURM_STEP_ID", 0))
        port = 15000 + number % 10000
    return LaunchEnvironment("slurm", rank, tasks, address, port, local_rank, node)


def _srun_tasks(env: Mapping[str, str]) -> int:
    """Returns how many srun tasks run this command. In a batch script or an interactive shell that is 0."""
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
    """Returns the first name of a node list in SLURM's notation, such as ``gpu[07-09,12],cpu3``."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0] or "127.0.0.1"


def open_store(environment: LaunchEnvironment, timeout: float, hosting: bool = False) -> TCPStore:
    """Connects to the job's store. With ``hosting`` it also serves the store, unless torchrun does."""
    hosting = hosting and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address, port = environment.address, environment.port
    try:
        return torch.distributed.TCPStore(
            address, port, is_master=hosting, timeout=timedelta(seconds=timeout), wait_for_workers=False
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        fix = "Choose another cluster.port." if hosting else "Check cluster.address, and that node 0 runs."
        raise Refused(f"cluster: the rendezvous failed at {address}:{port}: {cause}. {fix}") from error


class Rendezvous:
    """Passes small JSON values between a job's processes, before any process group exists.

    On any other process, creating it waits until process 0 calls ``gather_nodes``.

    Args:
        environment: How this process was launched.
        timeout: The seconds to wait for another process.
    """

    def __init__(self, environment: LaunchEnvironment, timeout: float) -> None:
        self.environment = environment
        self.timeout = timeout
        self.attempt = secrets.token_hex(8)
        """The prefix of all keys. torchrun's store outlives a restart, and keeps the dead ranks' keys."""
        if environment.index == 0:
            self.store = open_store(environment, timeout, hosting=True)
        else:
            self.store = self._connect()
            self._register()

    def _connect(self) -> TCPStore:
        environment = self.environment
        text = (
            f"Process {environment.index} is waiting for process 0, at "
            f"{environment.address}:{environment.port}."
        )
        # Connecting blocks this thread until process 0 has opened the store.
        notice = threading.Timer(_QUIET_SECONDS, log.warning, [text])
        notice.start()
        try:
            return open_store(environment, self.timeout)
        finally:
            notice.cancel()
            notice.join()

    def _register(self) -> None:
        """Asks process 0 for the attempt's prefix. A random key keeps an earlier answer out."""
        index = self.environment.index
        if self.store.add(f"claims/{index}", 1) > 1 and self.environment.launcher == "manual":
            raise Refused(f"cluster.node_rank={index} is taken. Give each node its own.")
        request = secrets.token_hex(8)
        self.store.set(f"request/{index}", request)
        self.attempt = self._wait_for(f"answer/{request}", "node 0", self.timeout)
        self.publish(f"node/{index}", self._node_and_address())

    def _node_and_address(self) -> tuple[str, str | None]:
        return self.environment.node, own_address_towards(self.environment.address)

    def gather_nodes(self, count: int) -> tuple[list[str], list[str | None]]:
        """Waits for all ``count`` processes. Returns each one's node, and its address towards the first."""
        if self.environment.index == 0:
            self._answer_registrations(count)
            others = [self.receive(f"node/{index}") for index in range(1, count)]
            self.publish("nodes", [self._node_and_address(), *others])
        everyone = self.receive("nodes")
        return [node for node, _ in everyone], [address for _, address in everyone]

    def _answer_registrations(self, count: int) -> None:
        """On process 0: gives the attempt's prefix to the others, until all have registered."""
        environment = self.environment
        kind = "node" if environment.count is None else "process"
        began = time.monotonic()
        announced = False
        while missing := [n for n in range(1, count) if not self.store.check([f"{self.attempt}/node/{n}"])]:
            for index in missing:
                if self.store.check([f"request/{index}"]):
                    request = self.store.get(f"request/{index}").decode()
                    self.store.set(f"answer/{request}", self.attempt)
            waited = time.monotonic() - began
            if waited > self.timeout:
                raise self._no_answer_from(f"{kind} {missing[0]}")
            if waited > _QUIET_SECONDS and not announced:
                announced = True
                log.warning(
                    f"Waiting at {environment.address}:{environment.port} for {kind} "
                    f"{', '.join(map(str, missing))} of {count}. To train without them, set cluster=local."
                )
            time.sleep(_POLL_SECONDS)

    def publish(self, key: str, value: Any) -> None:
        """Stores ``value`` under ``key``, for any process to receive."""
        self.store.set(f"{self.attempt}/{key}", json.dumps(value))

    def receive(self, key: str, sender: str = "node 0", timeout: float | None = None) -> Any:
        """Waits for the value under ``key``, and returns it.

        Raises:
            Refused: If it does not come in time. The message names ``sender``.
        """
        return json.loads(self._wait_for(f"{self.attempt}/{key}", sender, timeout or self.timeout))

    def _wait_for(self, key: str, sender: str, timeout: float) -> str:
        # This polls, because the store's own wait would hold back signals.
        deadline = time.monotonic() + timeout
        try:
            while not self.store.check([key]):
                if time.monotonic() > deadline:
                    raise self._no_answer_from(sender)
                time.sleep(_POLL_SECONDS)
            return self.store.get(key).decode()
        except RuntimeError as error:
            raise Refused("cluster: node 0 has left. Its own output says why.") from error

    def _no_answer_from(self, who: str) -> Refused:
        return Refused(
            f"cluster: {who} did not answer within cluster.timeout={self.timeout:g} seconds. See its output."
        )

    def leave(self, count: int) -> None:
        """Reports that this process has read all values. The first serves the store, so it waits for all."""
        with suppress(RuntimeError, Refused):
            self.publish(f"left/{self.environment.index}", True)
            if self.environment.index == 0:
                for index in range(count):
                    self.receive(f"left/{index}")


@cache
def join_rendezvous(environment: LaunchEnvironment, timeout: float) -> Rendezvous:
    """Returns this process's rendezvous, which is created on the first call."""
    return Rendezvous(environment, timeout)
