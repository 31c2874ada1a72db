"""Requests made by hand, for what no client would send."""

import socket
import struct


def endpoint(address: str) -> tuple[str, int]:
    host, port = address.split(":")
    return host, int(port)


def frame(body: bytes) -> bytes:
    return struct.pack(">i", len(body)) + body


def request(key: int, version: int, body: bytes) -> bytes:
    return frame(struct.pack(">hhih", key, version, 1, -1) + body)


def answer(connection: socket.socket) -> bytes:
    """Empty if the broker has closed the connection."""
    try:
        with connection.makefile("rb") as stream:
            return stream.read(int.from_bytes(stream.read(4)))
    except ConnectionResetError:
        return b""


def produce(connection: socket.socket, batch: bytes) -> tuple[int, int]:
    """Sends Produce v7 for partition 0 of the topic "s". Returns the error code and the offset."""
    body = struct.pack(">hhiih1sii", -1, -1, 30_000, 1, 1, b"s", 1, 0) + frame(batch)
    connection.sendall(request(0, 7, body))
    return struct.unpack_from(">hq", answer(connection), struct.calcsize(">iih1sii"))
