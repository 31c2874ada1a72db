"""The cluster's state in the Kubernetes API."""

import re

import pytest

from harness.kubernetes import CLUSTER
from harness.waiting import eventually


@pytest.fixture
def unbalanced(cluster):
    """As kubectl sends `mode: Off`."""
    cluster.kubectl.patch(CLUSTER, {"balancing": {"mode": False}})
    cluster.await_condition(CLUSTER, "Ready")
    eventually("moves to end", lambda: "moves" not in cluster.kubectl.get(CLUSTER)["status"])
    yield
    cluster.kubectl.patch(CLUSTER, {"balancing": None})


@pytest.mark.usefixtures("unbalanced")
def test_deltas_fold_into_a_snapshot_that_new_coordinators_load(cluster, admin):
    def stored() -> set[str]:
        return {found["metadata"]["name"] for found in cluster.kubectl.items("streamstates")}

    admin.create_topic("witness", 1)
    witness_id = admin.topic_id("witness")
    snapshots = [cluster.head().get("chunks", [])]
    for n in range(200):
        admin.create_topic(f"passing-{n}", 100)
        admin.delete_topic(f"passing-{n}")
        if (chunks := cluster.head().get("chunks", [])) != snapshots[-1]:
            snapshots.append(chunks)
        if len(snapshots) == 3:
            break
    assert len(snapshots) == 3, "the deltas were not folded twice"
    assert stored() >= set(snapshots[-1])
    eventually("the replaced chunks to be collected", lambda: not stored() & set(snapshots[-2]))

    before, topics = cluster.head(), layout(admin)
    cluster.force_delete(*cluster.pods("coordinator"))
    eventually("a later term", lambda: cluster.head()["term"] > before["term"], 120)
    cluster.await_whole()
    assert cluster.head()["sequence"] > before["sequence"]

    # Only the snapshot tells the new coordinator of this topic, and brokers follow what it decides.
    admin.create_topic("afterwards", 1)
    assert admin.topic_id("witness") == witness_id
    admin.delete_topic("afterwards")
    assert layout(admin) == topics
    admin.delete_topic("witness")
    assert "witness" not in admin.topics()


@pytest.mark.usefixtures("unbalanced")
def test_a_failover_of_10_000_partitions_takes_a_handful_of_writes(cluster, admin, rig):
    kubectl = cluster.kubectl
    admin.create_topic("crowd", 10_000, timeout_s=120)
    assert sum(partition.leader == 1 for partition in admin.await_in_sync("crowd")) > 3000
    node = cluster.pods("broker")["events-broker-1"]["spec"]["nodeName"]

    def is_over() -> bool:
        partitions = admin.partitions("crowd")
        return admin.brokers() == {0, 2} and all(it.in_sync == {0, 2} for it in partitions)

    # Its volume keeps it from any other node, so it stays away while the writes are counted.
    kubectl("cordon", node)
    try:
        before = state_writes(kubectl)
        cluster.force_delete("events-broker-1")
        eventually("the broker to be gone from every set", is_over, 120)
        writes = state_writes(kubectl) - before
    finally:
        kubectl("uncordon", node)
    print(f"the failover took {writes} writes")
    assert 0 < writes <= 10
    admin.await_in_sync("crowd", 240)
    admin.delete_topic("crowd")


def state_writes(kubectl) -> int:
    """As the API server has counted them."""
    counter = r'^apiserver_request_total\{.*"streamstates".*verb="(?:POST|PUT|DELETE)".*\} (\d+)$'
    return sum(map(int, re.findall(counter, kubectl("get", "--raw=/metrics"), re.MULTILINE)))


def layout(admin) -> dict[str, list[list[int]]]:
    return {name: [p.replicas for p in partitions] for name, partitions in admin.topics().items()}
