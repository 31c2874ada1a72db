"""Programs that run to their end, and their settings."""

import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path


def output(
    command: Sequence[object], stdin: str = "", cwd: Path | None = None, timeout_s: float = 60
) -> str:
    """The standard output of a command that must succeed."""
    words = list(map(str, command))
    done = subprocess.run(
        words, input=stdin, cwd=cwd, capture_output=True, text=True, timeout=timeout_s
    )
    assert done.returncode == 0, f"{' '.join(words)}\n{done.stdout}{done.stderr}"
    return done.stdout


def write_properties(path: Path, settings: Mapping[str, object]) -> Path:
    path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    return path
