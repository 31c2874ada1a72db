"""A topic's life: where it is placed, what it keeps, and what its deletion removes."""

import contextlib
import time
from collections import Counter

from harness import segments
from harness.millrace import ProcessCluster
from harness.reader import read_all
from harness.waiting import eventually
from harness.workload import Workload
from harness.writer import Writer

MIB = 1 << 20


def test_replicas_are_spread_over_racks_and_evenly_over_brokers(tmp_path):
    # Neighbouring ids share a rack, so placement that ignored racks would put replicas together.
    racks = dict(enumerate("aabbcc"))
    with contextlib.closing(ProcessCluster(tmp_path, len(racks))) as cluster:
        for n, broker in enumerate(cluster.brokers):
            broker.command.append(f"--rack={racks[n]}")
        cluster.start()
        assert cluster.admin.racks() == racks
        cluster.admin.create_topic("t", 12)
        partitions = cluster.admin.await_in_sync("t")

    for partition in partitions:
        assert sorted(racks[broker] for broker in partition.replicas) == ["a", "b", "c"]
    assert Counter(partition.leader for partition in partitions) == dict.fromkeys(racks, 2)
    assert Counter(n for p in partitions for n in p.replicas) == dict.fromkeys(racks, 6)


def test_retention_by_size_trims_every_replica_and_keeps_the_newest(cluster):
    cluster.admin.create_topic("t", 1, config={"segment.bytes": MIB, "retention.bytes": 2 * MIB})
    writer = Writer(cluster.bootstrap, "t")
    values = [b"%03d" % n * 33_000 for n in range(100)]
    for value in values:
        writer.write(value)
    topic_id = cluster.admin.topic_id("t")

    def trimmed() -> bool:
        for broker in range(3):
            held = bytes_held(cluster.replica(broker, topic_id, 0))
            assert 2 * MIB <= held <= 3 * MIB, f"broker {broker} holds {held} bytes"
        return True

    eventually("old segments to go", trimmed, 120)
    (start,) = cluster.admin.start_offsets("t")
    kept = [(record.offset, record.value) for record in read_all(cluster.bootstrap, "t")[0]]
    assert 20 < len(kept) < 33
    assert kept == list(enumerate(values))[start:]


def bytes_held(replica) -> int:
    total = 0
    for path in segments.files(replica):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def test_retention_by_age_drops_only_what_is_old_and_lasts_through_a_failover(cluster):
    day_ms = 86_400_000
    cluster.admin.create_topic("t", 1, config={"segment.bytes": MIB, "retention.ms": day_ms})
    leader = cluster.admin.await_in_sync("t")[0].leader
    writer = Writer(cluster.bootstrap, "t")
    # No two fit in a segment.
    for age_ms in (3 * day_ms, 2 * day_ms, day_ms // 2, 0):
        writer.write(bytes(600_000), timestamp=int(time.time() * 1000) - age_ms)

    eventually("two records to expire", lambda: cluster.admin.start_offsets("t") == [2], 120)
    cluster.brokers[leader].kill()
    cluster.await_brokers([n for n in range(3) if n != leader])
    eventually("the new leader to agree", lambda: cluster.admin.start_offsets("t") == [2], 120)
    assert [record.offset for record in read_all(cluster.bootstrap, "t")[0]] == [2, 3]


def test_deletion_removes_the_data_even_from_a_broker_that_was_away(cluster):
    for topic in ("doomed", "kept"):
        cluster.admin.create_topic(topic, 3)
        with Workload(cluster.bootstrap, topic, total=3000) as workload:
            workload.finish()
    doomed_id = cluster.admin.topic_id("doomed")
    folders = [data / "logs" / doomed_id for data in cluster.data]
    assert all(folder.is_dir() for folder in folders)

    cluster.brokers[2].kill()
    cluster.await_brokers([0, 1])
    cluster.admin.delete_topic("doomed")
    assert set(cluster.admin.topics()) == {"kept"}
    cluster.brokers[2].start()
    eventually("the folders to go", lambda: not any(folder.exists() for folder in folders))
    cluster.verify_replicas("kept")
    workload.verify_stored()

    cluster.admin.create_topic("doomed", 3)
    assert cluster.admin.topic_id("doomed") != doomed_id
    assert cluster.admin.end_offsets("doomed") == [0, 0, 0]
