"""Reads the addresses that an operator gives: the host to listen on, and the allowed origins."""

import ipaddress
import re
import socket
from collections.abc import Iterable

import msgspec

from camshaft.errors import ConfigError


def is_loopback(host: str) -> bool:
    """Tell whether only this machine can reach the host. "" means every address."""
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def read_origins(given: Iterable[str]) -> list[str]:
    """Spell origins as browsers do. Each value is one, or a JSON list of them, as in vLLM."""
    origins = []
    for value in given:
        try:
            listed = msgspec.json.decode(value, type=list[str]) if value[:1] == "[" else [value]
        except msgspec.DecodeError:
            listed = [value]
        for origin in listed:
            if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*\s]*/?", origin, re.IGNORECASE):
                raise ConfigError(
                    f"{origin!r} is not an origin. Give a scheme, a host and perhaps a port, such "
                    "as https://chat.example.com, or * for all."
                )
            origin = origin.lower() if origin.endswith("://") else origin.lower().removesuffix("/")
            origins.append(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin))
    return origins
