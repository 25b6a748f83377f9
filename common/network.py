"""Which of this machine's network interfaces the other nodes can reach."""

import socket
import sys
from ipaddress import ip_address

import psutil

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def outside_address(host: str) -> str:
    """What the name resolves to here. Empty if that is nothing, or an address that leads back to whoever uses it."""
    try:
        address = ip_address(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError):
        return ""
    return "" if address.is_loopback or address.is_unspecified else str(address)


def interface_towards(address: str) -> str:
    """By the routing table; for an address of this machine, the interface that has it. Empty if there is no route."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # sends nothing
            own = probe.getsockname()[0]
    except OSError:
        return ""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), "")
