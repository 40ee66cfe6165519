"""Which network interface gloo should use between nodes.

Left alone, gloo listens on the address that the host name resolves to. Debian and Ubuntu map that name to
127.0.1.1, where no other node can connect.
"""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil


def own_address_towards(host: str) -> str | None:
    """The address that this machine sends from to reach ``host``. None if there is no route."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)  # This looks a route up, and sends nothing.
                return probe.getsockname()[0].split("%")[0]
    return None


def shared_interface(addresses: Sequence[str | None], index: int) -> str | None:
    """The interface on which the others can reach process ``index``. None if all are on loopback.

    ``addresses`` holds each process's own address towards the first node. On the first node that may be
    loopback, so its processes take the route towards another node.
    """
    for address in (addresses[index], *addresses):
        if address is not None and not ipaddress.ip_address(address).is_loopback:
            own = own_address_towards(address)
            for name, entries in psutil.net_if_addrs().items():
                if any(entry.address.split("%")[0] == own for entry in entries):
                    return name
    return None


def choose_gloo_interface(first_node: str) -> None:
    """Sets the interface for later gloo groups, unless the user has. Every rank must call this."""
    # The command line imports this module before it has checked the config, and so before torch.
    import torch.distributed as dist

    addresses: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(addresses, own_address_towards(first_node))
    if interface := shared_interface(addresses, dist.get_rank()):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
