"""A mirror into a cluster of plain processes, and reading both sides to compare them."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from harness import clients
from harness.admin import Admin
from harness.millrace import ProcessCluster, command_line
from harness.waiting import eventually


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: tuple[int, int]
    key: bytes | None
    value: bytes | None
    headers: list | None


def manifest(source: Mapping[str, object], **spec) -> dict:
    spec = {"clusterRef": {"name": "events"}, "source": source, **spec}
    head = {"apiVersion": "millrace.dev/v1", "kind": "StreamMirror"}
    return {**head, "metadata": {"name": "old"}, "spec": spec}


class Mirror:
    def __init__(self, cluster: ProcessCluster, bootstrap: str, folder: Path):
        self._cluster, self._file = cluster, folder / "mirror.yaml"
        self._spec: dict = {"source": {"bootstrapServers": bootstrap}}
        coordinator = f"--coordinator={cluster.coordinator_address}"
        self._base = [*command_line("cluster", {}), "mirror", coordinator]

    def command(self, **changes) -> list[str]:
        """The one that applies its spec so far, with these changes."""
        self._file.write_text(json.dumps(manifest(**self._spec | changes)))
        return [*self._base, f"--file={self._file}"]

    def apply(self, **changes) -> None:
        done = subprocess.run(self.command(**changes), capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        self._spec |= changes

    def remove(self) -> None:
        subprocess.run([*self._base, "--remove=old"], check=True, timeout=60)

    def status(self) -> dict:
        (status,) = self._cluster.status()["mirrors"]
        return status

    def await_status(self, timeout_s: float = 60, **wanted) -> dict:
        def matching() -> dict:
            status = self.status()
            assert status | wanted == status, status
            return status

        return eventually(f"a mirror with {wanted}", matching, timeout_s)

    def await_problem(self, *words: str) -> None:
        def is_listed() -> bool:
            problems = self.status()["problems"]
            assert any(all(word in it for word in words) for it in problems), problems
            return True

        eventually(f"a problem with {words}", is_listed)

    def promote(self, **changes) -> list[str]:
        """Returns what it left undone."""
        self.apply(state="Promoted", **changes)
        return self.await_status(90, state="Promoted")["problems"]


def await_same_ends(source: Admin, copy: Admin, *topics: str) -> None:
    def are_same(topic: str) -> bool:
        assert topic in copy.topics()
        for offsets in (Admin.start_offsets, Admin.end_offsets):
            assert offsets(copy, topic) == offsets(source, topic)
        return True

    for topic in topics:
        eventually(f"the copy of {topic} to catch up", lambda t=topic: are_same(t))


def write(bootstrap: str, topic: str, values, partition: int = 0, **settings) -> list:
    """Returns each one's offset, or its error."""
    outcomes = []
    producer = Producer(clients.settings(bootstrap, settings))
    for value in values:
        producer.produce(
            topic,
            value,
            key=value[:2],
            partition=partition,
            on_delivery=lambda error, it: outcomes.append(error or it.offset()),
        )
    assert producer.flush(60) == 0
    return outcomes


def read(bootstrap: str, topic: str, isolation: str = "read_committed", **settings) -> list[Record]:
    """All that there is, in order."""
    unread = set(range(len(Admin(bootstrap, settings).partitions(topic))))
    settings |= {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True}
    settings |= {"isolation.level": isolation, "check.crcs": True, "fetch.wait.max.ms": 20}
    consumer, records = Consumer(clients.settings(bootstrap, settings)), []
    consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in unread])

    def is_through() -> bool:
        for it in consumer.consume(10_000, 0.1):
            if not it.error():
                records.append(record(it))
            elif it.error().code() == KafkaError._PARTITION_EOF:
                unread.discard(it.partition())
        return not unread

    try:
        eventually(f"the end of {topic}", is_through)
    finally:
        consumer.close()
    return sorted(records, key=lambda it: it[:2])


def record(it) -> Record:
    return Record(it.partition(), it.offset(), it.timestamp(), it.key(), it.value(), it.headers())
