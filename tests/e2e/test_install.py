"""From `helm install` and `kubectl apply` to a cluster that serves, and then rests."""

from harness.kubernetes import CLUSTER, HEAD, OUR_KINDS
from harness.metrics import Page
from harness.monitors import shipped
from harness.waiting import eventually, throughout


def test_the_examples_become_what_they_declare(cluster, admin):
    kubectl = cluster.kubectl
    brokers = cluster.pods("broker")
    assert sorted(brokers) == [f"events-broker-{n}" for n in range(3)]
    assert len({pod["spec"]["nodeName"] for pod in brokers.values()}) == 3
    claims = {claim["metadata"]["name"] for claim in kubectl.items("persistentvolumeclaims")}
    assert claims == {f"data-{name}" for name in brokers}

    assert admin.brokers() == {0, 1, 2}
    assert kubectl.get(CLUSTER)["status"]["clusterId"] == admin.cluster_id()
    assert [len(partition.replicas) for partition in admin.await_in_sync("orders")] == [3] * 12
    assert kubectl.get("streamtopic/orders")["status"]["topicId"] == admin.topic_id("orders")


def test_a_brokers_rack_is_its_nodes_zone(cluster, admin):
    zones = {}
    for name, pod in cluster.pods("broker").items():
        labels = cluster.kubectl.get(f"node/{pod['spec']['nodeName']}")["metadata"]["labels"]
        zones[int(name.rsplit("-", 1)[1])] = labels.get("topology.kubernetes.io/zone")

    def agree() -> bool:
        assert admin.racks() == zones
        return True

    eventually("racks to match zones", agree)


def test_every_pod_that_the_pod_monitor_selects_serves_metrics(cluster, operator):
    monitor = shipped("PodMonitor")
    selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
    (endpoint,) = monitor["podMetricsEndpoints"]

    def serve() -> bool:
        addresses = [
            f"{pod['status']['podIP']}:{port['containerPort']}"
            for kubectl in (cluster.kubectl, operator)
            for pod in kubectl.items("pods", selector)
            for port in pod["spec"]["containers"][0].get("ports", [])
            if port["name"] == endpoint["port"] and "podIP" in pod["status"]
        ]
        with cluster.in_pod(Page, *addresses) as page:
            assert page.total("millrace_broker_ready") == 3
            assert page.total("millrace_coordinator_active") == 1
            assert page.total("millrace_coordinator_offline_partitions") == 0
            assert page.total("millrace_operator_active") == 1
            assert page.total("millrace_operator_resources", kind="StreamCluster") >= 1
            topics = {"kind": "StreamTopic"}
            assert page.total("millrace_operator_resources", status="ready", **topics) >= 1
            return page.total("millrace_operator_reconcile_duration_seconds_count", **topics) >= 1

    eventually("the pods to tell of a whole cluster", serve)


def test_a_quiet_cluster_writes_nothing_even_as_records_flow(cluster, admin):
    topic = cluster.declare_topic("steady", partitions=3)
    cluster.kubectl.await_ready(topic)

    def versions() -> dict[str, str]:
        return cluster.kubectl.versions(OUR_KINDS)

    def unchanged_for(duration_s: float) -> bool:
        before = versions()
        assert HEAD in before

        def unchanged() -> bool:
            assert versions() == before
            return True

        throughout("nothing is written", unchanged, duration_s, pause_s=2)
        return True

    # The first consumer would make it, whether or not it joins a group.
    if "__consumer_offsets" not in admin.topics(internal=True):
        admin.create_topic("__consumer_offsets", -1, -1)
    # What earlier tests set in motion, such as the return of leaders, must end first.
    eventually("leaders to be home", lambda: all_leaders_preferred(admin), 120)
    eventually("a lull", lambda: unchanged_for(10), 120)
    with cluster.workload("steady", 10_000) as workload:
        unchanged_for(60)
        assert workload.finish() == 10_000


def all_leaders_preferred(admin) -> bool:
    topics = admin.topics(internal=True).values()
    return all(p.leader == p.replicas[0] for topic in topics for p in topic)
