"""Pods are force-deleted among 100,000 writes. Nothing is lost, doubled or reordered."""

from harness.waiting import eventually
from harness.workload import RECORDS


def lose_the_leader(cluster, admin, topic: str, *others: str) -> None:
    leader = f"events-broker-{admin.await_in_sync(topic)[0].leader}"
    uid = cluster.pods("broker")[leader]["metadata"]["uid"]
    with cluster.workload(topic) as workload:
        workload.await_progress()
        cluster.force_delete(leader, *others)
        workload.await_progress()
        # The old process ends some time after its pod does; the writes go on past both.
        cluster.await_whole()
        assert cluster.pods("broker")[leader]["metadata"]["uid"] != uid
        workload.await_progress()
        assert workload.finish() == RECORDS
    admin.await_in_sync(topic)


def test_the_leaders_pod(cluster, admin):
    lose_the_leader(cluster, admin, "orders")


def test_the_leaders_pod_and_the_active_coordinators(cluster, admin):
    cluster.kubectl.await_ready(cluster.declare_topic("payments", partitions=12))
    before = cluster.head()
    lose_the_leader(cluster, admin, "payments", cluster.active_coordinator())
    eventually("a later term", lambda: cluster.head()["term"] > before["term"])
    assert cluster.head()["holder"] != before["holder"]
