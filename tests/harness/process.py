"""A server process that a test can stop, kill, freeze and start again."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.waiting import eventually

# Where there is `setpriv`, a server ends with the test run even if that is killed.
TIED = ["setpriv", "--pdeathsig", "KILL"] if shutil.which("setpriv") else []


class Process:
    """Each start appends its output to `log`, and adds `environment` to the test's own."""

    def __init__(self, command: Sequence[object], log: Path):
        self.command = [str(word) for word in command]
        self.log = log
        self.environment: dict[str, str] = {}
        self._child: subprocess.Popen | None = None
        self._log_start = 0
        self._is_frozen = False

    def start(self) -> None:
        assert not self.running, f"{self.log.stem} is already running"
        with self.log.open("ab") as log:
            log.write(f"--- {' '.join(self.command)}\n".encode())
            log.flush()
            self._log_start = log.tell()
            self._child = subprocess.Popen(
                TIED + self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | self.environment,
            )

    def set_flag(self, name: str, value: object | None) -> None:
        """Replaces `--name=value` for the next start. `None` removes the flag."""
        kept = [word for word in self.command if not word.startswith(f"--{name}=")]
        self.command = kept if value is None else [*kept, f"--{name}={value}"]

    def wait_until(self, what: str, probe: Callable[[], object], timeout_s: float = 60) -> None:
        """Like `eventually`, but gives up at once if the process ends."""
        eventually(what, lambda: not self.running or probe(), timeout_s)
        assert self.running, f"{self.log.stem} ended before {what}:\n{self.output()[-4000:]}"

    def terminate(self, clean: int = 0) -> None:
        """Sends SIGTERM, and expects the exit status of a clean stop."""
        self._signal(signal.SIGTERM)
        status = self._reap()
        assert status == clean, f"{self.log.stem} answered SIGTERM with exit status {status}"

    def kill(self) -> None:
        kill_together([self])

    def end(self) -> int:
        """Kills it unless it has ended by itself, and returns its exit status."""
        self._child.kill()
        return self._reap()

    def freeze(self) -> None:
        """Returns once it has stopped: its other threads run on until one has taken the signal."""
        if not self._is_frozen:
            self._signal(signal.SIGSTOP)
            _, status = os.waitpid(self._child.pid, os.WUNTRACED)
            assert os.WIFSTOPPED(status), f"{self.log.stem} has ended"
            self._is_frozen = True

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)
        self._is_frozen = False

    def close(self) -> None:
        if self.running:
            self.kill()

    @property
    def pid(self) -> int:
        return self._child.pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def crashed(self) -> bool:
        """Whether it ended without being told to."""
        return self._child is not None and not self.running

    def output(self) -> str:
        """What it has printed since its last start."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def cpu_s(self, threads: str = "") -> float:
        """User and system time of it all, or of its live threads with this in their names.

        Linux only.
        """
        folder, ticks = Path(f"/proc/{self._child.pid}"), 0
        for path in folder.glob("task/*/stat" if threads else "stat"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                name, rest = path.read_text().rsplit(")", 1)
                ticks += sum(map(int, rest.split()[11:13])) if threads in name else 0
        return ticks / os.sysconf("SC_CLK_TCK")

    def peak_resident_bytes(self) -> int:
        """Linux only."""
        return self._memory_bytes("VmHWM")

    def reset_peak_resident(self) -> None:
        """Linux only."""
        Path(f"/proc/{self._child.pid}/clear_refs").write_text("5")

    def cap_address_space(self, more_bytes: int) -> None:
        """From now on it can map only this much more than it has. Linux only."""
        cap = self._memory_bytes("VmSize") + more_bytes
        resource.prlimit(self._child.pid, resource.RLIMIT_AS, (cap, cap))

    def allocated_bytes(self) -> int:
        """Its resident memory, without the pages of its program. Linux only."""
        return self._memory_bytes("RssAnon")

    def open_files(self) -> int:
        """Sockets included. Linux only."""
        return len(list(Path(f"/proc/{self._child.pid}/fd").iterdir()))

    def _memory_bytes(self, field: str) -> int:
        status = Path(f"/proc/{self._child.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024

    def _signal(self, number: int) -> None:
        assert self.running, f"{self.log.stem} is not running"
        self._child.send_signal(number)

    def _reap(self) -> int:
        status = self._child.wait(timeout=60)
        self._child, self._is_frozen = None, False
        return status


def kill_together(processes: Sequence[Process]) -> None:
    """`kill -9`, with none left time to notice the others' end."""
    for process in processes[1:]:
        process.freeze()
    for process in processes:
        process._signal(signal.SIGKILL)
    for process in processes:
        process._reap()
