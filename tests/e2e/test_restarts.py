"""Rolls and drains take one broker at a time, and no write fails."""

import pytest

from harness.kubernetes import CLUSTER
from harness.waiting import eventually, throughout
from harness.workload import RECORDS

ABSENT_IMAGE = "localhost/absent:0"
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


def broker_ids(cluster) -> set[str]:
    return {pod["metadata"]["uid"] for pod in cluster.pods("broker").values()}


def serving(cluster) -> int:
    pods = cluster.pods("broker").values()
    staying = [pod["status"] for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return sum(it["ready"] for status in staying for it in status.get("containerStatuses", []))


def test_a_roll_on_request_passes_a_topic_with_one_replica(cluster):
    kubectl, before = cluster.kubectl, broker_ids(cluster)
    single = cluster.declare_topic("a-single", replicationFactor=1, deletionPolicy="Delete")
    kubectl.await_ready(single, cluster.declare_topic("rolled", partitions=6))
    cluster.await_warning('the topic "a-single"')
    fewest = 3

    def is_over() -> bool:
        nonlocal fewest
        fewest = min(fewest, serving(cluster))
        return not broker_ids(cluster) & before and serving(cluster) == 3

    with cluster.workload("rolled") as workload:
        workload.await_progress()
        kubectl.annotate(CLUSTER, "millrace.dev/restart", "once")
        eventually("every broker to be replaced", is_over, 240)
        assert fewest == 2
        workload.await_progress()
        assert workload.finish() == RECORDS
    kubectl("delete", single, "--timeout=60s")


def test_a_bad_image_stops_one_broker_at_most_and_reverting_it_heals(cluster):
    kubectl, before = cluster.kubectl, broker_ids(cluster)
    kubectl.await_ready(cluster.declare_topic("unbroken", partitions=6))
    only_brokers = {"spec": {"containers": [{"name": "broker", "image": ABSENT_IMAGE}]}}
    # The operator checks the images of its own containers before a roll, and no others.
    beside = {"name": "prepare", "image": ABSENT_IMAGE, "securityContext": RESTRICTED}
    edits = [
        ("image", ABSENT_IMAGE, 3),
        ("podTemplate", only_brokers, 3),
        ("podTemplate", {"spec": {"initContainers": [beside]}}, 2),
    ]
    with cluster.workload("unbroken") as workload:
        for field, value, left in edits:
            kubectl.patch(CLUSTER, {field: value})
            try:
                eventually(
                    "the status to name the cause",
                    lambda: "cannot start" in cluster.await_condition(CLUSTER, "Reconciling"),
                )
                throughout("the rest serve", lambda n=left: serving(cluster) == n, 4)
                workload.await_progress()
            finally:
                kubectl.patch(CLUSTER, {field: None})
            cluster.await_whole()
            assert len(broker_ids(cluster) & before) == left
        assert workload.finish() == RECORDS


@pytest.mark.usefixtures("rig")
def test_every_node_is_drained_in_turn(cluster):
    kubectl = cluster.kubectl
    kubectl.await_ready(cluster.declare_topic("drained", partitions=6))
    homes = {pod["spec"]["nodeName"]: name for name, pod in cluster.pods("broker").items()}
    # All of ours. The client's pod has no controller to bring it back.
    ours, before = "--pod-selector=app.kubernetes.io/name=millrace", broker_ids(cluster)
    with cluster.workload("drained") as workload:
        for node in homes:
            try:
                kubectl("drain", node, ours, "--timeout=180s")
                workload.await_progress()
                budget = kubectl.get("poddisruptionbudget/events-broker")["status"]
                assert (budget["disruptionsAllowed"], serving(cluster)) == (0, 2)
            finally:
                # A broker's volume is on that node.
                kubectl("uncordon", node)
        cluster.await_whole()
        assert not broker_ids(cluster) & before
        assert workload.finish() == RECORDS
