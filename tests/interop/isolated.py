"""A reader of a topic that is written in transactions, whose markers take up offsets."""

import pytest
from confluent_kafka import Consumer, KafkaError, TopicPartition

from harness import clients
from harness.waiting import eventually
from interop.stage import Stage

COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"

Texts = list[tuple[str, str]]


class IsolatedReader:
    """Fetches from the moment that it is made, whether or not it is asked."""

    def __init__(self, stage: Stage, topic: str, isolation: str):
        self._admin, self._topic = stage.admin, topic
        partitions = range(len(stage.admin.partitions(topic)))
        self._records: list[Texts] = [[] for _ in partitions]
        self._ends = [0 for _ in partitions]
        overrides = {
            "group.id": "unused",
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "check.crcs": True,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 100,
            "isolation.level": isolation,
        }
        self._consumer = Consumer(clients.settings(stage.bootstrap, overrides))
        stage.callback(self._consumer.close)
        self._consumer.assign([TopicPartition(topic, n, 0) for n in partitions])

    def so_far(self) -> Texts:
        """Keys and values, one partition after another. A tombstone's value is empty."""
        for message in self._consumer.consume(100_000, 0):
            error, partition = message.error(), message.partition()
            if not error:
                value = message.value() or b""
                self._records[partition].append((message.key().decode(), value.decode()))
            elif error.code() == KafkaError._PARTITION_EOF:
                self._ends[partition] = message.offset()
            elif error.code() not in (KafkaError._TRANSPORT, KafkaError._ALL_BROKERS_DOWN):
                pytest.fail(f"the reader of {self._topic} was told: {error}")
        return [record for records in self._records for record in records]

    def to_end(self) -> Texts:
        """Up to the high watermarks, so a transaction that is left open fails the test."""
        ends = self._admin.end_offsets(self._topic)

        def arrived() -> bool:
            self.so_far()
            assert all(at >= end for at, end in zip(self._ends, ends, strict=True)), self._ends
            return True

        eventually(f"the offsets {ends} of {self._topic}", arrived)
        return self.so_far()
