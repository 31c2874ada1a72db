"""What a cluster serves, and what it rejects, while a part of it is down."""

import pytest
from confluent_kafka import KafkaError, KafkaException

from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.workload import RECORDS, Workload
from harness.writer import Writer


def test_below_the_minimum_in_sync_nothing_is_committed(cluster):
    cluster.admin.create_topic("t", 1)
    leader, *followers = cluster.admin.await_in_sync("t")[0].replicas
    address, admin = cluster.addresses[leader], cluster.admin_of(leader)
    strict = Writer(address, "t", {"acks": "all", "retries": 0})
    assert Writer(address, "t").write(b"three in sync") == 0

    cluster.brokers[followers[0]].kill()
    eventually("two in sync", lambda: len(admin.partitions("t")[0].in_sync) == 2)
    assert strict.write(b"two in sync") == 1

    cluster.brokers[followers[1]].kill()
    eventually("one in sync", lambda: admin.partitions("t")[0].in_sync == {leader})
    with pytest.raises(KafkaException) as refused:
        strict.write(b"refused")
    assert refused.value.args[0].code() == KafkaError.NOT_ENOUGH_REPLICAS
    assert Writer(address, "t", {"acks": 1}).write(b"leader only") == 2
    throughout("the lone copy is hidden", lambda: admin.end_offsets("t") == [2], 2)
    assert len(read_all(address, "t")[0]) == 2

    for follower in followers:
        cluster.brokers[follower].start()
    cluster.admin.await_in_sync("t")
    assert Writer(address, "t").write(b"three again") == 3
    values = [record.value for record in read_all(address, "t")[0]]
    assert values == [b"three in sync", b"two in sync", b"leader only", b"three again"]
    cluster.verify_replicas("t")


def test_a_topic_may_demand_all_its_replicas(cluster):
    cluster.admin.create_topic("t", 1, config={"min.insync.replicas": 3})
    leader, follower, _ = cluster.admin.await_in_sync("t")[0].replicas
    cluster.brokers[follower].terminate()
    admin = cluster.admin_of(leader)
    eventually("two in sync", lambda: len(admin.partitions("t")[0].in_sync) == 2)
    with pytest.raises(KafkaException) as refused:
        Writer(admin.bootstrap, "t", {"acks": "all", "retries": 0}).write(b"refused")
    assert refused.value.args[0].code() == KafkaError.NOT_ENOUGH_REPLICAS


def test_brokers_serve_new_clients_while_the_coordinator_is_away(cluster):
    cluster.admin.create_topic("t", 6)
    before = cluster.admin.await_in_sync("t")
    cluster.coordinator.kill()

    with Workload(cluster.bootstrap, "t") as workload:
        # Well past the time in which a broker notices.
        throughout("writes succeed", workload.await_progress, 5)
        assert workload.finish() == RECORDS
    cluster.verify_replicas("t")

    cluster.coordinator.start()
    cluster.admin.create_topic("later", 1)
    assert cluster.admin.partitions("t") == before
