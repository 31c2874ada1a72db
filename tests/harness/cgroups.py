"""Real memory limits, by cgroups of version 1 or 2."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from harness.needs import need
from harness.process import Process
from harness.waiting import eventually

ROOT = Path("/sys/fs/cgroup")


class MemoryCgroup:
    """A limit without swap, as a container has. The kernel kills a process that exceeds it."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._is_v1 = (folder / "memory.limit_in_bytes").exists()

    def confine(self, process: Process) -> None:
        """Each later start of the process is in this cgroup, under the same process id."""
        script = 'echo $$ > "$0" && exec "$@"'
        process.command[:0] = ["sh", "-c", script, str(self.folder / "cgroup.procs")]

    def oom_kills(self) -> int:
        words = (
            self.folder / ("memory.oom_control" if self._is_v1 else "memory.events")
        ).read_text()
        return int(words.split("oom_kill ")[1].split()[0])

    def _set_limit(self, limit_bytes: int) -> None:
        if self._is_v1:
            limits = {"limit_in_bytes": limit_bytes, "swappiness": 0}
        else:
            limits = {"max": limit_bytes, "swap.max": 0}
        for name, value in limits.items():
            if (file := self.folder / f"memory.{name}").exists():
                file.write_text(str(value))

    def _remove(self) -> bool:
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


def _parent() -> Path | None:
    """The nearest of this process's cgroups in which it may make one with a memory limit."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if "memory" in controllers.split(","):
                # A container may see its own cgroup as the root.
                own = ROOT / "memory" / path.lstrip("/")
                own = own if own.exists() else ROOT / "memory"
                return own if os.access(own, os.W_OK) else None
            if not controllers:
                own = ROOT / path.lstrip("/")
                for folder in (own, *own.parents):
                    control = folder / "cgroup.subtree_control"
                    if control.exists() and "memory" in control.read_text().split():
                        return folder if os.access(folder / "cgroup.procs", os.W_OK) else None
    return None


def is_available() -> bool:
    return _parent() is not None


@contextlib.contextmanager
def memory_cgroup(limit_bytes: int) -> Iterator[MemoryCgroup]:
    """The processes in it must have ended when the block does."""
    parent = _parent()
    need(parent is not None, "the right to make a memory cgroup")
    folder = parent / f"millrace-test-{uuid.uuid4().hex[:12]}"
    folder.mkdir()
    cgroup = MemoryCgroup(folder)
    try:
        cgroup._set_limit(limit_bytes)
        yield cgroup
    finally:
        eventually("the cgroup was empty", cgroup._remove)
