"""Who reaches the example cluster while the nodes enforce NetworkPolicies."""

import contextlib
import os

import pytest

from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, ExampleCluster
from harness.reach import Reach
from harness.waiting import eventually

STRANGERS = "millrace-strangers"
PEER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": STRANGERS}}}


@pytest.fixture
def stranger(cluster, rig, client_image):
    """A pod in another namespace."""
    space = ExampleCluster(Kubectl(cluster.kubectl.kubeconfig, STRANGERS))
    with contextlib.ExitStack() as stack:
        stack.enter_context(space.kubectl.scratch_namespace())
        space.start_client(client_image)
        if enforcer := os.environ.get("MILLRACE_E2E_ENFORCER"):
            nodes = {pod["spec"]["nodeName"] for pod in cluster.kubectl.items("pods")}
            service = Kubectl(cluster.kubectl.kubeconfig, "default").get("service/kubernetes")
            api_server = f"https://{service['spec']['clusterIP']}"
            stack.enter_context(rig.policies_enforced(enforcer, nodes, api_server))
        yield stack.enter_context(space.in_pod(Reach))


def test_only_the_namespace_and_named_peers_reach_an_anonymous_listener(cluster, stranger, release):
    kubectl = cluster.kubectl
    broker = f"events-broker-0.events-brokers.{kubectl.namespace}.svc"
    coordinator = next(iter(cluster.pods("coordinator").values()))["status"]["podIP"]
    ports = {
        "listener": (f"events-broker0.{kubectl.namespace}.svc", 9092),
        "pod's listener": (broker, 9092),
        "peers": (broker, 9093),
        "metrics": (broker, 9095),
        "coordinator": (coordinator, 9094),
        "coordinator's metrics": (coordinator, 9095),
    }
    listeners, metrics = {"listener", "pod's listener"}, {"metrics", "coordinator's metrics"}

    def await_reach(pod, expected: set[str]) -> None:
        def reaches() -> bool:
            assert {name for name, port in ports.items() if pod.connects(*port)} == expected
            return True

        eventually(f"exactly {expected} to be reached", reaches, 90)

    await_reach(stranger, set())
    with cluster.in_pod(Reach) as neighbour:
        await_reach(neighbour, listeners | metrics)
    # The operator, the coordinators and the brokers still reach each other.
    cluster.await_condition(cluster.declare_topic("fenced", partitions=3), "Ready")
    with cluster.workload("fenced", 3000) as workload:
        assert workload.finish() == 3000

    try:
        for policy, expected in [
            ({"clients": [PEER]}, listeners),
            ({"clients": None, "metrics": [PEER]}, metrics),
            ({"mode": "OpenToClients", "metrics": None}, listeners | metrics),
        ]:
            kubectl.patch(CLUSTER, {"networkPolicy": policy})
            await_reach(stranger, expected)
        cluster.await_warning('can reach the anonymous listener "plain"')
    finally:
        kubectl.patch(CLUSTER, {"networkPolicy": None})
    with release.changed(f"monitoring.prometheusNamespace={STRANGERS}"):
        await_reach(stranger, metrics)
