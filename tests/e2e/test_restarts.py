"""Rolls and drains take one broker at a time, and no write fails."""

import json
import os
import re

import pytest

from harness.kubernetes import BOOTSTRAP, CLUSTER
from harness.needs import need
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


def test_a_java_client_finds_each_restarted_broker_at_once(cluster):
    kubectl, before = cluster.kubectl, broker_ids(cluster)
    image = os.environ.get("MILLRACE_E2E_CONNECT_IMAGE")
    need(bool(image), "the Java image that a rig builds")
    topic = cluster.declare_topic("gapless", partitions=6)
    cluster.await_condition(topic, "Ready")
    java = ["java", "-XX:TieredStopAtLevel=1", "-cp", "/opt/kafka/libs/*:/opt/gaps", "Gaps"]
    cluster.start_client(image, name="java", command=[*java, BOOTSTRAP, "gapless", "6"])

    def seconds() -> list[tuple[int, int]]:
        found = re.findall(r"^read (\d+) gap (\d+)$", kubectl("logs", "java"), re.MULTILINE)
        return [(int(read), int(gap_ms)) for read, gap_ms in found]

    def await_flow() -> int:
        """Returns the number of the second in which all that was sent had been read."""
        since = len(seconds())

        def caught_up() -> int | None:
            lines = list(enumerate(seconds()))[since + 1 :]
            return next((n for n, (read, _) in lines if read >= (n * 20 - 2) * 6), None)

        return eventually("the consumer to have caught up", caught_up, pause_s=1)

    try:
        began, version = await_flow(), kubectl.get(topic)["metadata"]["resourceVersion"]
        kubectl.annotate(CLUSTER, "millrace.dev/restart", "for-java")
        eventually("a roll", lambda: not broker_ids(cluster) & before, 240, pause_s=1)
        cluster.await_whole()
        with cluster.admin() as admin:
            eventually(
                "leaders",
                lambda: all(p.leader == p.replicas[0] for p in admin.partitions("gapless")),
            )
        await_flow()
        longest_ms = max(gap_ms for _, gap_ms in seconds()[began + 1 :])
    finally:
        kubectl("delete", "pod/java")
    print(f"the longest gap was {longest_ms} ms")
    # A stale address costs the client's connection timeout of 10 s or so, and often three of them.
    assert longest_ms < 8000
    assert kubectl.get(topic)["metadata"]["resourceVersion"] == version, (
        "the topic's status flapped"
    )


def test_no_broker_is_stopped_that_a_new_policy_would_keep_out(cluster):
    kubectl, before = cluster.kubectl, broker_ids(cluster)
    with cluster.pods_denied("object.metadata.?name.orValue('') == 'events-broker-2'"):
        kubectl.annotate(CLUSTER, "millrace.dev/restart", "denied")
        message = cluster.await_reason(CLUSTER, "RefusedByKubernetes")
        assert "events-broker-2 is not restarted" in message
        assert "not here" in message
        assert (broker_ids(cluster), serving(cluster)) == (before, 3)
    eventually("the roll to go on", lambda: not broker_ids(cluster) & before, 240, pause_s=1)


def test_the_budget_and_the_conditions_follow_the_isr_and_not_readiness(cluster, rig):
    kubectl, pods = cluster.kubectl, cluster.pods("broker")
    topic = cluster.declare_topic("needy", partitions=3, config={"min.insync.replicas": 3})
    cluster.await_condition(topic, "Ready")

    def may_evict(pod: str) -> bool:
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{kubectl.namespace}/pods/{pod}/eviction?dryRun=All"
        try:
            kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))
        except AssertionError as error:
            if "disruption budget" not in str(error):
                raise
            return False
        return True

    def budget() -> dict:
        return kubectl.get("poddisruptionbudget/events-broker")["spec"]

    eventually("a broker to be evictable", lambda: may_evict("events-broker-0"))
    with rig.frozen(pods["events-broker-2"]):
        eventually("the budget to close", lambda: budget()["maxUnavailable"] == 0)
        eventually("broker 0 to be protected", lambda: not may_evict("events-broker-0"))
        assert may_evict("events-broker-2")
        assert "3 of 3 partitions reject writes" in cluster.await_reason(topic, "WritesRejected")
        cluster.await_warning("reject writes with acks=all")
        cluster.await_condition(CLUSTER, "Ready", "False")
    cluster.await_condition(topic, "Ready")
    eventually("a broker to be evictable again", lambda: may_evict("events-broker-0"))
    kubectl.patch(topic, {"deletionPolicy": "Delete"})
    kubectl("delete", topic, "--timeout=60s")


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
