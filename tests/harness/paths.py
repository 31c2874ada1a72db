"""Where the source, the cache and the binary under test are."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "millrace"
_TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or CACHE / "target")
# tests/bench/compare sets the profile, since it measures the build that is shipped.
BUILT = _TARGET / os.environ.get("MILLRACE_PROFILE", "quick")


def binary() -> Path:
    """The `millrace` to test: MILLRACE_BIN, or else the one that tests/run builds."""
    path = Path(os.environ.get("MILLRACE_BIN") or BUILT / "millrace").resolve()
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: use tests/run, or set MILLRACE_BIN")
    return path
