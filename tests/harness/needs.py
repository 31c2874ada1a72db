"""What a test may find missing. In CI that is a failure."""

import os
import shutil
import subprocess

import pytest


def need(is_there: bool, what: str) -> None:
    if not is_there:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"it needs {what}")


def need_program(name: str) -> None:
    need(shutil.which(name) is not None, name)


def need_namespaces(*kinds: str, probe: str = "true") -> list[str]:
    """Returns what runs a command as root in new ones, where the script `probe` has worked."""
    need_program("unshare")
    unshare = ["unshare", "--map-root-user", *(f"--{kind}" for kind in kinds)]
    works = subprocess.run([*unshare, "sh", "-c", probe], check=False).returncode == 0
    need(works, f"user namespaces in which `{probe}` works")
    return unshare
