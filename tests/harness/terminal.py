"""A shell for the manual's commands, in a directory that looks like a clone."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from harness import paths
from harness.needs import need_namespaces, need_program
from harness.waiting import eventually


class Terminal(contextlib.ExitStack):
    """Whatever it has started ends with it."""

    def __init__(self, folder: Path, variables: Mapping[str, str] | None = None):
        super().__init__()
        self.folder = folder
        for name in ("charts", "deploy"):
            shutil.copytree(paths.ROOT / name, folder / name)
        self._programs = folder / "bin"
        self._programs.mkdir()
        self.install(paths.binary())
        path = {"PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}"}
        self._environment = os.environ | path | dict(variables or {})
        self._shell = ["bash", "-euo", "pipefail", "-c"]

    def install(self, binary: Path) -> None:
        (self._programs / "millrace").unlink(missing_ok=True)
        (self._programs / "millrace").symlink_to(binary)

    def isolate(self) -> None:
        """Gives it a loopback of its own, on which the default ports are free."""
        for program in ("nsenter", "ip"):
            need_program(program)
        script = "ip link set lo up && echo up && exec cat"
        command = [*need_namespaces("net", probe="ip link set lo up"), "sh", "-c", script]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = self.enter_context(subprocess.Popen(command, **pipes))
        assert holder.stdout.readline() == b"up\n"
        spaces = ["--user", "--net", "--preserve-credentials"]
        self._shell[:0] = ["nsenter", f"--target={holder.pid}", *spaces]

    def __call__(self, script: str, status: int = 0) -> str:
        """Returns its standard output, or its standard error if it is to fail."""
        child = self._spawn(script, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = child.communicate(timeout=660)
        assert child.returncode == status, f"{script}\n{output}{errors}"
        return errors if status else output

    def start(self, script: str) -> Callable[[str], None]:
        """For one that does not end. Returns a way to wait for a text in its output."""
        log = self.folder / f"terminal-{len(list(self.folder.glob('*.log')))}.log"
        with log.open("w") as output:
            self._spawn(script, stdout=output, stderr=output)

        def await_text(text: str) -> None:
            eventually(f"{text!r} from {script}", lambda: text in log.read_text())

        return await_text

    def _spawn(self, script: str, **options) -> subprocess.Popen:
        options |= {"cwd": self.folder, "env": self._environment, "stdin": subprocess.DEVNULL}
        child = subprocess.Popen([*self._shell, f"{script}\nwait"], process_group=0, **options)
        self.callback(_end_group, child)
        return child


def _end_group(child: subprocess.Popen) -> None:
    if child.returncode is None:
        os.killpg(child.pid, signal.SIGKILL)
    child.communicate()
