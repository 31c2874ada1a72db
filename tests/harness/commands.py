"""The client commands of `millrace`, run as a user would."""

import contextlib
import json
import os
import pty
import select
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness import paths, programs
from harness.process import TIED
from harness.waiting import eventually


class Commands:
    """`flags` go on every command. A text is split at its spaces, and `more` are whole words."""

    def __init__(self, *flags: str):
        self.flags = flags

    def __call__(self, text: str, *more: object, stdin: bytes = b"") -> bytes:
        done = self._run(text, more, stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, text: str, *more: object):
        return json.loads(self(f"{text} -o json", *more))

    def records(self, text: str, *more: object) -> list[dict]:
        """Up to the end, in the order of their partitions."""
        lines = self(f"consume --until end -o json {text}", *more).splitlines()
        return sorted(map(json.loads, lines), key=lambda it: (it["topic"], it["partition"]))

    def refusal(self, text: str, *more: object, stdin: bytes = b"", status: int = 1) -> str:
        """The one line of a command that must fail."""
        done = self._run(text, more, stdin)
        assert done.returncode == status, done.stderr
        (line,) = done.stderr.decode().splitlines()
        return line

    @contextlib.contextmanager
    def running(self, text: str, *more: object, **streams) -> Iterator[subprocess.Popen]:
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        with subprocess.Popen([*TIED, *self._words(text, more)], **streams) as process:
            try:
                yield process
            finally:
                process.kill()

    def on_terminal(self, text: str, *more: object, typed: bytes = b"") -> tuple[int, bytes]:
        """Its exit status, and all that it showed."""
        ours, theirs = pty.openpty()
        shown = bytearray()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with os.fdopen(ours, "r+b", 0) as screen, os.fdopen(theirs, "rb", 0):
            screen.write(typed)
            with self.running(text, *more, **streams, env=os.environ | {"TERM": "xterm"}) as it:

                def has_ended() -> bool:
                    status = it.poll()
                    while select.select([screen], [], [], 0.05)[0]:
                        shown.extend(screen.read(1 << 16))
                    return status is not None

                eventually("the command to end", has_ended)
                return it.returncode, bytes(shown)

    def _run(self, text: str, more: tuple, stdin: bytes) -> subprocess.CompletedProcess:
        words = self._words(text, more)
        return subprocess.run(words, input=stdin, capture_output=True, timeout=120)

    def _words(self, text: str, more: tuple) -> list[str]:
        return [str(paths.binary()), *text.split(), *map(str, more), *self.flags]


def properties(path: Path, settings: Mapping[str, str]) -> Commands:
    return Commands(f"--properties={programs.write_properties(path, settings)}")


def lines(numbers: range, width: int = 0) -> bytes:
    return b"".join(b"%0*d\n" % (width, n) for n in numbers)
