"""Volumes that are full, failing, hung or slow. Each fault stays in place while it is checked."""

import contextlib
import os
import resource
import time
from pathlib import Path

import pytest
from confluent_kafka import KafkaError

from harness import ports, volumes
from harness.admin import Admin
from harness.commands import Commands
from harness.metrics import get
from harness.millrace import ProcessCluster
from harness.reader import assigned, read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer

MIB = 1 << 20
IMPATIENT = {"message.timeout.ms": 20_000, "request.timeout.ms": 2000, "socket.timeout.ms": 3000}
NO_RETRIES = {"retries": 0, "message.timeout.ms": 20_000}


@pytest.fixture
def start(tmp_path):
    """Starts a cluster, whose first `count` brokers have small volumes of their own."""
    with contextlib.ExitStack() as stack:

        def start(kind, size_mib, count=1, brokers=3, settings=None):
            cluster = ProcessCluster(tmp_path, brokers, settings)
            mounted = [stack.enter_context(kind(path, size_mib)) for path in cluster.data[:count]]
            stack.callback(cluster.close)
            cluster.start()
            return cluster, mounted

        yield start


def await_relieved(admin: Admin, topic: str, broker: int = 0) -> None:
    def is_relieved() -> bool:
        return all(it.leader >= 0 and broker not in it.in_sync for it in admin.partitions(topic))

    eventually(f"broker {broker} to leave every ISR of {topic}", is_relieved, timeout_s=25)


def write_everywhere(bootstrap: str, topic: str, partitions: int) -> None:
    records = [{"value": b"x", "partition": n} for n in range(partitions)]
    outcomes = Writer(bootstrap, topic, IMPATIENT).attempt(records)
    assert not any(isinstance(outcome, KafkaError) for outcome in outcomes), outcomes


def conditions(cluster: ProcessCluster) -> list[str | None]:
    return [broker["disk"] for broker in cluster.status()["brokers"]]


def written_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0])


def test_replayed_records_outlast_rounds_of_retention_and_a_crash(cluster):
    for topic, retention_ms in (("replay", 86_400_000), ("brief", 1000)):
        cluster.admin.create_topic(topic, 1, config={"retention.ms": retention_ms})
    ten_days_ago = int(time.time() - 10 * 86_400) * 1000
    for topic in ("replay", "brief"):
        Writer(cluster.bootstrap, topic).write(b"old", timestamp=ten_days_ago)
    leader = cluster.admin.partitions("replay")[0].leader
    cluster.brokers[leader].kill()
    cluster.brokers[leader].start()
    cluster.admin.await_in_sync("replay")

    brief = cluster.admin.topic_id("brief")
    eventually("retention", lambda: not any(cluster.stored_bytes(n, brief) for n in range(3)))
    replay = cluster.admin.topic_id("replay")
    assert all(cluster.stored_bytes(n, replay) for n in range(3))
    assert [record.value for record in read_all(cluster.bootstrap, "replay")[0]] == [b"old"]


def test_with_one_volume_full_all_partitions_take_writes_and_all_groups_commit(start):
    cluster, [volume] = start(volumes.tmpfs, 32)
    admin, groups = cluster.admin, [f"group-{n}" for n in range(9)]
    admin.create_topic("t", 6)
    admin.commit_offsets(groups[0], "t", [0])
    volume.fill(left_bytes=MIB // 2)

    await_relieved(admin, "t")
    write_everywhere(cluster.bootstrap, "t", 6)
    await_relieved(admin, "__consumer_offsets")
    for group in groups:
        admin.commit_offsets(group, "t", [1])
    assert conditions(cluster) == ["full", "healthy", "healthy"]
    state = written_state(cluster)
    throughout("nothing changes", lambda: written_state(cluster) == state, 2)
    admin.create_topic("new", 3)
    assert all(partition.replicas[0] != 0 for partition in admin.partitions("new"))

    volume.remove_ballast()
    cluster.verify_replicas("t")
    eventually("leadership to return", lambda: 0 in {it.leader for it in admin.partitions("t")})


def written_state(cluster: ProcessCluster) -> dict[str, int]:
    """Every decision of the coordinator changes a file here."""
    store = cluster.data[0].parent / "coordinator" / "store"
    return {path.name: path.stat().st_mtime_ns for path in store.iterdir()}


@pytest.mark.parametrize("name", ["volume", "state/snapshot"])
def test_a_broker_with_no_free_block_replaces_a_corrupt_file_and_starts(start, name):
    cluster, [volume] = start(volumes.ext4, 64)
    admin = cluster.admin_of(1)
    admin.create_topic_on("t", [[1, 2, 0]])
    Writer(cluster.addresses[1], "t").write(b"x")
    directory = cluster.replica(0, admin.topic_id("t"), 0).parents[2]
    reserve = directory / "reserve"
    eventually("the reserve", lambda: reserve.exists() and reserve.stat().st_size > MIB // 2)
    cluster.brokers[0].kill()
    with (directory / name).open("r+b") as file:
        file.write(b"corrupt")
    volume.fill()
    cluster.brokers[0].start()
    cluster.await_brokers([0, 1, 2])


@pytest.mark.parametrize("remedy", ["retention", "deletion"])
def test_a_follower_with_no_free_block_restarts_frees_space_and_rejoins(start, remedy):
    cluster, [volume] = start(volumes.ext4, 64)
    admin = cluster.admin_of(1)
    admin.create_topic_on("t", [[1, 2, 0]])
    writer = Writer(cluster.addresses[1], "t")
    for _ in range(30):
        writer.write(bytes(500_000))
    cluster.brokers[0].kill()
    volume.fill()
    writer.write(bytes(500_000))
    end = writer.write(bytes(500_000)) + 1
    cluster.brokers[0].start()
    cluster.await_brokers([0, 1, 2])
    volume.fill()

    oldest = min(cluster.replica(0, admin.topic_id("t"), 0).glob("*.log"))
    if remedy == "retention":
        admin.set_config("t", "retention.ms", 2000)
    else:
        admin.delete_records("t", end - 1)

    def is_freed() -> bool:
        # The leader's last segment never expires, so it cannot make the follower start over.
        writer.write(b"recent")
        return not oldest.exists()

    eventually("the follower to free space", is_freed, timeout_s=30)
    admin.await_in_sync("t", timeout_s=30)


def test_when_all_volumes_are_full_nothing_moves_and_retention_empties_them(start):
    cluster, mounted = start(volumes.tmpfs, 32, count=3)
    cluster.admin.create_topic("t", 3)
    writer = Writer(cluster.bootstrap, "t")
    for nth in range(30):
        writer.write(bytes(500_000), partition=nth % 3)
    before = cluster.admin.partitions("t")
    # No broker may see its own volume full while the others still report free space.
    cluster.coordinator.terminate()
    for volume in mounted:
        volume.fill()
    for broker in cluster.brokers:
        broker.wait_until("it was full", lambda it=broker: "the volume is full" in it.output())
    cluster.coordinator.start()
    eventually("all to be full", lambda: conditions(cluster) == ["full"] * 3, timeout_s=20)
    throughout("nothing moves", lambda: cluster.admin.partitions("t") == before, 2)
    assert cluster.status()["unwritablePartitions"] == 3
    seen = Commands(f"--bootstrap={cluster.bootstrap}").json("cluster status")
    assert (seen["healthy"], len(seen["brokerFaults"])) == (False, 3)

    cluster.admin.set_config("t", "retention.ms", 1)
    eventually("free space", lambda: all(it.free_bytes() > 10 * MIB for it in mounted))
    write_everywhere(cluster.bootstrap, "t", 3)
    cluster.admin.await_in_sync("t")


def fill_leader_without_followers(cluster: ProcessCluster) -> Admin:
    """Stops the followers of a new topic, `t`, and writes to it until broker 0's 32 MiB are full.

    No record is committed. Returns an admin client of broker 0, the leader.
    """
    admin = cluster.admin_of(0)
    admin.create_topic_on("t", [[0, 1, 2]])
    for follower in cluster.brokers[1:]:
        follower.terminate()
    writer = Writer(cluster.addresses[0], "t", {"acks": 1, **NO_RETRIES})
    outcomes = [writer.attempt([{"value": bytes(500_000)}])[0] for _ in range(70)]
    assert outcomes[-1].code() == KafkaError.KAFKA_STORAGE_ERROR
    return admin


def test_a_full_leader_without_followers_frees_space_after_a_restart(start):
    cluster, [volume] = start(volumes.tmpfs, 32)
    admin = fill_leader_without_followers(cluster)
    cluster.brokers[0].terminate()
    cluster.brokers[0].start()
    cluster.await_brokers([0])

    admin.set_config("t", "retention.ms", 1)
    eventually("free space", lambda: volume.free_bytes() > 20 * MIB, timeout_s=20)
    for follower in cluster.brokers[1:]:
        follower.start()
    admin.await_in_sync("t")
    assert Writer(cluster.bootstrap, "t").write(b"x") > 50


def test_offsets_that_expired_before_they_were_committed_are_shown_to_no_client(start):
    """The next leader uses them again, so a consumer that had moved past them would skip."""
    cluster, [volume] = start(volumes.tmpfs, 32)
    admin = fill_leader_without_followers(cluster)
    admin.set_config("t", "retention.ms", 1)
    eventually("free space", lambda: volume.free_bytes() > 20 * MIB, timeout_s=20)
    assert (admin.start_offsets("t"), admin.end_offsets("t")) == ([0], [0])

    admin.set_config("t", "retention.ms", -1)
    cluster.brokers[0].kill()
    for follower in cluster.brokers[1:]:
        follower.start()
    assert Writer(cluster.addresses[1], "t").write(b"x") == 0


def test_a_volume_that_one_compacted_segment_has_filled_is_compacted(start):
    cluster, [volume] = start(volumes.tmpfs, 400, brokers=1)
    cluster.admin.create_topic("t", 1, replicas=1, config={"cleanup.policy": "compact"})
    # On a large volume the segment grows as it did under release 0.1.
    volume.resize(16_384)
    keys, count = 96, 758
    # It measures the volume again as it starts.
    cluster.brokers[0].terminate()
    cluster.brokers[0].start()
    writer, padding = Writer(cluster.bootstrap, "t"), bytes(MIB // 2)
    for nth in range(count):
        writer.write(b"%d " % nth + padding, key=b"%d" % (nth % keys))
    topic = cluster.admin.topic_id("t")
    assert len(list(cluster.replica(0, topic, 0).glob("*.log"))) == 1
    volume.resize(400)

    eventually("compaction", lambda: volume.free_bytes() > 340 * MIB, timeout_s=60)
    values = [int(it.value.split()[0]) for it in read_all(cluster.bootstrap, "t")[0]]
    assert values == list(range(count - keys, count))
    assert writer.write(b"more", key=b"0") == count


def test_a_trickle_of_tombstones_does_not_rewrite_the_log_again_and_again(start):
    cluster, _ = start(volumes.tmpfs, 1024, brokers=1)
    config = {"cleanup.policy": "compact", "delete.retention.ms": 100}
    cluster.admin.create_topic("t", 1, replicas=1, config=config)
    writer, size_mib = Writer(cluster.bootstrap, "t"), 12
    for key in range(size_mib * 16):
        writer.write(os.urandom(64 << 10), key=b"%d" % key)
    before = written_bytes(cluster.brokers[0].pid)
    cluster.admin.set_config("t", "max.compaction.lag.ms", 500)
    began, tombstones = time.monotonic(), 18
    for key in range(tombstones):
        writer.write(None, key=b"%d" % key)
        time.sleep(0.5)
    written_mib = (written_bytes(cluster.brokers[0].pid) - before) / MIB
    # One rewrite is paid for by the records themselves, and one may not be paid for yet.
    assert written_mib < 2 * size_mib + (time.monotonic() - began)

    def first_key() -> bytes:
        with contextlib.closing(assigned(cluster.bootstrap, "t", [0], {})) as consumer:
            return consumer.poll(30).key()

    eventually("the deleted values to go", lambda: first_key() == b"%d" % tombstones, pause_s=1)


def test_a_leader_whose_disk_hangs_hands_over_and_evicts_nobody(start):
    cluster, [volume] = start(volumes.ext4, 64, settings={"replica.lag.time.max.ms": 3000})
    admin = cluster.admin_of(1)
    admin.create_topic_on("t", [[0, 1, 2], [1, 0, 2]])
    writer = Writer(cluster.bootstrap, "t", IMPATIENT)
    writer.write(b"before")
    with volume.frozen():
        assert writer.write(b"during") == 1
        await_relieved(admin, "t")
        write_everywhere(cluster.addresses[1], "t", 2)
        assert conditions(cluster) == ["slow", "healthy", "healthy"]

    def has_rejoined() -> bool:
        in_sync = [partition.in_sync for partition in admin.partitions("t")]
        if not all(members >= {1, 2} for members in in_sync):
            pytest.fail(f"a healthy follower was evicted: {in_sync}")
        return all(0 in members for members in in_sync)

    eventually("broker 0 to rejoin", has_rejoined)
    cluster.verify_replicas("t")


def test_a_broker_that_is_stuck_on_its_disk_fails_its_liveness_probe(start):
    cluster, [volume] = start(volumes.ext4, 64, brokers=1)
    broker, address = cluster.brokers[0], ports.address()
    broker.terminate()
    broker.command.append(f"--metrics-listen={address}")
    broker.start()
    cluster.await_brokers([0])

    def liveness() -> str:
        try:
            return get(f"http://{address}/livez").strip()
        except AssertionError as error:
            return str(error)

    assert liveness() == "ok"
    with volume.frozen():
        # The new term is a change of the cluster state, which the broker must store.
        cluster.resize(1)
        eventually("the probe to fail", lambda: "503" in liveness(), timeout_s=90, pause_s=1)
    eventually("the probe to pass", lambda: liveness() == "ok")


def test_a_leader_whose_disk_is_far_slower_than_its_peers_hands_over(start):
    cluster, [volume] = start(volumes.ext4, 64)
    admin = cluster.admin_of(1)
    admin.create_topic_on("t", [[0, 1, 2]])
    admin.set_config("t", "flush.messages", 1)
    writer = Writer(cluster.bootstrap, "t")
    writer.write(b"before")
    with volume.throttled(cluster.brokers[0].pid, writes_per_second=1):

        def has_left() -> bool:
            writer.write(b"during")
            return admin.partitions("t")[0].in_sync == {1, 2}

        eventually("the slow broker to leave the ISR", has_left, timeout_s=40)
        assert conditions(cluster)[1:] == ["healthy", "healthy"]
        writer.write(b"after")


def test_a_leader_whose_device_fails_hands_over(start):
    cluster, [volume] = start(volumes.ext4, 64)
    admin = cluster.admin_of(1)
    admin.create_topic_on("t", [[0, 1, 2]])
    # This client knows only the failing broker at first, which cannot store who has taken over.
    writer = Writer(cluster.addresses[0], "t", IMPATIENT)
    writer.write(b"before")
    volume.fail()
    assert writer.write(b"after") == 1
    await_relieved(admin, "t")
    assert "the volume is failing" in cluster.brokers[0].output()


def test_running_out_of_descriptors_costs_neither_a_replica_nor_the_process(start):
    cluster, _ = start(None, 0, count=0, settings={"replica.lag.time.max.ms": 2000})
    # Clients send administrative requests to broker 0, which must be able to accept them.
    admin, broker = cluster.admin_of(0), cluster.brokers[2]
    admin.create_topic_on("t", [[0, 1, 2], [2, 0, 1]])
    admin.set_config("t", "segment.bytes", MIB)
    writer = Writer(cluster.addresses[0], "t", IMPATIENT)
    writer.attempt({"value": b"before", "partition": n} for n in range(2))
    oldest = next(cluster.replica(2, admin.topic_id("t"), 0).glob("*.log"))
    with oldest.open("rb") as held:
        limits = resource.prlimit(broker.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        admin.create_topic_on("new", [[0, 1, 2]])
        for _ in range(3):
            writer.write(bytes(600_000))
        Writer(cluster.addresses[0], "new", IMPATIENT).write(b"x")
        resource.prlimit(broker.pid, resource.RLIMIT_NOFILE, limits)

        assert broker.running
        for topic in ("t", "new"):
            cluster.verify_replicas(topic)
        assert os.fstat(held.fileno()).st_nlink == 1, "the replica was discarded"
