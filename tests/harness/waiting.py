"""Waiting for a state, and for a state to last. Timeouts bound a hang: they measure no speed."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def eventually(
    what: str, probe: Callable[[], T], timeout_s: float = 60, pause_s: float = 0.02
) -> T:
    """Returns the first true result of `probe`, which may also say "not yet" with an `assert`.

    The pause between tries grows to half a second. A costly probe is given a longer one.
    """
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if last := probe():
                return last
        except AssertionError as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout_s} s for {what}; last seen: {last}")
        time.sleep(pause_s)
        pause_s = max(pause_s, min(pause_s * 1.5, 0.5))


def throughout(
    what: str, probe: Callable[[], object], duration_s: float, pause_s: float = 0.2
) -> None:
    """Fails unless `probe` is true each time it is tried for `duration_s`."""
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        assert probe(), f"stopped being true: {what}"
        time.sleep(pause_s)
