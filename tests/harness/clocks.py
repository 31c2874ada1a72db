"""A process's own time of day, by libfaketime, and a machine of its own."""

import uuid
from pathlib import Path

from harness.needs import need, need_namespaces
from harness.process import Process

DAY_S = 86_400
_BOOT_ID = "/proc/sys/kernel/random/boot_id"


class Clock:
    """The time of day of the processes that it is given to. Monotonic clocks stay real."""

    def __init__(self, path: Path):
        self._path = path
        self.shift(0)

    def shift(self, seconds: int) -> None:
        """Sets it this far ahead of the real time. A running process follows within a second."""
        draft = self._path.with_suffix(".next")
        draft.write_text(f"{seconds:+d}\n")
        draft.replace(self._path)

    def prefix(self) -> list[str]:
        """What runs a command by this clock."""
        libraries = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        need(bool(libraries), "libfaketime")
        return [
            "env",
            f"LD_PRELOAD={libraries[0]}",
            f"FAKETIME_TIMESTAMP_FILE={self._path}",
            "FAKETIME_CACHE_DURATION=1",
            "FAKETIME_DONT_FAKE_MONOTONIC=1",
            "NO_FAKE_STAT=1",
        ]

    def give_to(self, process: Process) -> None:
        """From the process's next start on."""
        process.command[:0] = self.prefix()


class Machine:
    """Another machine, as far as a process can tell: it has its own boot id and clock."""

    def __init__(self, folder: Path, name: str):
        self.clock = Clock(folder / f"{name}.clock")
        self._boot_id = folder / f"{name}.boot-id"
        self.reboot()

    def reboot(self) -> None:
        """For processes that are stopped."""
        self._boot_id.write_text(f"{uuid.uuid4()}\n")

    def host(self, process: Process) -> None:
        """From the process's next start on."""
        mount = f"mount --bind {self._boot_id} {_BOOT_ID}"
        unshare = need_namespaces("mount", probe=mount)
        shell = ["sh", "-c", f'{mount} && exec "$@"', "-"]
        process.command[:0] = [*unshare, *shell, *self.clock.prefix()]
