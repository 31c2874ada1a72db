"""A relay before a server, which keeps what each client sent."""

import contextlib
import socket
import socketserver
import threading

from harness.raw import endpoint


class Relay(contextlib.AbstractContextManager):
    """The server gets `preface` first, on each connection."""

    def __init__(self, address: str, target: str, preface: bytes = b""):
        self.address = address
        self.sent: list[bytearray] = []
        self._target, self._preface = target, preface
        self._server = socketserver.ThreadingTCPServer(endpoint(address), self._relay)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def __exit__(self, *_) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _relay(self, client: socket.socket, *_) -> None:
        sent = bytearray()
        self.sent.append(sent)
        with socket.create_connection(endpoint(self._target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            server.sendall(self._preface)
            answering = threading.Thread(target=_copy, args=[server, client], daemon=True)
            answering.start()
            _copy(client, server, sent)
            answering.join()


def _copy(source: socket.socket, target: socket.socket, kept: bytearray | None = None) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            if kept is not None:
                kept += data
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
