"""Only one cluster writes to a bucket."""

import shutil
import time

from confluent_kafka import KafkaError

from harness import contents
from harness.object_storage import COUNT, values
from harness.waiting import eventually, throughout

WATCH_S = 60


def test_a_takeover_waits_a_minute_and_stalls_for_good_if_the_owner_was_alive(site):
    """The two cases have a bucket each, and share the wait."""
    owner = site.started("owner")
    owner.fill("t", {}, 10)
    owner.await_backup()
    rival = site.unstarted("rival")
    rival.begin_restore("take-over")
    assert rival.await_problem("OwnerAlive")["confirmation"]
    owner.await_backup()
    owner.coordinator.kill()
    rival.coordinator.kill()
    rival.coordinator.start()

    site.url = f"file://{shutil.copytree(site.bucket, site.folder / 'abandoned')}"
    heir, started_at = site.unstarted("heir"), time.monotonic()
    heir.begin_restore("take-over")
    heir.await_problem("WatchingOwner")
    heir.await_restored(WATCH_S + 120)
    assert time.monotonic() - started_at >= WATCH_S
    assert heir.values("t") == values(10)

    throughout("the rival waits", lambda: rival.problems().keys() == {"OwnerAlive"}, 3)
    assert rival.status()["clusterId"] is None
    owner.coordinator.start()
    owner.await_backup()
    rival.confirm("OwnerAlive")
    rival.await_restored()
    owner.await_problem("NotBucketOwner")
    owner.append("t", range(10, 20))
    assert (rival.await_backup()["generation"], rival.values("t")) == (2, values(10))


def test_a_new_cluster_without_restore_leaves_a_used_bucket_alone(site):
    first = site.started()
    first.fill("t", {}, 10)
    first.await_backup()
    first.destroy()
    objects = site.objects()

    cluster = site.unstarted("second")
    for process in cluster.processes:
        process.start()
    assert "restore" in cluster.await_problem("BucketInUse")["message"]
    throughout("it has no id", lambda: cluster.status()["clusterId"] is None, 3)
    assert site.objects() == objects

    # The mistake is undone by adding the flag, with the same directories.
    for process in cluster.processes:
        process.kill()
    cluster.take_over()
    assert cluster.values("t") == values(10)


def test_a_copy_of_the_directories_reads_the_history_and_changes_nothing(site):
    original = site.started()
    for topic in ("t", "deleted"):
        original.fill(topic)
    original.await_evicted("t")
    original.await_backup()
    for process in reversed(original.processes):
        process.terminate()
    shutil.copytree(original.folder, site.data / "copy")
    objects = site.objects()

    copy = site.started("copy")
    copy.await_problem("NotBucketOwner")
    assert copy.values("t") == values()
    local_starts = copy.local_starts("t")
    copy.append("t", range(COUNT, 2 * COUNT))
    copy.admin.delete_topic("deleted")
    copy.admin.delete_records("t", 1_000)
    # This outlasts two rounds of retention.
    throughout("the bucket is unchanged", lambda: site.objects() == objects, 11, pause_s=1)
    assert copy.local_starts("t") == local_starts
    assert copy.values("t") == values(2 * COUNT)[1_000:]

    original.start()
    assert original.await_backup()["generation"] == 1
    assert (original.values("t"), original.values("deleted")) == (values(), values())


def test_a_drill_serves_the_backup_beside_the_live_cluster_and_writes_nothing(site):
    live = site.started()
    live.fill("t")
    live.await_evicted("t")
    live.admin.commit_offsets("readers", "t", [7])
    live.await_backup()
    for process in reversed(live.processes):
        process.terminate()
    objects = site.objects()

    drill = site.unstarted("drill", 2)
    drill.begin_restore("read-only")
    drill.await_restored()
    assert drill.object_storage()["readOnly"]
    assert (drill.values("t"), drill.admin.group_offsets("readers", "t")) == (values(), [7])
    (error,) = contents.write(drill.bootstrap, "t", [b"rejected"])
    assert error.code() == KafkaError.POLICY_VIOLATION
    drill.admin.commit_offsets("readers", "t", [8])
    throughout("the bucket is unchanged", lambda: site.objects() == objects, 6, pause_s=1)

    live.start()
    live.append("t", range(COUNT, COUNT + 10))
    assert live.await_backup()["generation"] == 1
    # A drill never becomes the owner, whatever its flags say later.
    drill.coordinator.set_flag("restore", "take-over")
    drill.declare(site.url)
    assert eventually("its status", drill.object_storage)["readOnly"]
    assert drill.values("t") == values()
    assert live.await_backup()["generation"] == 1
