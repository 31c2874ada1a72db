"""More and fewer brokers, replicas and topics. Each is one edit, and no write fails."""

import time

from harness.kubernetes import CLUSTER
from harness.waiting import eventually
from harness.workload import RECORDS


def test_three_brokers_to_five_and_back(cluster, admin):
    kubectl = cluster.kubectl
    kubectl.await_ready(cluster.declare_topic("elastic", partitions=12))

    def is_spread_over(count: int) -> bool:
        partitions, racks = admin.partitions("elastic"), admin.racks()
        assert {broker for it in partitions for broker in it.replicas} == set(range(count))
        assert {it.leader for it in partitions} == set(range(count))
        for it in partitions:
            assert len(it.replicas) == 3
            assert len({racks[broker] for broker in it.replicas}) == len(set(racks.values()))
        return "moves" not in kubectl.get(CLUSTER)["status"]

    with cluster.workload("elastic") as workload:
        workload.await_progress()
        kubectl("scale", CLUSTER, "--replicas=5")
        eventually("five brokers to share the topic", lambda: is_spread_over(5), 240)
        workload.await_progress()

        kubectl.patch(CLUSTER, {"replicas": 3, "balancing": {"throttle": 1}})
        assert "Emptying 2 of 5 brokers" in cluster.await_reason(CLUSTER, "Draining")
        moves = eventually("progress", lambda: kubectl.get(CLUSTER)["status"].get("moves"))
        assert f" of {moves['remaining']} replicas" in moves["message"]
        assert len(cluster.pods("broker")) == 5
        workload.await_progress()
        kubectl.patch(CLUSTER, {"balancing": None})
        cluster.await_whole()
        eventually("three brokers to share it", lambda: is_spread_over(3), 120)
        assert workload.finish() == RECORDS
    reasons = {event["reason"] for event in kubectl.items("events")}
    assert reasons >= {"MovingReplicas", "Draining", "ReplicasMoved"}
    eventually("the others to be forgotten", lambda: admin.brokers() == {0, 1, 2})


def test_out_again_over_a_kept_claim(cluster, admin):
    kubectl = cluster.kubectl
    claims = [f"persistentvolumeclaim/data-events-broker-{n}" for n in (3, 4)]
    kept = kubectl.get(claims[0])["metadata"]["uid"]
    kubectl("scale", CLUSTER, "--replicas=4")
    cluster.await_condition(CLUSTER, "Ready")
    topic = cluster.declare_topic("everywhere", replicationFactor=4, deletionPolicy="Delete")
    cluster.await_condition(topic, "Ready")
    with cluster.workload("everywhere", 3000) as workload:
        workload.finish()
    assert admin.await_in_sync("everywhere")[0].in_sync == {0, 1, 2, 3}
    assert kubectl.get(claims[0])["metadata"]["uid"] == kept

    kubectl("scale", CLUSTER, "--replicas=3")
    message = cluster.await_condition(CLUSTER, "Stalled")
    assert 'the topic "everywhere" has a replication factor of 4' in message
    assert len(cluster.pods("broker")) == 4
    kubectl("delete", topic, "--timeout=60s")
    cluster.await_whole()
    kubectl("delete", *claims, "--timeout=60s")


def test_one_replica_to_three_to_two(cluster, admin):
    topic = cluster.declare_topic("thickening", partitions=6, replicationFactor=1)
    cluster.await_condition(topic, "Ready")
    with cluster.workload("thickening") as workload:
        for factor in (3, 2):
            workload.await_progress()
            cluster.kubectl.patch(topic, {"replicationFactor": factor})
            cluster.await_condition(topic, "Ready")
            assert cluster.kubectl.get(topic)["status"]["replicationFactor"] == factor

            def copies() -> list[tuple[int, int]]:
                return [
                    (len(it.replicas), len(it.in_sync)) for it in admin.partitions("thickening")
                ]

            eventually("every partition to have them", lambda n=factor: copies() == [(n, n)] * 6)
        workload.await_progress()
        assert workload.finish() == RECORDS


def test_2000_topics_at_once(cluster, admin, release, rig):
    began, before = time.monotonic(), set(admin.topics())
    cluster.declare_topics("many", 2000, deletionPolicy="Delete")
    applied_s = time.monotonic() - began
    cluster.await_topics("many", 2000)
    print(f"applied in {applied_s:.0f} s, and all ready after {time.monotonic() - began:.0f} s")
    assert len(set(admin.topics()) - before) == 2000

    path = f"/apis/millrace.dev/v1/namespaces/{cluster.kubectl.namespace}/streamtopics"

    def are_gone() -> bool:
        # A page at a time: the API server gives one call a minute.
        cluster.kubectl("delete", f"--raw={path}?labelSelector=set%3Dmany&limit=500")
        return set(admin.topics()) == before

    eventually("them to go", are_gone, 300, pause_s=2)
    print(f"the operator's peak was {rig.peak_resident_mib(release.pods()[0]):.0f} MiB")
