"""Slips in the manifests of topics and settings, each made under checked writes."""

import pytest

from harness.kubernetes import CLUSTER, stream_topic

WRITES = 5000


def test_a_dropped_config_block_leaves_a_topic_compacted(cluster, admin):
    kubectl = cluster.kubectl
    config = {"cleanup.policy": "compact", "min.compaction.lag.ms": 10**9, "segment.ms": 10**10}
    topic = cluster.declare_topic("table", partitions=2, config=config)
    cluster.await_condition(topic, "Ready")
    with cluster.workload("table", WRITES) as workload:
        workload.await_progress()
        cluster.declare_topic("table", partitions=2)
        message = cluster.await_reason(topic, "ChangeNotConfirmed")
        assert 'by setting cleanup.policy to "delete"' in message
        found = admin.config("table")
        assert (found["cleanup.policy"], found["segment.ms"]) == ("compact", "604800000")

        kubectl("delete", topic, "--timeout=60s")
        cluster.await_condition(cluster.declare_topic("table", partitions=2), "Ready")
        assert admin.config("table")["cleanup.policy"] == "compact"
        assert workload.finish() == WRITES

    kubectl.patch(topic, {"config": {"cleanup.policy": "delete"}})
    cluster.await_condition(topic, "Ready")
    assert admin.config("table")["cleanup.policy"] == "delete"


def test_a_dropped_cluster_setting_shortens_no_topics_retention(cluster, admin):
    kubectl = cluster.kubectl
    kubectl.patch(CLUSTER, {"config": {"log.retention.ms": -1}})
    cluster.await_condition(CLUSTER, "Ready")
    cluster.await_condition(cluster.declare_topic("heir", partitions=2), "Ready")
    with cluster.workload("heir", WRITES) as workload:
        workload.await_progress()
        kubectl.patch(CLUSTER, {"config": None})
        message = cluster.await_reason(CLUSTER, "ChangeNotConfirmed")
        assert 'by setting log.retention.ms to "604800000"' in message
        assert admin.config("heir")["retention.ms"] == "-1"
        assert workload.finish() == WRITES
    for config in ({"log.retention.ms": 604_800_000}, None):
        kubectl.patch(CLUSTER, {"config": config})
        cluster.await_condition(CLUSTER, "Ready")
        assert admin.config("heir")["retention.ms"] == "604800000"


@pytest.mark.parametrize("first", ["prune", "apply"])
def test_a_renamed_resource_takes_its_topic_along(cluster, admin, first):
    kubectl, name = cluster.kubectl, f"renamed-{first}"
    spec = {"topicName": name, "partitions": 2, "deletionPolicy": "Delete"}
    old, new = cluster.declare_topic(f"old-{first}", **spec), f"streamtopic/new-{first}"
    cluster.await_condition(old, "Ready")
    topic_id = admin.topic_id(name)
    with cluster.workload(name, WRITES) as workload:
        workload.await_progress()
        if first == "prune":
            kubectl("delete", old, "--wait=false")
            assert "will be deleted at" in cluster.await_reason(old, "Deleting")
            kubectl.apply(stream_topic(f"new-{first}", **spec))
        else:
            kubectl.apply(stream_topic(f"new-{first}", **spec))
            cluster.await_reason(new, "NameTaken")
            kubectl("delete", old, "--wait=false")
        kubectl("wait", "--for=delete", old, "--timeout=60s")
        cluster.await_condition(new, "Ready")
        assert kubectl.get(new)["status"]["topicId"] == topic_id
        assert workload.finish() == WRITES
