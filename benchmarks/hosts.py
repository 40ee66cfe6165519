"""Two network hosts on one Linux machine: namespaces joined by a virtual cable. Needs root and iproute2."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "cable"


class NoNamespaces(RuntimeError):
    pass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words]


def _run(line: str) -> None:
    try:
        done = subprocess.run(line.split(), capture_output=True, text=True)
    except FileNotFoundError:
        raise NoNamespaces(f"{line.split()[0]} is missing: install iproute2") from None
    if done.returncode:
        raise NoNamespaces(f"`{line}` failed: {done.stderr.strip()}")


@contextmanager
def two_hosts() -> Iterator[list[Host]]:
    """They reach each other and nothing else."""
    hosts = [Host(f"chain-{os.getpid()}-{number}", f"10.77.0.{number + 1}") for number in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _run(f"ip netns add {host.namespace}")
            stack.callback(_run, f"ip netns del {host.namespace}")
        first, second = (host.namespace for host in hosts)
        _run(f"ip link add {INTERFACE} netns {first} type veth peer name {INTERFACE} netns {second}")
        for host in hosts:
            _run(f"ip -n {host.namespace} addr add {host.address}/24 dev {INTERFACE}")
            for interface in ("lo", INTERFACE):
                _run(f"ip -n {host.namespace} link set {interface} up")
        yield hosts


def run_on_two(command: list[str]) -> None:
    """Runs ``command`` with ``--rank=N`` on two hosts that are set up for gloo. Exits if one fails."""
    with two_hosts() as pair:
        shared = {"MASTER_ADDR": pair[0].address, "MASTER_PORT": "29611", "LOCAL_RANK": "0"}
        shared |= {"GLOO_SOCKET_IFNAME": INTERFACE, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        ranks = [
            subprocess.Popen(
                host.command(*command, f"--rank={rank}"), env=os.environ | shared | {"NODE_RANK": str(rank)}
            )
            for rank, host in enumerate(pair)
        ]
        try:
            codes = [process.wait() for process in ranks]
        finally:
            for process in ranks:
                process.kill()
    if any(codes):
        raise SystemExit(1)


def limit_rate(rate: str | None) -> None:
    """Limits what the calling process's host sends, to a rate such as 100mbit."""
    queue = f"tbf rate {rate} burst 128kb latency 100ms" if rate else "pfifo"
    _run(f"tc qdisc replace dev {INTERFACE} root {queue}")


def bytes_transmitted() -> int:
    """The counter of the calling process's end of the cable."""
    return int(Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes").read_text())
