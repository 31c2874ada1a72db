"""Clients that run beside a test."""

import threading
from collections.abc import Callable

from harness.waiting import eventually


class Loops:
    """Repeats each step on a thread of its own, until it fails or all are stopped."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._stopping = False
        self._threads: list[threading.Thread] = []

    def start(self, *steps: Callable[[], None]) -> None:
        for step in steps:
            self._threads.append(threading.Thread(target=self._repeat, args=[step], daemon=True))
            self._threads[-1].start()

    def wait(
        self, what: str, probe: Callable[[], bool], state: Callable[[], str], timeout_s: float
    ) -> None:
        """Ends early on a failure. `state` explains a timeout."""

        def settled() -> bool:
            assert self.failures or probe(), state()
            return True

        eventually(what, settled, timeout_s)
        self.check()

    def check(self) -> None:
        assert not self.failures, f"{len(self.failures)} failures, first {self.failures[0]}"

    def stop(self) -> None:
        self._stopping = True
        for thread in self._threads:
            thread.join()

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._stopping:
                step()
        except Exception as error:
            self.failures.append(f"{type(error).__name__}: {error}")
