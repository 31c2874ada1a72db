"""A mirror into a cluster of plain processes."""

import json
from collections.abc import Mapping
from pathlib import Path

from harness import programs
from harness.admin import Admin
from harness.manifests import manifest
from harness.millrace import ProcessCluster, command_line
from harness.waiting import eventually


def stream_mirror(source: Mapping[str, object], name: str = "old", **spec) -> dict:
    spec = {"clusterRef": {"name": "events"}, "source": source, **spec}
    return manifest("StreamMirror", name, spec)


class Mirror:
    def __init__(self, cluster: ProcessCluster, bootstrap: str, folder: Path):
        self._cluster, self._file = cluster, folder / "mirror.yaml"
        self._spec: dict = {"source": {"bootstrapServers": bootstrap}}
        coordinator = f"--coordinator={cluster.coordinator_address}"
        self._base = [*command_line("cluster", {}), "mirror", coordinator]

    def command(self, **changes) -> list[str]:
        """The one that applies its spec so far, with these changes."""
        self._file.write_text(json.dumps(stream_mirror(**self._spec | changes)))
        return [*self._base, f"--file={self._file}"]

    def apply(self, **changes) -> None:
        programs.output(self.command(**changes))
        self._spec |= changes

    def remove(self) -> None:
        programs.output([*self._base, "--remove=old"])

    def status(self) -> dict:
        (status,) = self._cluster.status()["mirrors"]
        return status

    def await_status(self, timeout_s: float = 60, **wanted) -> dict:
        def matching() -> dict:
            status = self.status()
            assert status | wanted == status, status
            return status

        return eventually(f"a mirror with {wanted}", matching, timeout_s)

    def await_problem(self, *words: str) -> None:
        def is_listed() -> bool:
            problems = self.status()["problems"]
            assert any(all(word in it for word in words) for it in problems), problems
            return True

        eventually(f"a problem with {words}", is_listed)

    def await_stall(self, remedy: str) -> None:
        """The promotion has timed out and goes on, and the override comes after the remedy."""

        def stall() -> str | None:
            status = self.status()
            if status["state"] != "Promoting":
                raise RuntimeError(f"the promotion did not wait: {status}")
            return next((it for it in status["problems"] if remedy in it), None)

        message = eventually(f"a promotion that stalls with {remedy!r}", stall)
        assert message.index(remedy) < message.index("promotionTimeoutSeconds: 0")

    def pause(self) -> None:
        """The copies must have caught up."""
        self.apply(state="Paused")
        self.await_status(state="Paused", lagRecords=0)

    def promote(self, **changes) -> list[str]:
        """Returns what it left undone."""
        self.apply(state="Promoted", **changes)
        return self.await_status(90, state="Promoted")["problems"]


def await_same_ends(source: Admin, copy: Admin, *topics: str) -> None:
    def are_same(topic: str) -> bool:
        assert topic in copy.topics()
        for offsets in (Admin.start_offsets, Admin.end_offsets):
            assert offsets(copy, topic) == offsets(source, topic)
        return True

    for topic in topics:
        eventually(f"the copy of {topic} to catch up", lambda t=topic: are_same(t))
