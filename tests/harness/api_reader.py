"""Reads Kubernetes' objects through one `kubectl proxy`.

The tests read thousands of times, and starting kubectl costs far more than the request itself.
"""

import atexit
import contextlib
import functools
import http.client
import json
import shutil
import socket
import tempfile
from pathlib import Path
from urllib.parse import urlencode

from harness.process import Process

_GROUPS = ("apps", "coordination.k8s.io", "millrace.dev", "networking.k8s.io", "policy")
_ROOTS = ("/api/v1", *(f"/apis/{group}/v1" for group in _GROUPS))
_TIMEOUT_S = 120


class ApiReader:
    """Returns what `kubectl get --output=json` would. An error fails an assertion."""

    def __init__(self, kubeconfig: str):
        # Not a port: whoever reaches it has the kubeconfig's rights.
        folder = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, folder)
        self._socket = str(folder / "socket")
        command = ["kubectl", f"--kubeconfig={kubeconfig}", "proxy", "--unix-socket", self._socket]
        proxy = Process(command, folder / "proxy.log")
        atexit.register(proxy.close)
        proxy.start()
        proxy.wait_until("it served", lambda: "Starting to serve" in proxy.output())
        self._types: dict[str, list[dict]] = {}

    def get(self, namespace: str, kind: str, name: str) -> dict:
        (found,) = self._named(kind)
        return _as_shown(found, self._read(f"{_path(found, namespace)}/{name}"))

    def items(self, namespace: str, kind: str, selector: str) -> list[dict]:
        query = urlencode({"labelSelector": selector})
        return [
            _as_shown(found, item)
            for found in self._named(kind)
            for item in self._read(f"{_path(found, namespace)}?{query}")["items"]
        ]

    def _named(self, kind: str) -> list[dict]:
        """The types with this singular, plural or category."""
        if kind not in self._types:
            self._types = {}
            for root in _ROOTS:
                for it in self._read(root)["resources"]:
                    for name in {it["name"], it["singularName"], *it.get("categories", [])}:
                        self._types.setdefault(name, []).append(it | {"root": root})
        assert kind in self._types, f"{_ROOTS} have no {kind}"
        return self._types[kind]

    def _read(self, path: str) -> dict:
        connection = http.client.HTTPConnection("localhost")
        connection.sock = socket.socket(socket.AF_UNIX)
        with contextlib.closing(connection):
            connection.sock.settimeout(_TIMEOUT_S)
            connection.sock.connect(self._socket)
            connection.request("GET", path)
            answer = connection.getresponse()
            body = answer.read()
        assert answer.status == 200, f"{path}: {answer.status} {body.decode()}"
        return json.loads(body)


@functools.cache
def reader(kubeconfig: str) -> ApiReader:
    return ApiReader(kubeconfig)


def _path(found: dict, namespace: str) -> str:
    scope = f"/namespaces/{namespace}" if found["namespaced"] else ""
    return f"{found['root']}{scope}/{found['name']}"


def _as_shown(found: dict, item: dict) -> dict:
    """The items of a built-in list do not say their kind."""
    item["metadata"].pop("managedFields", None)
    return {"kind": found["kind"]} | item
