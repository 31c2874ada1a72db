"""PostgreSQL on loopback, with logical replication."""

import os
import signal
from pathlib import Path

from harness import ports, programs
from harness.needs import need_program
from harness.process import Process

# PostgreSQL rejects root. In a user namespace it is another user, but still owns root's files.
_UNPRIVILEGED = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []


class Postgres(Process):
    """Its user and its database are both `postgres`, and it asks for no password."""

    def __init__(self, folder: Path):
        need_program("initdb")
        self.port, self._data = ports.reserve(), folder / "postgres"
        settings = {
            "listen_addresses": ports.HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "wal_level": "logical",
            "fsync": "off",
        }
        flags = [f"--{key}={value}" for key, value in settings.items()]
        command = [*_UNPRIVILEGED, "postgres", "-D", self._data, *flags]
        super().__init__(command, folder / "postgres.log")

    def start(self) -> None:
        options = ["--username=postgres", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"]
        programs.output([*_UNPRIVILEGED, "initdb", *options, self._data], timeout_s=120)
        super().start()
        self.wait_until("PostgreSQL was up", lambda: "ready to accept" in self.output())

    def close(self) -> None:
        """At once, but not by SIGKILL, which would leave its shared memory behind."""
        if self.running:
            self._signal(signal.SIGQUIT)
            self._reap()

    def execute(self, statements: str) -> None:
        address = [f"--host={ports.HOST}", f"--port={self.port}", "--username=postgres"]
        programs.output(["psql", "--no-psqlrc", *address, f"--command={statements}"], timeout_s=120)
