"""A replica takes from the bucket what it lacks, or does without it."""

import shutil

from harness import segments, volumes
from harness.metrics import Page
from harness.object_storage import COUNT, MIB, values
from harness.process import kill_together
from harness.waiting import eventually

# More than the 12 MiB at which a leader writes a remote segment.
LARGE_COUNT = 15_000


def test_a_replaced_replica_copies_only_the_tail_unless_its_topic_is_compacted(site):
    cluster = site.started(size=2)
    config = {"min.insync.replicas": 1}
    cluster.fill("t", config, LARGE_COUNT)
    cluster.fill("compacted", config | {"cleanup.policy": "compact"}, LARGE_COUNT)
    eventually("both uploads", lambda: cluster.await_backup()["historyBytes"] > 23 * MIB)
    cluster.await_backup()
    assert cluster.local_starts("t") == [0, 0]

    cluster.brokers[1].terminate()
    shutil.rmtree(cluster.data[1])
    cluster.await_backup()
    cluster.await_backup()
    cluster.brokers[1].start()
    for topic in ("t", "compacted"):
        cluster.admin.await_in_sync(topic)
    assert cluster.stored_bytes(1, cluster.admin.topic_id("t")) < 4 * MIB
    assert cluster.local_starts("compacted") == [0, 0]

    cluster.brokers[0].terminate()
    cluster.append("t", range(LARGE_COUNT, LARGE_COUNT + 10))
    assert cluster.values("t") == values(LARGE_COUNT + 10)


def test_a_follower_that_is_short_of_space_has_its_leaders_upload(site):
    cluster = site.unstarted(size=2)
    volume = site.enter_context(volumes.tmpfs(cluster.data[1], 64))
    cluster.start()
    # No topic fills a remote segment, and the leader's own volume has space for all.
    topics = "abcdef"
    for topic in topics:
        cluster.admin.create_topic_on(topic, [[0, 1]])
        assert cluster.admin.await_in_sync(topic)[0].leader == 0
        cluster.append(topic, range(8_000))
    eventually("free space", lambda: volume.free_bytes() >= 0.29 * 64 * MIB)
    assert [cluster.values(topic) for topic in topics] == [values(8_000)] * len(topics)


def test_a_corrupt_range_of_the_only_replica_is_repaired_from_the_bucket(site):
    cluster = site.started()
    cluster.fill("t", {"segment.bytes": MIB}, LARGE_COUNT)
    eventually("the upload", lambda: cluster.await_backup()["historyBytes"] > 11 * MIB)
    path = segments.files(cluster.replica(0, cluster.admin.topic_id("t"), 0))[1]
    cluster.brokers[0].terminate()
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    cluster.brokers[0].start()

    assert cluster.values("t") == values(LARGE_COUNT)
    repaired = "millrace_broker_repaired_ranges_total"
    eventually("the repair", lambda: Page(cluster.metrics[1]).value(repaired) == 1)
    assert cluster.status()["losses"] == []


def test_a_partition_that_has_lost_every_replica_resumes_from_the_bucket(site):
    cluster = site.started(size=2)
    cluster.fill("t")
    cluster.await_evicted("t")
    cluster.append("t", range(COUNT, COUNT + 10))
    cluster.await_backup()
    kill_together(cluster.brokers)
    for broker, data in zip(cluster.brokers, cluster.data, strict=True):
        shutil.rmtree(data)
        broker.start()

    def accept_losses() -> bool:
        status = cluster.status()
        losses = status["recovery"]["acceptDataLoss"]
        assert len(losses) == status["offlinePartitions"] > 0, status
        flags = [
            "--accept-data-loss={topic}:{partition}:{leaderEpoch}".format(**it) for it in losses
        ]
        return cluster.commands("cluster recover --yes", *flags)

    eventually("the loss to be accepted", accept_losses)
    cluster.admin.await_in_sync("t")
    assert cluster.values("t") == values(COUNT + 10)
    cluster.append("t", range(COUNT + 10, COUNT + 20))
    cluster.await_backup()
    cluster.destroy()
    assert site.restored().values("t") == values(COUNT + 20)
