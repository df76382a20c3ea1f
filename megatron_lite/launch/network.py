"""Addresses and listening sockets. A job on one machine listens on loopback only."""

import ipaddress
import os
import socket
from collections.abc import Sequence

import psutil

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.utils.errors import UserError

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


def is_loopback(host: str) -> bool:
    """By spelling, not by lookup: Debian resolves a machine's own name to 127.0.1.1, though its peers use that name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(reached_at: str, port: int = 0) -> socket.socket:
    """Listen for peers that will connect to the host `reached_at`."""
    if is_loopback(reached_at):
        family = socket.AF_INET6 if ":" in reached_at else socket.AF_INET
        return socket.create_server((reached_at, port), family=family, backlog=socket.SOMAXCONN)
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN)
    return socket.create_server(("", port), backlog=socket.SOMAXCONN)


def free_port() -> int:
    with listen(LOOPBACK) as probe:
        return int(probe.getsockname()[1])


def address_seen_from(hosts: Sequence[str]) -> str:
    """This machine's address on the network that leads to `hosts`."""
    others = [host for host in hosts if not is_loopback(host)]
    for host in others:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, DEFAULT_PORT, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(address)  # picks a route, and sends nothing
                if not is_loopback(ours := probe.getsockname()[0]):
                    return str(ours)
        except OSError:
            continue  # perhaps an alias that only ssh knows
    return socket.gethostname() if others else LOOPBACK


def interface_matching(pattern: str) -> str | None:
    """One interface, by its whole name, for a value of NCCL_SOCKET_IFNAME.

    That is a list of prefixes. A leading `^` excludes them, and a leading `=` makes them whole names.
    """
    excludes, exact = pattern.startswith("^"), pattern.removeprefix("^").startswith("=")
    listed = tuple(filter(None, (each.partition(":")[0] for each in pattern.lstrip("^=").split(","))))
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    found = [
        (is_loopback(each.address), each.family != socket.AF_INET, name)
        for name, addresses in psutil.net_if_addrs().items()
        if name in up and (name in listed if exact else name.startswith(listed)) != excludes
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return min(found, key=lambda each: each[:2])[2] if found else None


def meeting_point(config: LaunchConfig, first_host: str, default_port: int) -> dict[str, str]:
    """MASTER_ADDR and MASTER_PORT for a job on several machines."""
    port = os.environ.get("MASTER_PORT") or str(config.master_port or default_port)
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(f"the environment variable MASTER_PORT must be a port number, not {port!r}")
    return {"MASTER_ADDR": os.environ.get("MASTER_ADDR") or config.master_addr or first_host, "MASTER_PORT": port}
