"""Group and transaction coordinators bound their state, and never skip a record of it."""

import contextlib
import socket
import struct

import pytest
from confluent_kafka import KafkaError, Producer

from harness import clients, raw, segments
from harness.cgroups import memory_cgroup
from harness.metrics import Page
from harness.millrace import ProcessCluster
from harness.waiting import eventually

PARTITIONS = 100
RETRIABLE = {
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
}


def text(value: str) -> bytes:
    return struct.pack(">h", len(value)) + value.encode()


def call(cluster, key: int, version: int, body: bytes) -> bytes:
    """Returns the response without its header."""
    with socket.create_connection(raw.endpoint(cluster.bootstrap), 30) as connection:
        connection.sendall(raw.request(key, version, body))
        return raw.answer(connection)[4:]


def commit(cluster, group: str, offset: int, count: int = 1, metadata: str = "") -> set[int]:
    """Sends OffsetCommit v2 for the first partitions of "t". Returns the error codes."""
    body = text(group) + struct.pack(">ihqi", -1, 0, -1, 1) + text("t") + struct.pack(">i", count)
    body += b"".join(struct.pack(">iq", n, offset) + text(metadata) for n in range(count))
    return {code for _, code in struct.iter_unpack(">ih", call(cluster, 8, 2, body)[-6 * count :])}


def fetch(cluster, group: str) -> tuple[int, int]:
    """Sends OffsetFetch v1 for partition 0 of "t". Returns the error code and the offset."""
    body = text(group) + struct.pack(">i", 1) + text("t") + struct.pack(">ii", 1, 0)
    response = call(cluster, 9, 1, body)
    return int.from_bytes(response[-2:]), struct.unpack_from(">q", response, 15)[0]


def init(cluster, transactional_id: str) -> int:
    """Sends InitProducerId v0. Returns the error code."""
    response = call(cluster, 22, 0, text(transactional_id) + struct.pack(">i", 60_000))
    return struct.unpack_from(">h", response, 4)[0]


def transactional_producer(cluster) -> Producer:
    producer = Producer(clients.settings(cluster.bootstrap, {"transactional.id": "existing"}))
    producer.init_transactions(60)
    return producer


def transact(producer: Producer) -> None:
    producer.begin_transaction()
    producer.produce("t", b"record", partition=0)
    producer.commit_transaction(60)


def count_until_rejected(attempt, error: int, max_count: int) -> int:
    def settled(number: int) -> set[int]:
        codes = attempt(number)
        assert not codes & RETRIABLE
        return codes

    for number in range(max_count):
        if (codes := eventually("a response", lambda n=number: settled(n))) != {0}:
            assert codes == {error}
            return number
    raise AssertionError(f"all {max_count} were admitted")


@pytest.fixture(scope="module")
def confined(tmp_path_factory):
    """One broker with 128 MiB: 8 MiB for group state, and 4 MiB for transaction state."""
    cluster = ProcessCluster(tmp_path_factory.mktemp("bounds"), 1)
    with memory_cgroup(128 << 20) as cgroup, contextlib.closing(cluster):
        cgroup.confine(cluster.brokers[0])
        cluster.start()
        cluster.admin.create_topic("t", PARTITIONS, 1)
        yield cluster
        assert cgroup.oom_kills() == 0


def test_group_state_is_bounded(confined):
    cluster, metadata, full = confined, "m" * 4000, KafkaError.GROUP_MAX_SIZE_REACHED
    cluster.admin.commit_offsets("existing", "t", [1])

    def commit_large(number: int) -> set[int]:
        return commit(cluster, f"g{number}", 7, PARTITIONS, metadata)

    count = count_until_rejected(commit_large, full, 40)
    assert 4 << 20 < count * PARTITIONS * len(metadata) < 8 << 20
    assert commit(cluster, "existing", 2, PARTITIONS) == commit_large(0) == {0}

    # With half the memory, what is stored is above the whole budget.
    (broker,) = cluster.brokers
    broker.terminate()
    broker.command.append("--memory-limit-mib=64")
    cluster.coordinator.terminate()
    cluster.start()
    for number in range(count):
        eventually("its offset", lambda n=number: fetch(cluster, f"g{n}") == (0, 7))
    eventually("a commit", lambda: commit(cluster, "existing", 3, PARTITIONS) == {0})
    assert commit(cluster, "existing", 4, 1, metadata) == {full}

    groups = b"".join(text(f"g{number}") for number in range(count))
    call(cluster, 42, 0, struct.pack(">i", count) + groups)
    eventually("room for a new group", lambda: commit_large(count) == {0})


def test_transaction_state_is_bounded(confined):
    cluster, producer = confined, transactional_producer(confined)

    def init_long(number: int) -> set[int]:
        return {init(cluster, f"{number:01000}")}

    assert count_until_rejected(init_long, KafkaError.POLICY_VIOLATION, 2000) > 100
    transact(producer)
    transact(transactional_producer(cluster))


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def rewrite(folder, old: bytes, new: bytes) -> None:
    """Changes the one batch that holds `old`, and its checksum, which may be masked."""
    (path,) = [path for path in folder.rglob("*.log") if old in path.read_bytes()]
    (before,) = [batch.data for batch in segments.batches_of(path) if old in batch.data]
    checked = before[21:].replace(old, new)
    checksum = int.from_bytes(before[17:21]) ^ crc32c(before[21:]) ^ crc32c(checked)
    path.write_bytes(
        path.read_bytes().replace(before, before[:17] + checksum.to_bytes(4) + checked)
    )


def test_a_record_of_a_newer_release_is_never_skipped(tmp_path):
    with contextlib.closing(ProcessCluster(tmp_path, 1)) as cluster:
        _, metrics = cluster.serve_metrics()
        cluster.start()
        cluster.admin.create_topic("t", 1, 1)
        for group in ["kind", "other"]:
            cluster.admin.commit_offsets(group, "t", [7])
        transactional_producer(cluster)
        (broker,), logs = cluster.brokers, cluster.data[0] / "logs"
        # A group's key starts with its kind. A transaction's value starts with its version.
        known = [b"\0\x01" + text("kind"), b"existing\x6c\x01"]
        unknown = [b"\0\x63" + text("kind"), b"existing\x6c\x09"]

        def restart_with(old: list[bytes], new: list[bytes]) -> None:
            broker.terminate()
            cluster.coordinator.terminate()
            for pair in zip(old, new, strict=True):
                rewrite(logs, *pair)
            cluster.start()
            eventually("another group", lambda: fetch(cluster, "other") == (0, 7))

        restart_with(known, unknown)
        unavailable = KafkaError.COORDINATOR_NOT_AVAILABLE
        assert fetch(cluster, "kind") == (unavailable, -1)
        assert commit(cluster, "kind", 8) == {unavailable}
        assert init(cluster, "existing") == unavailable
        assert "is of kind 99, which this release does not know" in broker.output()
        assert "has version 9, which this release does not know" in broker.output()
        assert Page(metrics).total("millrace_broker_unreadable_coordinator_partitions") == 2

        restart_with(unknown, known)
        assert fetch(cluster, "kind") == (0, 7)
        transact(transactional_producer(cluster))
