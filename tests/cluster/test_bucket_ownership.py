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
    assert "read-only drill" in drill.await_problem("RestoreModeFixed")["message"]
    assert drill.object_storage()["readOnly"]
    assert drill.values("t") == values()
    assert live.await_backup()["generation"] == 1


def test_a_drill_that_the_owners_compaction_has_overtaken_says_so(site):
    live = site.started()
    eager = {"cleanup.policy": "compact", "segment.ms": 100, "min.cleanable.dirty.ratio": 0}
    live.admin.create_topic("t", 1, 1, eager)
    directory = site.bucket / "topics" / live.admin.topic_id("t") / "0"

    def write_and_compact(value: bytes, uploads: int) -> None:
        contents.write(live.bootstrap, "t", [value])
        time.sleep(0.2)
        contents.write(live.bootstrap, "t", [b"zz rolls the segment"])
        first_segments = f"{0:020}-*.segment"
        eventually("the upload", lambda: len(list(directory.glob(first_segments))) >= uploads, 120)
        live.await_backup()

    write_and_compact(b"aa old", 1)
    live.coordinator.terminate()
    # A drill finds this if it reads the catalog now, and the manifests much later.
    slow = shutil.copytree(site.bucket, site.folder / "slow")
    live.coordinator.start()
    write_and_compact(b"aa new", 2)
    shutil.copytree(site.bucket / "topics", slow / "topics", dirs_exist_ok=True)

    site.url = f"file://{slow}"
    drill = site.unstarted("drill")
    drill.begin_restore("read-only")
    assert "start it again" in drill.await_problem("RestoreDamaged")["message"]
