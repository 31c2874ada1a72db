"""Parts of Kubernetes stop among 100,000 writes. Nothing is lost, doubled or reordered."""

import pytest

from harness.kubernetes import BOOTSTRAP
from harness.remote import Remote
from harness.waiting import eventually, throughout
from harness.workload import RECORDS, Workload


def test_the_node_of_the_active_coordinator_and_a_leader_dies(rig, cluster, admin):
    cluster.kubectl.await_ready(cluster.declare_topic("payments", partitions=12))
    node = node_of_the_active_coordinator_alone(cluster)
    brokers, coordinators = cluster.pods("broker"), cluster.pods("coordinator")
    doomed = [name for name, pod in (brokers | coordinators).items() if node_of(pod) == node]

    def leaders() -> set[str]:
        return {f"events-broker-{p.leader}" for p in admin.await_in_sync("payments")}

    eventually(f"a leader on {node}", lambda: leaders() & set(doomed))
    before = cluster.head()
    with cluster.workload("payments") as workload:
        workload.await_progress()
        with rig.node_stopped(node):
            workload.await_progress()
            after = cluster.head()
            assert after["term"] > before["term"]
            assert after["holder"] != before["holder"]
        for name in doomed:
            cluster.await_restart(name)
        admin.await_in_sync("payments")
        workload.await_progress()
        assert workload.finish() == RECORDS


def node_of_the_active_coordinator_alone(cluster) -> str:
    """Replaces the active coordinator until neither the standby nor the client shares its node."""
    for _ in range(10):
        active, others = cluster.active_coordinator(), cluster.pods("coordinator")
        node = node_of(others.pop(active))
        if node not in map(node_of, [*others.values(), cluster.kubectl.get("pod/client")]):
            return node
        cluster.force_delete(active)
        cluster.await_whole()
    pytest.fail("the active coordinator never had a node to itself")


def node_of(pod: dict) -> str:
    return pod["spec"]["nodeName"]


def test_the_api_server_is_stopped_for_a_minute(rig, operator, cluster):
    cluster.kubectl.await_ready(cluster.declare_topic("unattended", partitions=6))
    pods = cluster.kubectl.items("pods") + operator.items("pods")
    # `kubectl exec` would end with the API server.
    prefix = rig.exec_prefix(cluster.kubectl.get("pod/client"))
    with Remote(prefix, Workload, BOOTSTRAP, "unattended") as workload:
        workload.await_progress()
        with rig.api_server_stopped():
            throughout("writes are acknowledged", workload.await_progress, 60, pause_s=2)
            assert workload.finish() == RECORDS
            with pytest.raises(AssertionError, match="refused"):
                cluster.kubectl("get", "pods")
        assert workload.passing_errors() == []

    # This takes the operator, the coordinator and its store.
    cluster.kubectl.await_ready(cluster.declare_topic("attended", partitions=1))
    assert [pod["metadata"]["name"] for pod in pods if not rig.is_running(pod)] == []
