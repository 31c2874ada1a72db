"""A topic that is written once: old segments to corrupt, to expire and to read as a backlog."""

import contextlib
from pathlib import Path

from harness import segments
from harness.faults.cluster import BROKERS, NetworkedCluster, host
from harness.history import Record
from harness.reader import Reader
from harness.writer import Writer

TOPIC = "archive"
PARTITIONS = 3
RECORDS, BATCH_RECORDS, VALUE_BYTES = 256, 4, 16 << 10
# Only a wrong clock could make a day pass.
CONFIG = {"segment.bytes": 1 << 20, "retention.ms": 86_400_000}


def _record(partition: int, offset: int) -> Record:
    key = b"%d %05d" % (partition, offset)
    return Record(offset, key, (key + b" ") * (VALUE_BYTES // 8))


class Archive:
    def __init__(self, cluster: NetworkedCluster):
        self._cluster = cluster
        cluster.admin.create_topic(TOPIC, PARTITIONS, config=CONFIG)
        cluster.await_whole()
        self._topic_id = cluster.admin.topic_id(TOPIC)
        settings = {"enable.idempotence": True, "batch.num.messages": BATCH_RECORDS, "linger.ms": 5}
        writer = Writer(cluster.bootstrap, TOPIC, settings)
        for partition in range(PARTITIONS):
            records = (_record(partition, offset) for offset in range(RECORDS))
            writer.attempt({"partition": partition, "key": k, "value": v} for _, k, v in records)
        self.verify_read(BROKERS[0])

    def replica(self, broker: int, partition: int) -> Path:
        return self._cluster.replica(broker, self._topic_id, partition)

    def verify_replicas(self) -> None:
        for partition in range(PARTITIONS):
            segments.verify_identical([self.replica(n, partition) for n in BROKERS], RECORDS)

    def verify_read(self, broker: int, starts: list[int] | None = None) -> None:
        """A consumer in the broker's rack is given every record from these offsets on."""
        starts = starts or [0] * PARTITIONS
        with contextlib.closing(self.reader(broker, starts)) as reader:
            reader.read_to([RECORDS] * PARTITIONS)
        self.verify_history(reader, starts)

    def reader(self, broker: int, starts: list[int], settings: dict | None = None) -> Reader:
        settings = {"client.rack": host(broker), **(settings or {})}
        return Reader(self._cluster.bootstrap, TOPIC, starts, settings)

    @staticmethod
    def verify_history(reader: Reader, starts: list[int]) -> None:
        for partition, start in enumerate(starts):
            expected = [_record(partition, offset) for offset in range(start, RECORDS)]
            offsets = [record.offset for record in reader.history[partition]]
            assert reader.history[partition] == expected, f"{TOPIC}/{partition} reads as {offsets}"
