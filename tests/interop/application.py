"""A process that works in transactions, and the crashes that it must come through."""

import json
from collections.abc import Callable, Sequence

import pytest

from harness.kafka import KafkaCluster
from harness.process import Process
from harness.waiting import eventually
from interop import brokers
from interop.stage import Stage


class Application:
    """Runs `COMMAND BOOTSTRAP OPTIONS`, which prints events, one JSON object a line.

    The option `name` is its group's and its own. While the file `hold` exists, it must stop inside
    its next transaction and print the event `held`.
    """

    def __init__(self, stage: Stage, label: str, command: list[str], options: dict):
        self.label = label
        self._hold = stage.folder / f"{label}.hold"
        options = {"name": stage.name(label), "hold": str(self._hold), **options}
        log = stage.folder / f"{label}.log"
        self._process = Process([*command, stage.bootstrap, json.dumps(options)], log)
        stage.callback(self._process.close)
        self._process.start()

    def events(self, *kinds: str) -> list[dict]:
        """Of all its lives."""
        whole_lines = self._process.log.read_text(errors="replace").split("\n")[:-1]
        events = [json.loads(line) for line in whole_lines if line.startswith('{"')]
        return [event for event in events if event["event"] in kinds]

    def wait_until(self, what: str, probe: Callable[[], object]) -> None:
        def checked() -> object:
            if self._process.crashed:
                # Not an assertion, which `eventually` would try again.
                pytest.fail(f"{self.label} ended:\n{self._process.output()[-4000:]}")
            return probe()

        eventually(f"{self.label}: {what}", checked, 120)

    def crash(self, is_written: Callable[[dict], bool] = lambda _: True) -> None:
        """SIGKILL inside a transaction, once what it holds is written, and a new start."""
        earlier = len(self.events("held"))
        self._hold.touch()
        self.wait_until("an open transaction", lambda: self.events("held")[earlier:])
        self.wait_until("its records", lambda: is_written(self.events("held")[-1]))
        self._process.kill()
        self._hold.unlink()
        self._process.start()


def work_through_crashes(stage: Stage, await_work: Callable[[], None], crash: Callable[[], None]):
    """Kills the application, then each broker in turn, and with the last the application again.

    `await_work` must wait until input that is written after its call has been committed.
    """
    await_work()
    crash()
    victims = _victims(stage)
    for victim in victims:
        await_work()
        victim.kill()
        try:
            if victim is victims[-1]:
                crash()
            await_work()
        finally:
            victim.start()
            brokers.await_rest(stage.cluster)


def _victims(stage: Stage) -> Sequence[Process]:
    """All, if the cluster can bear that, so that every leader and coordinator has its turn."""
    if isinstance(stage.cluster, KafkaCluster):
        return [stage.cluster.brokers[n] for n in sorted(brokers.EXPENDABLE)]
    return stage.cluster.brokers
