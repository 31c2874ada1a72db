"""Corruption costs only the records that no replica has a sound copy of, and that is reported."""

import contextlib
import os
import resource
import struct
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients, contents, segments
from harness.commands import Commands
from harness.metrics import Page
from harness.millrace import ProcessCluster
from harness.process import kill_together
from harness.reader import assigned
from harness.waiting import eventually, throughout

CORRUPT = "millrace_broker_corrupt_ranges"
REPAIRED = "millrace_broker_repaired_ranges_total"
SCRUBBED = "millrace_broker_scrubbed_bytes_total"
SCRUB_RATE = "log.scrub.bytes.per.second"
MIB = 1 << 20
# Positions in a batch.
OFFSET, LENGTH, EPOCH, RECORDS = 7, 10, 15, 70


@pytest.fixture
def started(tmp_path):
    """Starts a cluster of some size. Its `metrics` are the addresses of the brokers' pages."""
    with contextlib.ExitStack() as cleanup:

        def start(size: int, settings: dict | None = None) -> ProcessCluster:
            cluster = ProcessCluster(tmp_path, size, settings)
            cleanup.callback(cluster.close)
            cluster.metrics = cluster.serve_metrics()[1:]
            cluster.start()
            return cluster

        yield start


def fill(cluster, count: int, size: int = 200, **config) -> tuple[list[bytes], list[Path]]:
    """Writes the topic "t" on all brokers. Returns its values, and each broker's log directory."""
    brokers = range(len(cluster.brokers))
    cluster.admin.create_topic("t", 1, len(brokers), {"segment.bytes": MIB, **config})
    cluster.admin.await_in_sync("t")
    written = [f"{n:08}".encode().ljust(size, b"x") for n in range(count)]
    settings = {"batch.num.messages": 100, "enable.idempotence": True}
    assert contents.write(cluster.bootstrap, "t", written, **settings) == list(range(count))
    topic_id = cluster.admin.topic_id("t")
    return written, [cluster.replica(broker, topic_id, 0) for broker in brokers]


def values(cluster, isolation: str = "read_committed") -> list[bytes]:
    return [record.value for record in contents.read(cluster.bootstrap, "t", isolation)]


def flip(path: Path, position: int) -> None:
    with path.open("r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


def corrupt(replica: Path, offset: int, at: int = RECORDS) -> range:
    """Flips a bit of the batch that holds an offset, and returns that batch's offsets."""
    path = [it for it in segments.files(replica) if int(it.name[:20]) <= offset][-1]
    position = 0
    for batch in segments.batches_of(path):
        if batch.end_offset > offset:
            flip(path, position + at)
            return range(batch.first_offset, batch.end_offset)
        position += len(batch.data)
    raise AssertionError(f"{replica} lacks offset {offset}")


def lost_ranges(cluster) -> list[range]:
    certain = [loss for loss in cluster.status()["losses"] if loss["certain"]]
    ranges = [it for loss in certain for it in loss["ranges"]]
    return [range(it["firstOffset"], it["lastOffset"] + 1) for it in ranges]


@contextlib.contextmanager
def stopped(cluster, *brokers: int):
    for broker in brokers:
        cluster.brokers[broker].terminate()
    yield
    for broker in brokers:
        cluster.brokers[broker].start()
    cluster.await_brokers(range(len(cluster.brokers)))


def test_one_flipped_bit_of_a_single_replica_costs_one_batch_and_is_reported_once(started):
    cluster = started(1)
    written, (replica,) = fill(cluster, 20_000)
    with stopped(cluster, 0):
        lost = [corrupt(replica, 7_000, LENGTH), corrupt(replica, 19_999)]
    kept = [value for n, value in enumerate(written) if not any(n in it for it in lost)]
    assert values(cluster) == kept
    assert lost_ranges(cluster) == lost

    acknowledge = Commands(f"--coordinator={cluster.coordinator_address}")
    acknowledge("cluster acknowledge-loss", *(loss["id"] for loss in cluster.status()["losses"]))
    with stopped(cluster, 0):
        pass
    assert contents.write(cluster.bootstrap, "t", [b"later"]) == [20_000]
    assert (values(cluster), lost_ranges(cluster)) == ([*kept, b"later"], [])


def test_segments_whose_salvage_was_interrupted_repair_their_own_log(started):
    cluster = started(1)
    written, (replica,) = fill(cluster, 20_000)
    with stopped(cluster, 0):
        for path in segments.files(replica)[-2:]:
            path.rename(path.with_suffix(".salvage"))
    assert (values(cluster), lost_ranges(cluster)) == (written, [])


def test_the_scrubber_has_different_ranges_on_all_replicas_repaired_without_a_reader(started):
    cluster = started(3, {SCRUB_RATE: 256 * MIB})
    written, replicas = fill(cluster, 15_000)
    before = cluster.admin.partitions("t")
    for broker, offset, at in [(0, 10, OFFSET), (1, 3_000, EPOCH), (2, 14_000, RECORDS)]:
        corrupt(replicas[broker], offset, at)
    os.truncate(segments.files(replicas[0])[1], 1000)
    segments.files(replicas[1])[2].unlink()

    for address, count in zip(cluster.metrics, (2, 1, 1), strict=True):
        eventually("the repairs", lambda a=address, n=count: Page(a).value(REPAIRED) == n)
    eventually("identical replicas", lambda: cluster.verify_replicas("t"))
    assert Page(*cluster.metrics).total(CORRUPT) == 0
    assert (values(cluster), lost_ranges(cluster)) == (written, [])
    assert cluster.admin.partitions("t") == before


def test_readers_wait_for_the_absent_replica_that_has_the_only_sound_copy(started):
    cluster = started(3)
    written, replicas = fill(cluster, 2_000)
    cluster.brokers[2].terminate()
    cluster.await_brokers([0, 1])
    later = [b"later"] * 10
    assert contents.write(cluster.bootstrap, "t", later) == list(range(2_000, 2_010))
    for broker in (0, 1):
        cluster.brokers[broker].terminate()
    gap, _ = (corrupt(replica, 1_000) for replica in replicas[:2])
    for broker in (0, 1):
        cluster.brokers[broker].start()
    cluster.await_brokers([0, 1])

    def read_from(offset: int) -> tuple[Consumer, list[int]]:
        return assigned(cluster.bootstrap, "t", [offset], {"fetch.error.backoff.ms": 50}), []

    def has_read(reader: tuple[Consumer, list[int]], offsets: range) -> bool:
        consumer, seen = reader
        seen.extend(it.offset() for it in consumer.consume(5_000, 0.1) if not it.error())
        return seen == list(offsets)

    first, second = read_from(0), read_from(gap.stop)
    eventually("the records before the range", lambda: has_read(first, range(gap.start)))
    eventually("the records after it", lambda: has_read(second, range(gap.stop, 2_010)))
    assert contents.write(cluster.bootstrap, "t", [b"meanwhile"]) == [2_010]
    throughout("nothing is skipped", lambda: has_read(first, range(gap.start)), 2)
    assert Page(*cluster.metrics[:2]).total(CORRUPT) == 2
    assert lost_ranges(cluster) == []

    cluster.brokers[2].start()
    eventually("all records", lambda: has_read(first, range(2_011)))
    cluster.admin.await_in_sync("t")
    assert (values(cluster), lost_ranges(cluster)) == ([*written, *later, b"meanwhile"], [])
    for consumer, _ in (first, second):
        consumer.close()


def test_corruption_after_the_checkpoint_on_all_replicas_is_no_torn_write(started):
    cluster = started(3)
    written, replicas = fill(cluster, 2_000, **{"flush.messages": 1})
    kill_together(cluster.brokers)
    for broker, offset, at in [(0, 300, RECORDS), (1, 900, LENGTH), (2, 1_500, OFFSET)]:
        corrupt(replicas[broker], offset, at)
    for broker in cluster.brokers:
        broker.start()
    cluster.admin.await_in_sync("t")
    assert (values(cluster), lost_ranges(cluster)) == (written, [])
    eventually("identical replicas", lambda: cluster.verify_replicas("t"))


def test_a_failed_log_stays_until_the_corrupt_leader_has_been_repaired_from_it(started):
    cluster = started(2)
    written, replicas = fill(cluster, 2_000, **{"min.insync.replicas": 1})
    (partition,) = cluster.admin.partitions("t")
    leader, follower = partition.leader, 1 - partition.leader
    with stopped(cluster, follower):
        # It no longer holds what it promised at its shutdown, so it fails.
        (segment,) = segments.files(replicas[follower])
        os.truncate(segment, segment.stat().st_size - 10)
        (replicas[follower] / "checkpoint").unlink()
        corrupt(replicas[leader], 500)
        # The leader's newest records are in its memory too, until others take their place.
        cluster.admin.create_topic_on("other", [[leader]])
        contents.write(cluster.bootstrap, "other", [b"x" * 100_000] * 100)

    eventually("the rebuild", lambda: "the failed replica" in cluster.brokers[follower].output())
    eventually("identical replicas", lambda: cluster.verify_replicas("t"))
    assert (values(cluster), lost_ranges(cluster)) == (written, [])
    assert Page(cluster.metrics[leader]).value(REPAIRED) == 1
    eventually("the failed log to go", lambda: not list(replicas[follower].glob("*.salvage")))


def test_a_lost_marker_or_offset_commit_leaves_transactions_and_groups_right(started):
    cluster = started(1, {"group.initial.rebalance.delay.ms": 0})
    cluster.admin.create_topic("t", 1, 1)
    producer = Producer(clients.settings(cluster.bootstrap, {"transactional.id": "writer"}))
    producer.init_transactions(60)
    for value in (b"committed 1", b"aborted 1", b"committed 2", b"aborted 2", b"committed 3"):
        producer.begin_transaction()
        producer.produce("t", value)
        producer.flush(60)
        (producer.commit_transaction if b"committed" in value else producer.abort_transaction)(60)
    for offset in (1, 2, 3):
        cluster.admin.commit_offsets("group", "t", [offset])
    replica = cluster.replica(0, cluster.admin.topic_id("t"), 0)

    with stopped(cluster, 0):
        logs = (cluster.data[0] / "logs").rglob("*.log")
        internal = [it.parent for it in logs if it.parent != replica and it.stat().st_size]
        assert len(internal) == 2, "the group's partition and the transactional id's"
        for folder, offset in [(replica, 1), (replica, 7), *((it, 0) for it in internal)]:
            corrupt(folder, offset)
    assert values(cluster) == [b"committed 1", b"committed 2", b"committed 3"]
    assert len(values(cluster, "read_uncommitted")) == 5
    assert cluster.admin.group_offsets("group", "t") == [3]
    producer.begin_transaction()
    producer.produce("t", b"committed 4")
    producer.commit_transaction(60)
    assert len(lost_ranges(cluster)) == 4


def test_a_checkpoint_an_index_and_a_snapshot_are_rebuilt_and_revive_nothing(started):
    cluster = started(1, {SCRUB_RATE: 256 * MIB})
    written, (replica,) = fill(cluster, 15_000)
    cluster.admin.delete_records("t", 123)
    stamp = contents.read(cluster.bootstrap, "t")[9_000].timestamp[1]
    with stopped(cluster, 0):
        for path in [
            replica / "checkpoint",
            *replica.glob("*.index"),
            *replica.glob("*.producers"),
        ]:
            flip(path, 20)
    assert (cluster.admin.start_offsets("t"), values(cluster)) == ([123], written[123:])

    def is_sound(path: Path) -> bool:
        return sealed(path.read_bytes()[:-4]) == path.read_bytes()

    files = [replica / "checkpoint", *replica.glob("*.producers")]
    eventually("sound files", lambda: all(map(is_sound, files)))
    flip(replica / "checkpoint", 20)
    eventually("the scrubber to replace it", lambda: is_sound(replica / "checkpoint"))

    records = contents.read(cluster.bootstrap, "t")
    expected = next(record.offset for record in records if record.timestamp[1] >= stamp)
    consumer = assigned(cluster.bootstrap, "t", [0], {})
    (found,) = consumer.offsets_for_times([TopicPartition("t", 0, stamp)], 30)
    consumer.close()
    assert (found.offset, lost_ranges(cluster)) == (expected, [])


def sealed(content: bytes) -> bytes:
    """Appends the CRC-32C that ends a checkpoint."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return content + struct.pack(">I", crc ^ 0xFFFFFFFF)


def test_a_checkpoint_of_a_newer_release_ends_the_broker_and_nothing_is_touched(started):
    cluster = started(1)
    written, (replica,) = fill(cluster, 100)
    broker, checkpoint = cluster.brokers[0], replica / "checkpoint"
    broker.terminate()
    original = checkpoint.read_bytes()

    def stored() -> dict[Path, bytes]:
        paths = [*replica.iterdir(), cluster.data[0] / "clean-shutdown"]
        return {path: path.read_bytes() for path in paths}

    for newer in (b"MRCP\0\2" + original[6:-4], original[:-4] + struct.pack(">HI", 999, 0)):
        checkpoint.write_bytes(sealed(newer))
        before = stored()
        broker.start()
        eventually("the broker to exit", lambda: not broker.running, 30)
        assert (broker.end(), stored()) == (1, before)
        assert "run the newer release" in broker.output()
    checkpoint.write_bytes(original)
    broker.start()
    cluster.await_brokers([0])
    assert values(cluster) == written


def test_the_scrubber_keeps_its_rate_and_its_place(started):
    cluster = started(1, {SCRUB_RATE: MIB})
    _, (replica,) = fill(cluster, 800, size=20_000)
    (metrics,) = cluster.metrics
    # The first pass has found nothing to read, and the next is minutes away.
    with stopped(cluster, 0):
        pass
    eventually("a stored position", lambda: (cluster.data[0] / "scrubber").exists(), 30)
    assert 0 < Page(metrics).value(SCRUBBED) < segments.size(replica)
    with stopped(cluster, 0):
        corrupt(replica, 0)
    eventually("more to be scrubbed", lambda: Page(metrics).value(SCRUBBED) > 0)
    assert "corrupt" not in cluster.brokers[0].output(), "it has started over"


def test_a_log_that_finds_no_file_descriptor_is_opened_later(started):
    cluster = started(2)
    broker = cluster.brokers[1]
    limits = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    cluster.admin_of(0).create_topic_on("t", [[0, 1]])
    broker.wait_until("it ran out", lambda: broker.output().count("cannot list") >= 2)
    resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, limits)
    assert contents.write(cluster.bootstrap, "t", [b"record"]) == [0]
    assert len(cluster.verify_replicas("t")) == 1
