"""A topic's records with all their fields, to compare two clusters by."""

from typing import NamedTuple

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from harness import clients
from harness.admin import Admin
from harness.waiting import eventually


class Record(NamedTuple):
    partition: int
    offset: int
    timestamp: tuple[int, int]
    key: bytes | None
    value: bytes | None
    headers: list | None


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
