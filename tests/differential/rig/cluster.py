"""A cluster as one run of one scenario sees it."""

import secrets
from collections.abc import Callable
from copy import deepcopy

from differential.rig import schema
from differential.rig.codec import Struct
from differential.rig.compare import Step
from differential.rig.connection import CLOSED, Connection
from differential.rig.normalise import Normaliser
from harness.waiting import eventually

BROKERS = range(3)
_HANG_S = 30


class Cluster:
    """Requests of the scenario's own API go in the version under test, and others in the latest.

    `to` is a broker's id, for the one shared connection to it, or a connection of the caller's.
    """

    brokers = BROKERS

    def __init__(self, addresses: list[str], scenario: str, api: str, version: int):
        # Runs share their clusters, so each has names of its own.
        self.prefix = f"d{secrets.token_hex(5)}-"
        self.topics: list[str] = []
        self._addresses = addresses
        self._scenario = scenario
        self.api, self._version = api, version
        self._normalise = Normaliser(self.prefix, addresses)
        self.alias = self._normalise.alias
        self._steps: dict[str, Step] = {}
        self._shared: dict[int, Connection] = {}
        self._connections: list[Connection] = []

    def name(self, name: str) -> str:
        return self.prefix + name

    def version(self, api: str) -> int:
        return self._version if api == self.api else schema.request(api).versions[-1]

    def connect(self, broker: int) -> Connection:
        return self._open(self._addresses[broker])

    def _open(self, address: str, source: str | None = None) -> Connection:
        self._connections.append(Connection(address, source))
        return self._connections[-1]

    def step(self, label: str | None, api: str, to: int | Connection = 0, **rest) -> Struct:
        """Sends a request, and returns the response, which is recorded only if there is a label."""
        return self.start(label, api, to, **rest)()

    def start(
        self,
        label: str | None,
        api: str,
        to: int | Connection = 0,
        *,
        version: int | None = None,
        view: Callable[[Struct], None] | None = None,
        partial: str | None = None,
        **fields,
    ) -> Callable[[], Struct]:
        """Returns a function that awaits the response. `view` edits the recorded copy."""
        version = self.version(api) if version is None else version
        if isinstance(to, int) and to not in self._shared:
            self._shared[to] = self.connect(to)
        connection = self._shared.get(to, to)
        connection.send(api, version, fields)

        def finish() -> Struct:
            answer = connection.receive()
            if answer is CLOSED:
                self._shared.pop(to, None)
            if label is not None:
                recorded = deepcopy(answer)
                if view and answer is not CLOSED:
                    view(recorded)
                self.record(label, Step(api, version, recorded, partial))
            return answer

        return finish

    def record(self, label: str, step: Step) -> None:
        key = f"{self._scenario}/{label}"
        assert key not in self._steps, f"two steps are labelled {key}"
        self._steps[key] = step

    def insist(self, label: str | None, api: str, busy: Callable[[Struct], bool], **rest) -> Struct:
        """Repeats a request while its response is `busy`. Only the last one is recorded."""

        def attempt() -> list[Struct]:
            answer = self.step(label, api, **rest)
            if busy(answer):
                self._steps.pop(f"{self._scenario}/{label}", None)
                raise AssertionError(answer)
            return [answer]

        return self.wait(f"a final answer to {api}", attempt)[0]

    def ask(self, api: str, to: int = 0, **fields) -> Struct:
        """An unrecorded request in the latest version."""
        return self.step(None, api, to, version=schema.request(api).versions[-1], **fields)

    def wait(self, what: str, probe: Callable[[], object]):
        return eventually(what, probe, _HANG_S)

    def wait_everywhere(self, what: str, probe: Callable[[int], object]) -> None:
        for broker in self.brokers:
            self.wait(f"{what} on broker {broker}", lambda b=broker: probe(b))

    def transcript(self) -> dict[str, Step]:
        return {
            label: Step(step.api, step.version, self._normalise(step.answer), step.partial)
            for label, step in self._steps.items()
        }

    def close(self) -> None:
        self._shared.clear()
        try:
            if self.topics:
                names = [{"Name": name} for name in set(self.topics)]
                self.ask("DeleteTopics", Topics=names, TimeoutMs=30_000)
        finally:
            for connection in self._connections:
                connection.close()
