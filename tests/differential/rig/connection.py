"""One connection to one broker."""

import contextlib
import socket
import struct
from collections import deque

from differential.rig import schema
from differential.rig.codec import Codec, Struct
from differential.rig.varint import Reader

CLOSED = Struct(Connection="closed")
CLIENT_ID = "differential"
_UNSUPPORTED_VERSION = struct.pack(">h", 35)
_HANG_S = 35


class Connection:
    """`source` is the loopback address that it comes from."""

    def __init__(self, address: str, source: str | None = None):
        host, port = address.rsplit(":", 1)
        self._socket = socket.create_connection((host, int(port)), _HANG_S, source and (source, 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self._sent = 0
        self._awaited: deque[tuple[int, str, int]] = deque()

    def send(self, api: str, version: int, fields: dict) -> None:
        codec = Codec(schema.request(api), version)
        self._sent += 1
        header = struct.pack(">hhih", schema.request(api).key, version, self._sent, len(CLIENT_ID))
        frame = header + CLIENT_ID.encode() + b"\0" * codec.flexible + codec.encode(fields)
        if fields.get("Acks") != 0:
            self._awaited.append((self._sent, api, version))
        self._write(frame)

    def receive(self) -> Struct:
        """Returns the response to the oldest pending request, or CLOSED."""
        correlation, api, version = self._awaited.popleft()
        frame = self._read()
        if frame is None:
            return CLOSED
        source = Reader(frame)
        assert int.from_bytes(source.take(4)) == correlation, f"{api}: another request's answer"
        # KIP-511: a client must be able to read this response before it knows the versions.
        if api == "ApiVersions" and frame[4:6] == _UNSUPPORTED_VERSION:
            version = 0
        codec = Codec(schema.message(f"{api}Response"), version)
        if codec.flexible and api != "ApiVersions":
            assert source.unsigned() == 0, f"{api}: tagged fields in the header"
        return codec.decode(source)

    def exchange(self, token: bytes) -> Struct:
        """A SASL token with no request around it, as after version 0 of SaslHandshake."""
        self._write(token)
        frame = self._read()
        return CLOSED if frame is None else Struct(AuthBytes=frame)

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def _write(self, frame: bytes) -> None:
        # The next read reports it.
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(struct.pack(">i", len(frame)) + frame)

    def _read(self) -> bytes | None:
        try:
            size = self._input.read(4)
        except ConnectionError:
            return None
        return self._input.read(int.from_bytes(size)) if size else None
