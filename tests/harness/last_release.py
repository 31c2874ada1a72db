"""The binary of the last release, from which the tests upgrade."""

import os
import shutil
from pathlib import Path

from harness import paths, programs
from harness.needs import need
from harness.process import Process


def binary() -> Path:
    """MILLRACE_OLD_BIN, which tests/run builds from the clone's history."""
    path = os.environ.get("MILLRACE_OLD_BIN", "")
    need(bool(path), "the last release: Rust and the clone's whole history, or MILLRACE_OLD_BIN")
    return Path(path).resolve()


def chart(folder: Path) -> Path:
    """Takes the release's Helm chart from the clone's history."""
    archive = folder / "chart.tar"
    tree = f"{os.environ['LAST_RELEASE']}:charts/millrace"
    programs.output(["git", "-C", paths.ROOT, "archive", f"--output={archive}", tree])
    shutil.unpack_archive(archive, folder / "chart")
    return folder / "chart"


def install(process: Process, wanted: Path) -> None:
    """From its next start on, the process runs `wanted`: the last release, or the tested binary."""
    either = (str(binary()), str(paths.binary()))
    process.command = [str(wanted) if word in either else word for word in process.command]
