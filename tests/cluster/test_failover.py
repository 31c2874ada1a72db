"""Faults among 100,000 writes. Nothing is lost, doubled or reordered, and the replicas agree."""

import shutil

import pytest

from harness.certificates import Authority
from harness.waiting import eventually
from harness.workload import RECORDS, Workload

# Each broker leads two partitions, and follows four. Small segments roll during the faults.
PARTITIONS = 6
CONFIG = {"segment.bytes": 1 << 20}


@pytest.fixture
def workload(cluster):
    with start_writing(cluster) as workload:
        yield workload


def start_writing(cluster, config=None) -> Workload:
    cluster.admin.create_topic("t", PARTITIONS, config=CONFIG | (config or {}))
    cluster.admin.await_in_sync("t")
    return Workload(cluster.bootstrap, "t")


def leader(cluster) -> int:
    """The leader of partition 0."""
    return cluster.admin.await_in_sync("t")[0].leader


def finish(cluster, workload) -> set[int]:
    """Returns the leader epochs in which records were written."""
    workload.await_progress()
    assert workload.finish() == RECORDS
    return {batch.leader_epoch for batch in cluster.verify_replicas("t")}


def kill_the_leader(cluster, workload) -> None:
    victim = cluster.brokers[leader(cluster)]
    workload.await_progress()
    victim.kill()
    workload.await_progress()
    victim.start()
    assert len(finish(cluster, workload)) > 1


def test_the_leader_is_killed_with_every_write_synced(cluster):
    with start_writing(cluster, {"flush.messages": 1}) as workload:
        kill_the_leader(cluster, workload)


def test_the_leader_is_killed_under_mutual_tls(unstarted, tmp_path):
    unstarted.certify(Authority(tmp_path / "authority"))
    unstarted.start()
    with start_writing(unstarted) as workload:
        kill_the_leader(unstarted, workload)


def test_each_broker_is_killed_in_turn(cluster, workload):
    for broker in cluster.brokers:
        workload.await_progress()
        broker.kill()
        workload.await_progress()
        broker.start()
        cluster.admin.await_in_sync("t")
    assert len(finish(cluster, workload)) > 1


def test_the_leader_is_back_before_it_is_missed(cluster, workload):
    victim = cluster.brokers[leader(cluster)]
    workload.await_progress()
    victim.kill()
    victim.start()
    assert len(finish(cluster, workload)) > 1


def test_a_rolling_restart(cluster, workload):
    for process in cluster.processes:
        workload.await_progress()
        process.terminate()
        workload.await_progress()
        process.start()
        cluster.admin.await_in_sync("t")
    assert len(finish(cluster, workload)) > 1


def test_a_wiped_broker_is_refilled_and_can_then_lead(cluster, workload):
    wiped = leader(cluster)
    eventually("several segments' worth", lambda: workload.await_progress() > RECORDS * 0.6)
    cluster.brokers[wiped].kill()
    shutil.rmtree(cluster.data[wiped])
    workload.await_progress()
    cluster.brokers[wiped].start()
    finish(cluster, workload)

    eventually("it to lead again", lambda: leader(cluster) == wiped, 120)
    workload.verify_stored()


def test_leadership_returns_to_the_preferred_replicas(cluster, workload):
    preferred = [partition.replicas[0] for partition in cluster.admin.partitions("t")]

    def leaders() -> list[int]:
        return [partition.leader for partition in cluster.admin.partitions("t")]

    assert leaders() == preferred
    workload.await_progress()
    cluster.brokers[preferred[0]].kill()
    workload.await_progress()
    eventually("others to lead", lambda: preferred[0] not in leaders())
    cluster.brokers[preferred[0]].start()
    eventually("the preferred replicas to lead", lambda: leaders() == preferred, 120)
    finish(cluster, workload)
