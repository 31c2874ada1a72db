"""A consumer that remembers all it has read."""

import time
from collections.abc import Sequence

from confluent_kafka import Consumer, KafkaError, TopicPartition

from harness import clients
from harness.admin import Admin
from harness.history import History, Record


def read_all(bootstrap: str, topic: str, security: dict | None = None) -> History:
    """Everything that the topic holds now."""
    admin = Admin(bootstrap, security)
    reader = Reader(bootstrap, topic, admin.start_offsets(topic), security)
    try:
        reader.read_to(admin.end_offsets(topic))
        return reader.history
    finally:
        reader.close()


def assigned(bootstrap: str, topic: str, starts: Sequence[int], settings: dict) -> Consumer:
    """Reads every partition by assignment, from the given offsets, and commits nothing."""
    # The client demands a group, and with these settings never uses it.
    own = {"group.id": "unused", "enable.auto.commit": False, "check.crcs": True}
    consumer = Consumer(clients.settings(bootstrap, own | settings))
    consumer.assign([TopicPartition(topic, n, at) for n, at in enumerate(starts)])
    return consumer


class Reader:
    def __init__(
        self, bootstrap: str, topic: str, starts: Sequence[int], settings: dict | None = None
    ):
        self.history: dict[int, list[Record]] = {n: [] for n in range(len(starts))}
        self.passing_errors: list[str] = []
        self._positions = list(starts)
        # A log cut below what was read must fail the test, and not be papered over.
        strict = {"auto.offset.reset": "error", **(settings or {})}
        self._consumer = assigned(bootstrap, topic, starts, strict)

    def poll(self, timeout_s: float = 0.05) -> None:
        for message in self._consumer.consume(10_000, timeout_s):
            if error := message.error():
                assert error.code() in _PASSING, f"the consumer was told: {error}"
                self.passing_errors.append(str(error))
                continue
            partition, offset = message.partition(), message.offset()
            self.history[partition].append(Record(offset, message.key(), message.value()))
            self._positions[partition] = offset + 1

    def read_to(self, ends: Sequence[int], timeout_s: float = 120) -> None:
        deadline = time.monotonic() + timeout_s
        while any(at < end for at, end in zip(self._positions, ends, strict=True)):
            assert time.monotonic() < deadline, f"stuck at {self._positions}, short of {ends}"
            self.poll()

    def close(self) -> None:
        self._consumer.close()


# The client's own news of a broker that it cannot reach, and will try again.
_PASSING = {KafkaError._TRANSPORT, KafkaError._RESOLVE, KafkaError._ALL_BROKERS_DOWN}
