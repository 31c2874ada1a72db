"""Adding a fourth broker to a cluster, and to one with ten times its history."""

import time

from bench.bucket.testbed import (
    BROKERS,
    RECORD_BYTES,
    TIMEOUT_S,
    Testbed,
    create_topics,
    evict,
    write_large,
)
from bench.trials import Figures
from harness import contents
from harness.metrics import Page
from harness.object_storage import MIB, BucketCluster
from harness.waiting import eventually

_TOPIC, _PARTITIONS = "moved", 12
# Half a remote segment, which is the average tail of a busy partition.
_TAIL_RECORDS = 8 * MIB // RECORD_BYTES


def measure(testbed: Testbed) -> Figures:
    factors = (10, 1) if testbed.run % 2 else (1, 10)
    runs = {factor: _add_broker(testbed, factor) for factor in factors}
    return {
        "time": runs[10]["moving_s"] / runs[1]["moving_s"],
        "moving_s": runs[10]["moving_s"],
        "copied": runs[10]["copied_bytes"] / runs[1]["copied_bytes"],
    }


def _add_broker(testbed: Testbed, factor: int) -> Figures:
    name = f"history-{factor}"
    cluster = testbed.unstarted(name, name, BROKERS + 1)
    cluster.coordinator.set_flag("brokers", BROKERS)
    for process in cluster.processes[:-1]:
        process.start()
    cluster.await_brokers(range(BROKERS))
    _fill(testbed, cluster, factor * testbed.scaled(300_000))

    cluster.resize(BROKERS + 1)
    cluster.brokers[BROKERS].start()
    # The coordinator waits 10 s before it balances, which would hide any difference.
    _await_first_move(cluster)
    began = time.monotonic()
    while cluster.status()["moves"]:
        assert time.monotonic() < began + TIMEOUT_S, "the moves do not end"
        time.sleep(0.02)
    moving_s = time.monotonic() - began

    partitions = cluster.admin.await_in_sync(_TOPIC)
    moved = sum(BROKERS in partition.replicas for partition in partitions)
    assert moved, "the new broker got no replica of the topic"
    page = Page(cluster.metrics[-1])
    copied_bytes = page.total("millrace_broker_replication_bytes_total", direction="received")
    cluster.destroy()
    return {"moving_s": moving_s, "copied_bytes": copied_bytes}


def _fill(testbed: Testbed, cluster: BucketCluster, history_records: int) -> None:
    """Gives each partition the same tail, whose size would otherwise be a matter of chance."""
    create_topics(cluster, {_TOPIC: _PARTITIONS})
    write_large(cluster, _TOPIC, history_records)
    evict(cluster, _TOPIC)
    tail = [bytes(RECORD_BYTES)] * testbed.scaled(_TAIL_RECORDS)
    for partition in range(_PARTITIONS):
        offsets = contents.write(cluster.bootstrap, _TOPIC, tail, partition)
        assert all(isinstance(offset, int) for offset in offsets), offsets
    cluster.await_backup()


def _await_first_move(cluster: BucketCluster) -> None:
    eventually("the restarted coordinator", cluster.status)
    deadline = time.monotonic() + TIMEOUT_S
    # Unlike `eventually`, this never lengthens its pause, since a measured time starts here.
    while not any(BROKERS in it.replicas for it in cluster.admin.partitions(_TOPIC)):
        assert time.monotonic() < deadline, "no move begins"
        time.sleep(0.02)
