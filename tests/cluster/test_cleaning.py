"""Retention, DeleteRecords and compaction, through crashes and changes of leader."""

import shutil
import time

from confluent_kafka import Producer

from harness import clients, segments
from harness.reader import read_all
from harness.waiting import eventually
from harness.writer import Writer

MIB = 1 << 20
COMPACTED = {
    "cleanup.policy": "compact",
    "segment.ms": 200,
    "min.cleanable.dirty.ratio": 0,
    "delete.retention.ms": 0,
}


def stored_bytes(cluster, broker: int, topic: str) -> int:
    return segments.size(cluster.replica(broker, cluster.admin.topic_id(topic), 0))


def await_leader(cluster, topic: str, broker: int) -> None:
    admin = cluster.admin_of(broker)
    eventually(f"{broker} to lead", lambda: admin.partitions(topic)[0].leader == broker)


def test_retention_by_size_and_then_by_age_reaches_every_replica(cluster):
    config = {"segment.bytes": MIB, "retention.bytes": 2 * MIB}
    cluster.admin.create_topic("t", 1, config=config)
    writer = Writer(cluster.bootstrap, "t")
    for _ in range(20):
        writer.write(bytes(400_000))
    for broker in range(3):
        eventually("it to shrink", lambda b=broker: stored_bytes(cluster, b, "t") < 3 * MIB)
    assert [record.offset for record in read_all(cluster.bootstrap, "t")[0]] == [*range(14, 20)]

    cluster.admin.set_config("t", "retention.ms", 1)
    for broker in range(3):
        eventually("it to empty", lambda b=broker: stored_bytes(cluster, b, "t") == 0)
    assert cluster.admin.start_offsets("t") == [20]
    assert writer.write(b"next") == 20


def test_retention_by_size_trims_every_replica_and_keeps_the_newest(cluster):
    cluster.admin.create_topic("t", 1, config={"segment.bytes": MIB, "retention.bytes": 2 * MIB})
    writer = Writer(cluster.bootstrap, "t")
    values = [b"%03d" % n * 33_000 for n in range(100)]
    for value in values:
        writer.write(value)

    def trimmed() -> bool:
        for broker in range(3):
            held = stored_bytes(cluster, broker, "t")
            assert 2 * MIB <= held <= 3 * MIB, f"broker {broker} holds {held} bytes"
        return True

    eventually("old segments to go", trimmed, 120)
    (start,) = cluster.admin.start_offsets("t")
    kept = [(record.offset, record.value) for record in read_all(cluster.bootstrap, "t")[0]]
    assert 20 < len(kept) < 33
    assert kept == list(enumerate(values))[start:]


def test_retention_by_age_drops_only_what_is_old_and_lasts_through_a_failover(cluster):
    day_ms, minute_ms = 86_400_000, 60_000
    # A longer retention would keep every segment for five minutes after its last append.
    cluster.admin.create_topic("t", 1, config={"segment.bytes": MIB, "retention.ms": 1000})
    leader = cluster.admin.await_in_sync("t")[0].leader
    writer = Writer(cluster.bootstrap, "t")
    # No two fit in a segment. The last two are stamped ahead, so that they stay young.
    for age_ms in (3 * day_ms, 2 * day_ms, -20 * minute_ms, -30 * minute_ms):
        writer.write(bytes(600_000), timestamp=int(time.time() * 1000) - age_ms)

    eventually("two records to expire", lambda: cluster.admin.start_offsets("t") == [2], 120)
    cluster.brokers[leader].kill()
    cluster.await_brokers([n for n in range(3) if n != leader])
    eventually("the new leader to agree", lambda: cluster.admin.start_offsets("t") == [2], 120)
    assert [record.offset for record in read_all(cluster.bootstrap, "t")[0]] == [2, 3]


def test_deleted_records_stay_deleted_under_every_leader(cluster):
    cluster.admin.create_topic("t", 1)
    first, second, _ = cluster.admin.await_in_sync("t")[0].replicas
    writer = Writer(cluster.bootstrap, "t")
    for number in range(5):
        writer.write(b"%d" % number)
    cluster.admin.delete_records("t", 3)

    cluster.brokers[first].kill()
    shutil.rmtree(cluster.data[first])
    await_leader(cluster, "t", second)
    assert [record.value for record in read_all(cluster.bootstrap, "t")[0]] == [b"3", b"4"]
    cluster.brokers[first].start()
    await_leader(cluster, "t", first)
    assert [record.value for record in read_all(cluster.bootstrap, "t")[0]] == [b"3", b"4"]


def test_a_broker_that_missed_a_tombstone_does_not_bring_the_value_back(cluster):
    cluster.admin.create_topic("t", 1, config=COMPACTED)
    away, stand_in, _ = cluster.admin.await_in_sync("t")[0].replicas
    writer = Writer(cluster.bootstrap, "t")

    def held() -> list[tuple]:
        return [(record.key, record.value) for record in read_all(cluster.bootstrap, "t")[0]]

    writer.write(b"old", key=b"gone")
    cluster.brokers[away].kill()
    await_leader(cluster, "t", stand_in)
    writer.write(None, key=b"gone")
    # Two passes, of which the second would drop the tombstone if every replica were there.
    for value in (b"1", b"2"):
        writer.write(value, key=b"kept")
        eventually("a pass", lambda v=value: held() == [(b"gone", None), (b"kept", v)])

    cluster.brokers[away].start()
    await_leader(cluster, "t", away)
    eventually("the tombstone to go", lambda: held() == [(b"kept", b"2")])


def test_compaction_keeps_each_last_value_while_brokers_are_killed(cluster):
    cluster.admin.create_topic("t", 1, config=COMPACTED)
    failures, expected = [], {}
    settings = {"enable.idempotence": True, "on_delivery": lambda error, _: failures.append(error)}
    producer = Producer(clients.settings(cluster.bootstrap, settings))
    for victim in [0, 1, 2, None]:
        for number in range(30_000):
            key = b"%d" % (number * 7919 % 5003)
            expected[key] = None if number % 11 == 0 else b"%r %d" % (victim, number) * 10
            producer.produce("t", expected[key], key)
        if victim is not None:
            eventually("a rewrite", lambda v=victim: list(cluster.data[v].rglob("*.*.log")))
            cluster.brokers[victim].kill()
            cluster.brokers[victim].start()
        assert producer.flush(120) == 0
        cluster.admin.await_in_sync("t")
    # A consumer cannot tell that a log which ends in emptied batches has been read to its end.
    expected[b"last"] = b"one"
    producer.produce("t", b"one", b"last")
    assert (producer.flush(120), set(failures)) == (0, {None})

    survivors = sorted((key, value) for key, value in expected.items() if value is not None)

    def held() -> list[tuple]:
        records = read_all(cluster.bootstrap, "t")[0]
        return sorted(((r.key, r.value) for r in records), key=lambda pair: pair[0])

    eventually("only the last values", lambda: held() == survivors)
    # Each replica drops its tombstones in a pass of its own, and none does once a broker is away.
    replicas = [cluster.replica(n, cluster.admin.topic_id("t"), 0) for n in range(3)]
    eventually(
        "every replica to hold only those",
        lambda: set(map(segments.record_count, replicas)) == {len(survivors)},
    )
    leader = cluster.admin.partitions("t")[0].leader
    cluster.brokers[leader].kill()
    eventually("the same from another replica", lambda: held() == survivors)
