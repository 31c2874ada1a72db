"""The binary of the last release, from which the tests upgrade."""

import os
from pathlib import Path

from harness import paths
from harness.needs import need
from harness.process import Process


def binary() -> Path:
    """MILLRACE_OLD_BIN, which tests/run builds from the clone's history."""
    path = os.environ.get("MILLRACE_OLD_BIN", "")
    need(bool(path), "the last release: Rust and the clone's whole history, or MILLRACE_OLD_BIN")
    return Path(path).resolve()


def install(process: Process, wanted: Path) -> None:
    """From its next start on, the process runs `wanted`: the last release, or the tested binary."""
    either = (str(binary()), str(paths.binary()))
    process.command = [str(wanted) if word in either else word for word in process.command]
