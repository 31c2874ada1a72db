"""A loopback proxy that delays each HTTP/1.1 request. It relies on clients that do not pipeline.

It moves the bytes with `splice`, so that it takes little CPU time and limits no download.

usage: python -m bench.bucket.delay PORT TARGET_PORT SECONDS
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Callable

from harness.ports import HOST

_PIPE_BYTES = 1 << 20


def main() -> None:
    port, target_port, delay_s = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    with socket.create_server((HOST, port)) as listener:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_serve, args=(client, target_port, delay_s)).start()


def _serve(client: socket.socket, target_port: int, delay_s: float) -> None:
    # A request begins with a connection's first bytes, and with the first after a response.
    is_between_requests = threading.Event()
    is_between_requests.set()

    def delay_new_request() -> None:
        if is_between_requests.is_set():
            is_between_requests.clear()
            time.sleep(delay_s)

    with client, socket.create_connection((HOST, target_port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        responses = threading.Thread(target=_copy, args=(server, client, is_between_requests.set))
        responses.start()
        _copy(client, server, delay_new_request)
        responses.join()


def _copy(source: socket.socket, target: socket.socket, before_send: Callable[[], None]) -> None:
    pipe_out, pipe_in = os.pipe()
    # Beyond the user's quota for pipes, this one keeps its default size.
    with contextlib.suppress(PermissionError):
        fcntl.fcntl(pipe_in, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with contextlib.suppress(ConnectionError):
        while size := os.splice(source.fileno(), pipe_in, _PIPE_BYTES):
            before_send()
            while size:
                size -= os.splice(pipe_out, target.fileno(), size)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(pipe_out)
    os.close(pipe_in)


if __name__ == "__main__":
    main()
