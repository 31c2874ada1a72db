"""Records that only the bucket has behave as those on a volume do."""

import contextlib
import time
from pathlib import Path

from confluent_kafka import KafkaException, Producer

from harness import clients, contents, volumes
from harness.metrics import Page
from harness.millrace import ProcessCluster
from harness.mirror import Mirror, await_same_ends
from harness.object_storage import (
    COUNT,
    EARLIEST,
    EARLIEST_LOCAL,
    EVICTING,
    LATEST,
    LATEST_TIERED,
    MAX_TIMESTAMP,
    MIB,
    SEGMENT_COUNT,
    values,
)
from harness.process import kill_together
from harness.reader import Reader, assigned
from harness.waiting import eventually
from harness.writer import Writer

DAY_MS = 86_400_000


def write_at(cluster, topic: str, timestamps: list[int]) -> None:
    writer = Writer(cluster.bootstrap, topic, {"linger.ms": 5, "batch.num.messages": 100})
    records = zip(values(len(timestamps)), timestamps, strict=True)
    offsets = writer.attempt({"value": it, "timestamp": at, "partition": 0} for it, at in records)
    assert offsets == list(range(len(timestamps)))


def first_error(cluster, topic: str, offset: int) -> str:
    consumer = assigned(cluster.bootstrap, topic, [offset], {"auto.offset.reset": "error"})
    try:
        return consumer.poll(60).error().str()
    finally:
        consumer.close()


def test_evicted_records_are_read_and_searched_through_a_failover_and_a_crash(site):
    cluster = site.started(size=3)
    cluster.admin.create_topic("t", 1, 3, EVICTING)
    first = time.time_ns() // 10**6 - DAY_MS
    timestamps = [first + 10 * offset for offset in range(COUNT)]
    timestamps[2_345] = first + DAY_MS // 2
    write_at(cluster, "t", timestamps)
    cluster.await_evicted("t")
    assert cluster.admin.config("t")["remote.storage.enable"] == "true"
    assert cluster.await_backup()["historyBytes"] > 3 * MIB

    def verify() -> None:
        records = contents.read(cluster.bootstrap, "t")
        assert [it.offset for it in records] == list(range(COUNT))
        assert [it.value for it in records] == values()
        assert [it.timestamp[1] for it in records] == timestamps
        expected = {EARLIEST: 0, LATEST: COUNT, MAX_TIMESTAMP: 2_345, 0: 0, first + DAY_MS: -1}
        expected |= {timestamps[1_234]: 1_234, timestamps[1_234] + 1: 1_235, timestamps[-1]: 2_345}
        for timestamp, offset in expected.items():
            found = eventually("an offset", lambda at=timestamp: [cluster.list_offset("t", at)])
            assert found == [offset], timestamp

    verify()
    local_start = cluster.list_offset("t", EARLIEST_LOCAL)
    assert (
        COUNT - SEGMENT_COUNT <= local_start <= cluster.list_offset("t", LATEST_TIERED) + 1 <= COUNT
    )

    leader = cluster.brokers[cluster.admin.partitions("t")[0].leader]
    leader.kill()
    assert cluster.values("t") == values()
    leader.start()
    cluster.admin.await_in_sync("t")
    kill_together(cluster.processes)
    cluster.start()
    verify()


def test_read_committed_skips_the_aborted_transactions_in_the_bucket(site):
    cluster = site.started()
    cluster.admin.create_topic("t", 1, 1, {"segment.bytes": MIB, "local.retention.ms": 1})
    producers = {
        name: Producer(clients.settings(cluster.bootstrap, {"transactional.id": name}))
        for name in ("short", "long")
    }
    sent, committed = [], []

    def send(name: str, batch: list[bytes]) -> None:
        for value in batch:
            producers[name].produce("t", value, partition=0)
        assert producers[name].flush(60) == 0
        sent.extend(batch)

    def write_short_transactions(numbers: range) -> None:
        for number in numbers:
            batch = [b"%d-" % number + value for value in values(300)]
            producers["short"].begin_transaction()
            send("short", batch)
            if number % 3:
                producers["short"].commit_transaction(60)
                committed.extend(batch)
            else:
                producers["short"].abort_transaction(60)

    for producer in producers.values():
        producer.init_transactions(60)
    write_short_transactions(range(6))
    producers["long"].begin_transaction()
    send("long", [b"aborted much later"])
    write_short_transactions(range(6, 12))
    producers["long"].abort_transaction(60)
    write_short_transactions(range(12, 18))
    cluster.await_evicted("t", len(sent))
    assert cluster.values("t") == committed
    assert cluster.values("t", "read_uncommitted") == sent

    cluster.brokers[0].kill()
    cluster.brokers[0].start()
    assert cluster.values("t") == committed


def test_deleted_records_and_topics_stay_deleted_in_a_restored_cluster(site):
    cluster = site.started()
    for topic in ("truncated", "by-size", "by-age", "deleted"):
        cluster.fill(topic)
    for topic in ("truncated", "by-size", "by-age", "deleted"):
        cluster.await_evicted(topic)
    # Retention deletes whole remote segments, so this topic needs a second one.
    cluster.append("by-size", range(COUNT, 2 * COUNT))
    cluster.await_evicted("by-size", 2 * COUNT - SEGMENT_COUNT)

    cluster.admin.delete_records("truncated", 1_234)
    assert "out of range" in first_error(cluster, "truncated", 1_233)
    cluster.admin.set_config("by-size", "retention.bytes", 2 * MIB)
    cluster.admin.set_config("by-age", "retention.ms", 1)
    deleted = site.bucket / "topics" / cluster.admin.topic_id("deleted")
    assert list(deleted.rglob("*.segment"))
    cluster.admin.delete_topic("deleted")
    cluster.admin.create_topic("deleted", 1, 1)
    eventually("retention by age", lambda: cluster.admin.start_offsets("by-age") == [COUNT])
    eventually("retention by size", lambda: cluster.admin.start_offsets("by-size")[0] > 3_000)
    cluster.admin.set_config("by-size", "retention.bytes", -1)
    cluster.await_backup()
    (start,) = cluster.admin.start_offsets("by-size")
    assert (2 * COUNT - start) * 1_020 >= 2 * MIB

    def verify(cluster) -> None:
        assert cluster.values("truncated") == values()[1_234:]
        assert cluster.values("by-size") == values(2 * COUNT)[start:]
        assert (cluster.values("by-age"), cluster.admin.end_offsets("by-age")) == ([], [COUNT])
        assert (cluster.values("deleted"), cluster.admin.end_offsets("deleted")) == ([], [0])

    verify(cluster)
    # A coordinator looks for deleted topics when it starts, and then only every five minutes.
    cluster.declare(site.url)
    eventually("the objects to go", lambda: not any(map(Path.is_file, deleted.rglob("*"))))
    cluster.await_backup()
    cluster.destroy()
    verify(site.restored())


def test_a_damaged_remote_segment_is_reported_and_never_skipped(site):
    cluster = site.started()
    cluster.fill("t")
    cluster.await_evicted("t")
    path = min(site.bucket.rglob("*.segment"))
    intact = path.read_bytes()
    path.write_bytes(intact.replace(b"xxxx", b"xxxy", 1))

    with contextlib.closing(Reader(cluster.bootstrap, "t", [0])) as reader:
        problem = eventually("the report", lambda: reader.poll() or cluster.problems())
        assert path.name in problem["ObjectDamaged"]["message"]
        assert reader.history[0] == []
        path.write_bytes(intact)
        reader.read_to([COUNT])
        assert [record.value for record in reader.history[0]] == values()


def test_a_volume_takes_more_records_than_it_has_space_for(site):
    cluster = site.unstarted()
    volume = site.enter_context(volumes.tmpfs(cluster.data[0], 64))
    cluster.start()
    cluster.fill("t", {"segment.bytes": 4 * MIB}, 30_000)
    cluster.await_backup()
    assert cluster.local_starts("t") == [0]

    for first in range(30_000, 75_000, 15_000):
        cluster.append("t", range(first, first + 15_000))
        eventually("free space", lambda: volume.free_bytes() >= 0.29 * 64 * MIB)
    # The volume is a cache, so it keeps what fits.
    assert volume.free_bytes() < 40 * MIB
    assert cluster.values("t") == values(75_000)
    page, memory = Page(cluster.metrics[1]), "millrace_broker_memory_{}_bytes"
    used, budget = (page.value(memory.format(it), part="downloads") for it in ("used", "budget"))
    assert 0 < used <= budget


def test_a_topic_cannot_become_compacted_while_it_has_evicted_records(site):
    cluster = site.started()
    cluster.fill("t")
    cluster.await_evicted("t")

    def is_rejected() -> bool:
        try:
            cluster.admin.set_config("t", "cleanup.policy", "compact")
        except KafkaException as error:
            return "left their oldest records to the bucket" in str(error)
        # Brokers report their evictions about once a second.
        cluster.admin.set_config("t", "cleanup.policy", "delete")
        return False

    eventually("the rejection", is_rejected)
    cluster.admin.delete_records("t", COUNT)
    eventually("the change", lambda: not is_rejected())


def test_a_mirror_finds_deleted_keys_among_the_records_that_it_has_evicted(site, tmp_path):
    cluster = site.started(settings={"log.local.retention.bytes": 1})
    (tmp_path / "source").mkdir()
    source = site.enter_context(contextlib.closing(ProcessCluster(tmp_path / "source", 1)))
    source.start()
    source.admin.create_topic("t", 1, 1, {"segment.bytes": MIB})
    contents.write(source.bootstrap, "t", [b"gone", *values()])
    mirror = Mirror(cluster, source.bootstrap, tmp_path)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "t")
    cluster.await_evicted("t", 1)
    mirror.pause()

    eager = {"segment.ms": 100, "min.cleanable.dirty.ratio": 0, "delete.retention.ms": 0}
    for key, value in (eager | {"cleanup.policy": "compact"}).items():
        source.admin.set_config("t", key, value)
    Writer(source.bootstrap, "t").attempt([{"key": "go", "value": None}])
    contents.write(source.bootstrap, "t", [b"last"])

    def keys(bootstrap: str) -> dict[bytes, bool]:
        return {record.key: bool(record.value) for record in contents.read(bootstrap, "t")}

    eventually("the source to drop its tombstone", lambda: b"go" not in keys(source.bootstrap))
    assert mirror.promote() == []
    assert keys(cluster.bootstrap) == {b"go": False, b"00": True, b"la": True}
