"""A topic's life: where it is placed, and what its deletion removes."""

import contextlib
from collections import Counter

from harness.millrace import ProcessCluster
from harness.waiting import eventually
from harness.workload import Workload


def test_replicas_are_spread_over_racks_and_evenly_over_brokers(tmp_path):
    # Neighbouring ids share a rack, so placement that ignored racks would put replicas together.
    racks = dict(enumerate("aabbcc"))
    with contextlib.closing(ProcessCluster(tmp_path, len(racks))) as cluster:
        for n, broker in enumerate(cluster.brokers):
            broker.command.append(f"--rack={racks[n]}")
        cluster.start()
        assert cluster.admin.racks() == racks
        cluster.admin.create_topic("t", 12)
        partitions = cluster.admin.await_in_sync("t")

    for partition in partitions:
        assert sorted(racks[broker] for broker in partition.replicas) == ["a", "b", "c"]
    assert Counter(partition.leader for partition in partitions) == dict.fromkeys(racks, 2)
    assert Counter(n for p in partitions for n in p.replicas) == dict.fromkeys(racks, 6)


def test_deletion_removes_the_data_even_from_a_broker_that_was_away(cluster):
    for topic in ("doomed", "kept"):
        cluster.admin.create_topic(topic, 3)
        with Workload(cluster.bootstrap, topic, total=3000) as workload:
            workload.finish()
    doomed_id = cluster.admin.topic_id("doomed")
    folders = [data / "logs" / doomed_id for data in cluster.data]
    assert all(folder.is_dir() for folder in folders)

    cluster.brokers[2].kill()
    cluster.await_brokers([0, 1])
    cluster.admin.delete_topic("doomed")
    assert set(cluster.admin.topics()) == {"kept"}
    cluster.brokers[2].start()
    eventually("the folders to go", lambda: not any(folder.exists() for folder in folders))
    cluster.verify_replicas("kept")
    workload.verify_stored()

    cluster.admin.create_topic("doomed", 3)
    assert cluster.admin.topic_id("doomed") != doomed_id
    assert cluster.admin.end_offsets("doomed") == [0, 0, 0]
