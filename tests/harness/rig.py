"""The fault verbs of a script in `tests/rig`."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import programs
from harness.process import Process


@dataclass(frozen=True)
class Rig:
    script: str

    @contextlib.contextmanager
    def api_server_stopped(self) -> Iterator[None]:
        try:
            self._do("apiserver-stop")
            yield
        finally:
            self._do("apiserver-start")

    @contextlib.contextmanager
    def node_stopped(self, node: str) -> Iterator[None]:
        try:
            self._do("node-stop", _number(node))
            yield
        finally:
            self._do("node-start", _number(node))

    @contextlib.contextmanager
    def frozen(self, pod: dict) -> Iterator[None]:
        """Kubernetes goes on taking the pod for ready until its probes have timed out."""
        self._do(*_containerd(pod), "tasks", "pause", _container(pod))
        try:
            yield
        finally:
            self._do(*_containerd(pod), "tasks", "resume", _container(pod))

    @contextlib.contextmanager
    def policies_enforced(self, enforcer: str, nodes: set[str], api_server: str) -> Iterator[None]:
        """Runs that program for each of the nodes, and then removes its rules."""
        with tempfile.TemporaryDirectory() as logs, contextlib.ExitStack() as stack:
            for node in nodes:
                inside = ("node-net", _number(node))
                stack.callback(self._do, *inside, "iptables", "--flush")
                command = [self.script, *inside, enforcer, node, api_server]
                process = Process(command, Path(logs, node))
                stack.callback(process.close)
                process.start()
                process.wait_until("it ran", lambda it=process: "Starting network" in it.output())
            yield

    def exec_prefix(self, pod: dict) -> list[str]:
        """Stands for `kubectl exec`, without the API server."""
        words = ["tasks", "exec", "--exec-id=rig", _container(pod)]
        return [self.script, *_containerd(pod), *words]

    def is_running(self, pod: dict) -> bool:
        """Whether the very container that this status names still runs. Asks its node."""
        tasks = self._do(*_containerd(pod), "tasks", "list")
        return bool(re.search(rf"^{_container(pod)}\s+\d+\s+RUNNING", tasks, re.MULTILINE))

    def peak_resident_mib(self, pod: dict) -> float:
        tasks = self._do(*_containerd(pod), "tasks", "list")
        pid = re.search(rf"^{_container(pod)}\s+(\d+)", tasks, re.MULTILINE)[1]
        status = self._do(
            "node-exec", _number(pod["spec"]["nodeName"]), "cat", f"/proc/{pid}/status"
        )
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    def _do(self, *words: str) -> str:
        return programs.output([self.script, *words], timeout_s=300)


def _number(node: str) -> str:
    """kind's first worker has none in its name."""
    return node[-1] if node[-1].isdigit() else "1"


def _containerd(pod: dict) -> list[str]:
    return ["node-exec", _number(pod["spec"]["nodeName"]), "ctr", "--namespace=k8s.io"]


def _container(pod: dict) -> str:
    return pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
