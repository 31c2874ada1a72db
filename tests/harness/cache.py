"""What is fetched or built once, outside the clone."""

import fcntl
from collections.abc import Callable
from pathlib import Path

from harness import paths


def filled(name: str, fill: Callable[[Path], None]) -> Path:
    """The cache's directory of that name. One process at a time fills it, and the others wait."""
    folder = paths.CACHE / name
    if not (folder / "complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        # One lock for all, since Maven's own repository has none.
        with (paths.CACHE / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "complete").exists():
                fill(folder)
                (folder / "complete").touch()
    return folder
