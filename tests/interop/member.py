"""A driver that consumes in a group, and what it has said so far."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

from harness.process import Process
from interop.clients import Client

Partition = tuple[str, int]


class Read(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: str | None
    value: str | None


class Member:
    def __init__(self, client: Client, bootstrap: str, options: dict, log: Path):
        self._process = Process([*client.command(), bootstrap, json.dumps(options)], log)
        self._process.start()
        self._events: list[dict] = []
        self._lines_parsed = 0

    def events(self, *kinds: str) -> list[dict]:
        if self._process.crashed:
            # Not an assertion, which `eventually` would try again.
            pytest.fail(f"{self._process.log.stem} ended:\n{self._process.output()[-4000:]}")
        whole_lines = self._process.output().split("\n")[:-1]
        new_lines, self._lines_parsed = whole_lines[self._lines_parsed :], len(whole_lines)
        self._events += [json.loads(line) for line in new_lines if line.startswith('{"')]
        return [event for event in self._events if event["event"] in kinds]

    def records(self) -> list[Read]:
        return [Read(*(event[field] for field in Read._fields)) for event in self.events("record")]

    def changes(self) -> list[tuple[str, set[Partition]]]:
        """The partitions that it gained and lost, in order."""
        return [(kind, moved) for _, kind, moved in self._changes() if moved]

    def owned(self) -> set[Partition]:
        return self.owned_by_copy().get(0, set())

    def owned_by_copy(self) -> dict[int, set[Partition]]:
        owned = {}
        for copy, kind, moved in self._changes():
            held = owned.get(copy, set())
            owned[copy] = held | moved if kind == "assigned" else held - moved
        return owned

    def stop(self) -> None:
        self._process.terminate()

    def close(self) -> None:
        self._process.close()

    def _changes(self) -> Iterator[tuple[int, str, set[Partition]]]:
        for event in self.events("assigned", "revoked"):
            by_topic = (event["partitions"] or {}).items()
            moved = {(topic, number) for topic, numbers in by_topic for number in numbers or []}
            yield event.get("copy", 0), event["event"], moved
