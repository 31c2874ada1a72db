"""What editing and deleting resources does, and that a bad edit is explained and does nothing."""

import json

import pytest

from harness.kubernetes import CLUSTER, EXAMPLES
from harness.manifests import manifest
from harness.waiting import eventually


def test_a_factor_above_the_broker_count(cluster, admin):
    topic = cluster.declare_topic("wide", replicationFactor=4)
    message = cluster.await_condition(topic, "Stalled")
    assert "4" in message
    assert "3" in message
    cluster.await_condition(topic, "Ready", "False")
    assert "wide" not in admin.topics()

    cluster.kubectl.patch(topic, {"replicationFactor": 3})
    cluster.await_condition(topic, "Ready")
    assert len(admin.partitions("wide")[0].replicas) == 3


def test_partitions_rise_and_never_fall(cluster, admin):
    topic = cluster.declare_topic("growing", partitions=2)
    cluster.await_condition(topic, "Ready")
    cluster.kubectl.patch(topic, {"partitions": 4})
    cluster.await_condition(topic, "Ready")
    assert len(admin.partitions("growing")) == 4

    with pytest.raises(AssertionError, match="partitions cannot be fewer"):
        cluster.kubectl.patch(topic, {"partitions": 3})
    assert cluster.kubectl.get(topic)["spec"]["partitions"] == 4
    assert len(admin.partitions("growing")) == 4


def test_fewer_partitions_than_the_topic_to_adopt_has(cluster, admin):
    """No schema can know this one."""
    admin.create_topic("older", 5)
    topic = cluster.declare_topic("older", partitions=2)
    assert "5" in cluster.await_condition(topic, "Stalled")
    assert len(admin.partitions("older")) == 5


def test_an_unknown_topic_setting_holds_back_the_whole_edit(cluster, admin):
    topic = cluster.declare_topic("typo", partitions=1)
    cluster.await_condition(topic, "Ready")
    cluster.kubectl.patch(topic, {"partitions": 2, "config": {"retension.ms": 1000}})
    message = cluster.await_condition(topic, "Stalled")
    assert "retension.ms" in message
    assert "retention.ms" in message
    assert len(admin.partitions("typo")) == 1

    cluster.kubectl.patch(topic, {"config": {"retension.ms": None}})
    cluster.await_condition(topic, "Ready")
    assert len(admin.partitions("typo")) == 2


def test_an_unknown_cluster_setting(cluster, admin):
    before = cluster.pod_ids()
    cluster.kubectl.patch(CLUSTER, {"config": {"num.partitions": 7, "log.retension.ms": 1000}})
    try:
        message = cluster.await_condition(CLUSTER, "Stalled")
        assert "log.retension.ms" in message
        assert "log.retention.ms" in message
        admin.create_topic("by-default", -1)
        assert len(admin.partitions("by-default")) == 1
        assert cluster.pod_ids() == before
    finally:
        cluster.kubectl.patch(CLUSTER, {"config": None})


def test_a_missing_cluster(cluster, admin):
    topic = cluster.declare_topic("orphan", clusterRef={"name": "nowhere"})
    assert "nowhere" in cluster.await_condition(topic, "Ready", "False")
    assert "orphan" not in admin.topics()
    cluster.kubectl("delete", topic, "--timeout=60s")


def test_by_default_a_topic_outlives_its_resource_and_can_be_adopted_again(cluster, admin):
    topic = cluster.declare_topic("retained", partitions=3)
    cluster.await_condition(topic, "Ready")
    topic_id = admin.topic_id("retained")
    with pytest.raises(AssertionError, match="POLICY_VIOLATION"):
        admin.delete_topic("retained")

    with cluster.workload("retained", 3000) as workload:
        workload.finish()
        cluster.kubectl("delete", topic, "--timeout=60s")
        workload.verify_stored()
        cluster.await_condition(cluster.declare_topic("retained", partitions=3), "Ready")
        assert cluster.kubectl.get(topic)["status"]["topicId"] == topic_id
        workload.verify_stored()


def test_with_the_policy_delete_a_topic_goes_with_its_resource(cluster, admin):
    topic = cluster.declare_topic("disposable", deletionPolicy="Delete")
    cluster.await_condition(topic, "Ready")
    others = set(admin.topics()) - {"disposable"}
    assert admin.partitions("disposable")
    cluster.kubectl("delete", topic, "--timeout=60s")
    eventually("only that topic to go", lambda: set(admin.topics()) == others)


def test_a_second_resource_for_one_topic_shows_the_conflict_and_deletes_nothing(cluster, admin):
    cluster.await_condition(cluster.declare_topic("contested"), "Ready")
    topic_id = admin.topic_id("contested")
    rival = cluster.declare_topic("rival", topicName="contested", deletionPolicy="Delete")
    assert 'owned by the StreamTopic "contested"' in cluster.await_reason(rival, "NameTaken")
    cluster.kubectl("delete", rival, "--timeout=60s")
    assert admin.topic_id("contested") == topic_id


def test_a_paused_resource_keeps_its_edits_for_later(cluster, admin):
    topic, kubectl = cluster.declare_topic("resting", partitions=1), cluster.kubectl
    cluster.await_condition(topic, "Ready")
    for resource, edit in [
        (topic, {"partitions": 2}),
        (CLUSTER, {"config": {"num.partitions": 4}}),
    ]:
        kubectl.annotate(resource, "millrace.dev/paused", "true")
        kubectl.patch(resource, edit)
        cluster.await_reason(resource, "Paused")
    cluster.await_condition(cluster.declare_topic("meanwhile"), "Ready")
    assert [len(admin.partitions(name)) for name in ("resting", "meanwhile")] == [1, 1]

    for resource in (topic, CLUSTER):
        kubectl.annotate(resource, "millrace.dev/paused", None)
        cluster.await_condition(resource, "Ready")
    cluster.await_condition(cluster.declare_topic("later"), "Ready")
    kubectl.patch(CLUSTER, {"config": None})
    assert [len(admin.partitions(name)) for name in ("resting", "later")] == [2, 4]


@pytest.mark.parametrize(
    ("container", "cause"),
    [
        ({"volumeMounts": [{"name": "absent", "mountPath": "/absent"}]}, "absent"),
        ({"securityContext": {"allowPrivilegeEscalation": True}}, "PodSecurity"),
    ],
)
def test_a_template_that_makes_no_pod_stops_no_broker(cluster, container, cause):
    before = cluster.pod_ids()
    template = {"spec": {"containers": [{"name": "broker", **container}]}}
    cluster.kubectl.patch(CLUSTER, {"podTemplate": template})
    try:
        assert cause in cluster.await_condition(CLUSTER, "Stalled")
        assert cluster.pod_ids() == before
    finally:
        cluster.kubectl.patch(CLUSTER, {"podTemplate": None})


def test_a_deeply_nested_resource_is_reported_like_any_other(cluster):
    deep = {}
    for _ in range(300):
        deep = {"deeper": deep}
    cluster.kubectl.apply(manifest("StreamCluster", "deep", {"podTemplate": deep}))
    assert "deeper" in cluster.await_condition("streamcluster/deep", "Stalled")
    cluster.kubectl("delete", "streamcluster/deep", "--timeout=60s")


def test_a_time_that_no_calendar_has_does_not_blind_the_operator(cluster):
    topic = cluster.declare_topic("distant", partitions=1)
    cluster.await_condition(topic, "Ready")
    entry = {
        "manager": "seer",
        "operation": "Update",
        "apiVersion": "millrace.dev/v1",
        "time": "9999-12-31T23:59:59Z",
        "fieldsType": "FieldsV1",
        "fieldsV1": {"f:spec": {"f:deletionPolicy": {}}},
    }
    patch = json.dumps([{"op": "add", "path": "/metadata/managedFields/-", "value": entry}])
    cluster.kubectl("patch", topic, "--type=json", f"--patch={patch}")
    cluster.kubectl.patch(topic, {"partitions": 2})
    cluster.await_condition(topic, "Ready")
    assert "9999-12-31" in cluster.kubectl("get", topic, "--show-managed-fields", "--output=json")
    cluster.kubectl("delete", topic, "--timeout=60s")


def test_a_new_resource_takes_over_an_orphaned_cluster(cluster):
    before, cluster_id = cluster.pod_ids(), cluster.kubectl.get(CLUSTER)["status"]["clusterId"]
    cluster.kubectl("delete", CLUSTER, "--cascade=orphan", "--timeout=120s")
    cluster.kubectl("apply", "-f", EXAMPLES / "cluster.yaml")
    cluster.await_condition(CLUSTER, "Ready")
    found = cluster.kubectl.get(CLUSTER)
    assert (cluster.pod_ids(), found["status"]["clusterId"]) == (before, cluster_id)
    for state in cluster.kubectl.items("streamstates"):
        owners = [owner["uid"] for owner in state["metadata"]["ownerReferences"]]
        assert owners == [found["metadata"]["uid"]]


def test_clients_cannot_change_what_a_resource_declares(cluster, admin):
    topic = cluster.declare_topic("declared", partitions=1, config={"retention.ms": 5000})
    cluster.await_condition(topic, "Ready")
    with pytest.raises(AssertionError, match=r"POLICY_VIOLATION.*StreamTopic.*declared"):
        admin.set_config("declared", "retention.ms", 1)
    with pytest.raises(AssertionError, match=r"POLICY_VIOLATION.*StreamTopic.*declared"):
        admin.add_partitions("declared", 2)

    admin.set_config("declared", "retention.bytes", 7)
    cluster.kubectl.patch(topic, {"config": {"retention.ms": None}})
    cluster.await_condition(topic, "Ready")
    config = admin.config("declared")
    assert (config["retention.ms"], config["retention.bytes"]) == ("604800000", "7")


def test_a_mirror_whose_credentials_do_not_fit_says_so_and_displaces_none(cluster):
    kubectl = cluster.kubectl
    authority = kubectl.secret("events-listeners-ca")["ca.crt"]
    kubectl.put_secret("bulky", {"ca.crt": authority * (210_000 // len(authority))})
    source = {"bootstrapServers": "127.0.0.1:1", "secretRef": {"name": "bulky"}}
    spec = {"clusterRef": {"name": "events"}, "source": source, "state": "Paused"}

    def delivered() -> set[str]:
        return {it for it in kubectl.secret("events-broker-tls") if it.startswith("mirror-")}

    def declare(name: str) -> None:
        kubectl.apply(manifest("StreamMirror", name, spec))

    try:
        for name in "bcd":
            declare(name)
        before = eventually("three to be delivered", lambda: len(it := delivered()) == 3 and it)
        declare("a")
        assert "768 KiB" in cluster.await_reason("streammirror/a", "NoRoomForCredentials")
        assert delivered() == before
        kubectl("delete", "streammirror/d")
        eventually("the room to be used", lambda: "mirror-a.properties" in delivered())
    finally:
        kubectl("delete", "streammirrors", "--all")
        kubectl("delete", "secret/bulky")
    eventually("the credentials to go", lambda: not delivered())
