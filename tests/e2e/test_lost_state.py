"""The volumes alone bring a cluster back, among 100,000 writes."""

import json

from harness.kubernetes import CLUSTER, EXAMPLES, HEAD
from harness.waiting import eventually
from harness.workload import RECORDS

MANIFESTS = ("-f", EXAMPLES / "cluster.yaml", "-f", EXAMPLES / "topic.yaml")


def test_everything_but_the_claims_is_deleted_and_applied_again(cluster, admin):
    kubectl, offsets = cluster.kubectl, list(range(1, 13))
    identity = admin.cluster_id(), admin.topic_id("orders")

    def remains() -> set[str]:
        kinds = "millrace,streamstates,secrets,statefulsets,deployments,services,pods"
        return set(kubectl("get", kinds, "--output=name").split())

    with cluster.workload("orders") as workload:
        workload.await_progress()
        admin.commit_offsets("billing", "orders", offsets)
        kubectl("delete", CLUSTER, "--timeout=120s")
        kubectl("delete", "streamtopics", "--all", "--timeout=120s")
        kubectl("delete", "secrets", "events-internal-ca", "events-listeners-ca")
        eventually("all else to go", lambda: remains() == {"pod/client"}, 180)

        kubectl("apply", *MANIFESTS)
        kubectl.await_ready(CLUSTER, "streamtopic/orders")
        workload.await_progress()
        assert workload.finish() == RECORDS
    status = kubectl.get(CLUSTER)["status"], kubectl.get("streamtopic/orders")["status"]
    assert (status[0]["clusterId"], status[1]["topicId"]) == identity
    assert (admin.cluster_id(), admin.topic_id("orders")) == identity
    assert admin.group_offsets("billing", "orders") == offsets


def test_the_store_is_put_back_to_an_older_copy(cluster, admin):
    kubectl, offsets = cluster.kubectl, [5, 6, 7]
    backup, cluster_id = kubectl.items("streamstates"), admin.cluster_id()
    # No resource declares it, so only the brokers will know of it.
    admin.create_topic("recent", 3)
    with cluster.workload("recent") as workload:
        workload.await_progress()
        admin.commit_offsets("audit", "recent", offsets)
        before = cluster.head()
        restore(kubectl, backup)

        def rebuilt() -> bool:
            head = cluster.head()
            return head["term"] > before["term"] and head["sequence"] > before["sequence"]

        eventually("the store to be rebuilt", rebuilt, 180)
        # Brokers hear of this only from a coordinator whose state they have taken.
        admin.create_topic("after-the-restore", 1)
        eventually("brokers to follow", lambda: admin.partitions("after-the-restore"))
        workload.await_progress()
        assert workload.finish() == RECORDS
    assert admin.cluster_id() == cluster_id
    assert admin.group_offsets("audit", "recent") == offsets


def restore(kubectl, backup: list[dict]) -> None:
    """The chunks first, and then the head that names them."""
    by_name = {f"streamstate/{state['metadata']['name']}": state for state in backup}
    head = by_name.pop(HEAD)
    present = {state["metadata"]["name"] for state in kubectl.items("streamstates")}
    for chunk in by_name.values():
        if chunk["metadata"]["name"] not in present:
            del chunk["metadata"]["resourceVersion"]
            kubectl("create", "--filename=-", stdin=json.dumps(chunk))
    patch = [{"op": "replace", "path": "/spec", "value": head["spec"]}]
    kubectl("patch", HEAD, "--type=json", "--patch", json.dumps(patch))
