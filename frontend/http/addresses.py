"""Tells addresses that only this machine can reach from the rest."""

import ipaddress
import socket


def is_loopback(host: str) -> bool:
    """False for a host that can't be resolved, and for "", which means every address."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)
