"""Follows docs/tasks/migrating.md with a live application, and kills a broker on each side."""

import contextlib
from collections import Counter

import pytest

from harness import segments
from harness.admin import Admin
from harness.contents import read, write
from harness.kafka import KafkaCluster
from harness.millrace import ProcessCluster
from harness.mirror import Mirror
from harness.waiting import eventually
from interop.shop import GROUP, PARTITIONS, TOPICS, Shop

SETTINGS = {"group.initial.rebalance.delay.ms": 0}
KAFKA_SETTINGS = SETTINGS | {
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 5000,
    "log.cleaner.backoff.ms": 200,
    "log.cleaner.dedupe.buffer.size": 1 << 22,
    "min.insync.replicas": 2,
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
}
COMPACTED = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0}
PRODUCER_ID = slice(43, 51)


@pytest.fixture
def kafka(tmp_path):
    with contextlib.closing(KafkaCluster(tmp_path, settings=KAFKA_SETTINGS)) as kafka:
        kafka.start()
        yield kafka


@pytest.fixture
def millrace(tmp_path):
    with contextlib.closing(ProcessCluster(tmp_path, settings=SETTINGS)) as millrace:
        millrace.start()
        yield millrace


def prepare(kafka: KafkaCluster, admin: Admin) -> None:
    """Leaves a start above zero, and gaps that Kafka's own cleaner has made."""
    for topic in TOPICS:
        admin.create_topic(topic, PARTITIONS, config=COMPACTED if topic == "prices" else None)
        admin.await_in_sync(topic)
    idempotent = {"enable.idempotence": True}
    write(kafka.bootstrap, "orders", [f"old {n}" for n in range(100)], **idempotent)
    admin.delete_records("orders", 37)

    def has_gaps() -> bool:
        write(kafka.bootstrap, "prices", ["p1 a", "p2 b", "p1 c"], **idempotent)
        return read(kafka.bootstrap, "prices")[0].offset > 0

    eventually("Kafka to compact", has_gaps)
    # From here on neither side compacts, so that they can be compared offset by offset.
    admin.set_config("prices", "min.compaction.lag.ms", 3_600_000)
    admin.set_config("prices", "segment.ms", 3_600_000)


def await_writes(shop: Shop) -> None:
    before = shop.progress()
    eventually(
        "writes", lambda: all(a > b + 30 for a, b in zip(shop.progress(), before, strict=True)), 120
    )


def own_values(log) -> list[bytes]:
    """Returns the values that the shop has written."""
    return [it.value for it in log if it.value[:1].isdigit()]


def test_an_application_moves_from_kafka_with_every_offset_kept(kafka, millrace, tmp_path):
    old, new = Admin(kafka.bootstrap), millrace.admin
    prepare(kafka, old)
    mirror = Mirror(millrace, kafka.bootstrap, tmp_path)
    with contextlib.closing(Shop()) as shop:
        shop.start(kafka.bootstrap)
        await_writes(shop)
        mirror.apply()
        mirror.await_status(topics=3, groups=1, problems=[])

        # Each leads a partition of every topic, and ours also looks after the mirror.
        for broker, admin, node in ((kafka.brokers[1], old, 1), (millrace.brokers[0], new, 0)):
            assert all(node in [it.leader for it in admin.partitions(topic)] for topic in TOPICS)
            broker.kill()
            eventually("its loss", lambda a=admin, n=node: n not in a.brokers())
            await_writes(shop)
            mirror.await_status(problems=[])
        millrace.brokers[0].start()

        # The group is behind when it moves.
        shop.stop_reading()
        await_writes(shop)
        shop.stop_writing()
        assert mirror.promote() == []
        handled_there = len(shop.handled)

        for topic in TOPICS:
            for isolation in ("read_committed", "read_uncommitted"):
                assert read(millrace.bootstrap, topic, isolation) == read(
                    kafka.bootstrap, topic, isolation
                )
            assert new.start_offsets(topic) == old.start_offsets(topic)
            assert new.end_offsets(topic) == old.end_offsets(topic)
            assert new.group_offsets(GROUP, topic) == old.group_offsets(GROUP, topic)
        assert new.start_offsets("orders")[0] == 37
        assert new.config("prices")["cleanup.policy"] == "compact"
        # After the kill, Kafka itself may have stored a batch again under a new producer epoch.
        repeated = {
            topic: Counter(own_values(read(kafka.bootstrap, topic))) - Counter(shop.written[topic])
            for topic in TOPICS
        }
        assert all(set(repeated[topic]) <= set(shop.written[topic]) for topic in TOPICS)
        kafka.close()

        shop.start(millrace.bootstrap)
        await_writes(shop)
        shop.stop_writing()
        logs = {topic: read(millrace.bootstrap, topic) for topic in TOPICS}
        eventually("the group", lambda: len(shop.handled) >= sum(map(len, logs.values())))
        shop.stop_reading()

    assert 0 < handled_there < len(shop.handled)
    for topic, log in logs.items():
        handled = [it for name, it in shop.handled if name == topic]
        assert sorted(handled, key=lambda it: it.partition) == log
        assert Counter(own_values(log)) == Counter(shop.written[topic]) + repeated[topic]
    assert len(read(millrace.bootstrap, "payments", "read_uncommitted")) > len(logs["payments"])

    new.await_in_sync("orders")
    theirs = segments.batches(kafka.folder / "kafka-0" / "orders-1")
    for broker in range(3):
        stored = segments.batches(millrace.replica(broker, new.topic_id("orders"), 1))
        copied, own = stored[: len(theirs)], stored[len(theirs) :]
        assert [it.data[51:] for it in copied] == [it.data[51:] for it in theirs]
        assert [it.codec for it in copied] == [it.codec for it in theirs]
        assert {it.codec for it in copied} == set(segments.CODECS)
        producers = [{it.data[PRODUCER_ID] for it in batches} for batches in (theirs, copied, own)]
        assert all(producers)
        assert len(set().union(*producers)) == sum(map(len, producers))
