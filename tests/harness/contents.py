"""A topic's records with all their fields, to compare two clusters by."""

from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, KafkaError

from harness.admin import Admin
from harness.reader import assigned
from harness.waiting import eventually
from harness.writer import Writer


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: tuple[int, int]
    key: bytes | None
    value: bytes | None
    headers: list | None


def write(bootstrap: str, topic: str, values, partition: int = 0, **settings) -> list:
    """Returns each one's offset, or its error."""
    writer = Writer(bootstrap, topic, {"linger.ms": 5, **settings})
    return writer.attempt({"key": it[:2], "value": it, "partition": partition} for it in values)


def read(bootstrap: str, topic: str, isolation: str = "read_committed", **settings) -> list[Record]:
    """All that there is, in order."""
    unread = set(range(len(Admin(bootstrap, settings).partitions(topic))))
    settings |= {
        "isolation.level": isolation,
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 20,
    }
    consumer, records = assigned(bootstrap, topic, [OFFSET_BEGINNING] * len(unread), settings), []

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
