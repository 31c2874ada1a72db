"""Loopback ports that stay free while their server is down.

They lie below every system's ephemeral range, so no outgoing connection takes one between a kill
and a restart. A UDP socket on the same number keeps other test runs off it until this one ends.
"""

import random
import socket

HOST = "127.0.0.1"
_FIRST, _LAST = 20000, 29999
_claims: list[socket.socket] = []


def reserve(count: int = 1) -> int:
    """Reserves `count` consecutive ports, and returns the first."""
    for first in random.sample(range(_FIRST, _LAST - count), 100):
        if all(_claim(port) for port in range(first, first + count)):
            return first
    raise RuntimeError(f"found no {count} free ports in a row from {_FIRST} to {_LAST}")


def address() -> str:
    return f"{HOST}:{reserve()}"


def accepts(address: str) -> bool:
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def _claim(port: int) -> bool:
    claim = socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind((HOST, port))
        with socket.socket() as probe:
            probe.bind((HOST, port))
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    return True
