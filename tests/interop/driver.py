"""A driver that responds to requests."""

import json
import subprocess
from pathlib import Path

from harness.login import Login
from interop.clients import Client


class Refused(AssertionError):
    """The client raised an error. To `eventually`, it means "not yet"."""


class Driver:
    def __init__(self, client: Client, bootstrap: str, log: Path, login: Login | None = None):
        self._client, self._log, self._login = client, log, login
        with log.open("ab") as errors:
            self._child = subprocess.Popen(
                [*client.command(), bootstrap],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def __call__(self, op: str, login: Login | None = None, **fields):
        if login := login or self._login:
            fields["login"] = self._client.settings(login)
        print(json.dumps({"op": op, **fields}), file=self._child.stdin, flush=True)
        line = self._child.stdout.readline()
        if not line:
            raise RuntimeError(f"the driver ended:\n{self._log.read_text()[-4000:]}")
        answer = json.loads(line)
        if "error" in answer:
            raise Refused(f"{op}: {answer['error']}")
        return answer["ok"]

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
