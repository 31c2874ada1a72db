"""Tells whether a port can be reached, from wherever this runs."""

import socket


class Reach:
    def connects(self, host: str, port: int) -> bool:
        """A name that does not resolve is an error."""
        address = socket.gethostbyname(host)
        try:
            socket.create_connection((address, port), timeout=2).close()
        except (ConnectionRefusedError, TimeoutError):
            return False
        return True
