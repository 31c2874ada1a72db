"""A copy of a cluster's data directories is a cluster of its own, and so is one that has moved."""

import contextlib
import shutil
from pathlib import Path

import pytest

from harness.millrace import ProcessCluster
from harness.process import kill_together
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer

DIRECTORIES = ["coordinator", "broker-0", "broker-1", "broker-2"]


def values(cluster, topic: str) -> list[list[bytes]]:
    partitions = read_all(cluster.bootstrap, topic).values()
    return [[record.value for record in records] for records in partitions]


def write(cluster, topic: str, value: bytes) -> None:
    writer = Writer(cluster.bootstrap, topic, {"enable.idempotence": True})
    for partition in range(3):
        writer.write(value, partition)


def snapshot(cluster, source: Path, target: Path, directories: list[str]) -> None:
    """Of a running cluster with two topics, at one instant."""
    for topic in ("kept", "deleted"):
        cluster.admin.create_topic(topic, 3)
        cluster.admin.await_in_sync(topic)
        write(cluster, topic, b"before")
    for process in cluster.processes:
        process.freeze()
    for name in directories:
        shutil.copytree(source / name, target / name)
    for process in cluster.processes:
        process.thaw()


def position(cluster) -> tuple:
    """What changes when another coordinator takes over, or another broker replaces one."""
    status = cluster.status()
    return status["term"], [(broker["port"], broker["status"]) for broker in status["brokers"]]


@pytest.mark.parametrize("directories", [DIRECTORIES, DIRECTORIES[1:]], ids=["all", "volumes"])
def test_a_copy_beside_the_original_is_a_cluster_of_its_own(cluster, tmp_path, directories):
    snapshot(cluster, tmp_path, tmp_path / "copy", directories)
    # The original is now ahead of the copy, which must not take that for a lost change.
    cluster.admin.create_topic("later", 1)
    before = position(cluster)
    with contextlib.closing(ProcessCluster(tmp_path / "copy")) as copy:
        copy.coordinator.start()
        throughout("the original is untouched", lambda: position(cluster) == before, 2)
        copy.brokers[0].start()
        throughout("it still is", lambda: position(cluster) == before, 4)
        for broker in copy.brokers[1:]:
            broker.start()
        copy.await_brokers(range(3))
        copy.admin.await_in_sync("kept")
        assert set(copy.admin.topics()) == {"kept", "deleted"}

        copy.admin.delete_topic("deleted")
        write(copy, "kept", b"in the copy")
        write(cluster, "kept", b"in the original")
        assert values(copy, "kept") == [[b"before", b"in the copy"]] * 3
        assert values(cluster, "kept") == [[b"before", b"in the original"]] * 3
        assert values(cluster, "deleted") == [[b"before"]] * 3
        assert position(cluster) == before


def test_a_copy_of_one_volume_does_not_replace_the_running_broker(cluster, tmp_path):
    snapshot(cluster, tmp_path, tmp_path / "copy", ["broker-0"])
    before = position(cluster)
    with contextlib.closing(ProcessCluster(tmp_path / "copy")) as copy:
        stray = copy.brokers[0]
        stray.command = [word for word in stray.command if not word.startswith("--coordinator=")]
        stray.command.append(f"--coordinator={cluster.coordinator_address}")
        stray.start()
        stray.wait_until("it was told to wait", lambda: "a copy of it" in stray.output(), 20)
        assert position(cluster) == before


@pytest.mark.parametrize("is_clean", [True, False], ids=["stopped", "killed"])
def test_a_cluster_that_has_moved_to_new_addresses_keeps_working(cluster, tmp_path, is_clean):
    cluster.admin.create_topic("t", 3)
    cluster.admin.await_in_sync("t")
    write(cluster, "t", b"before")
    cluster_id = cluster.admin.cluster_id()
    if is_clean:
        for process in reversed(cluster.processes):
            process.terminate()
    else:
        kill_together(cluster.processes)

    with contextlib.closing(ProcessCluster(tmp_path)) as moved:
        moved.start()
        moved.admin.await_in_sync("t")
        write(moved, "t", b"after")
        assert moved.admin.cluster_id() == cluster_id
        assert values(moved, "t") == [[b"before", b"after"]] * 3
        eventually("all to be live", lambda: {it for _, it in position(moved)[1]} == {"live"})
