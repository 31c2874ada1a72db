"""Damage to the objects that a restore needs."""

import pytest
from confluent_kafka import Producer

from harness import clients
from harness.object_storage import values
from harness.waiting import eventually


@pytest.mark.parametrize("damaged", ["catalog", "owner"])
def test_a_restore_offers_the_newest_intact_backup(site, damaged):
    first = site.started()
    first.fill("t", {}, 10)
    first.await_backup()
    earlier = set(site.bucket.glob("backups/*.catalog"))
    first.append("t", range(10, 20))
    first.await_backup()
    first.destroy()
    if damaged == "owner":
        (site.bucket / "owner").unlink()
    else:
        for path in set(site.bucket.glob("backups/*.catalog")) - earlier:
            path.write_bytes(path.read_bytes()[:-1])

    cluster = site.unstarted("restored")
    cluster.begin_restore("take-over")
    if damaged == "catalog":
        cluster.confirm("WatchingOwner")
    assert damaged in cluster.await_problem("RestoreDamaged")["message"]
    cluster.confirm("RestoreDamaged")
    cluster.await_restored()
    assert cluster.values("t") == values(20 if damaged == "owner" else 10)
    cluster.await_backup()


@pytest.mark.parametrize("open_count", [1, 2])
def test_a_lost_abort_marker_brings_no_aborted_record_back(site, open_count):
    """With two open transactions, the one lost offset has no room for both abort markers."""
    first = site.started()
    first.admin.create_topic("t", 1, 1)
    settings = [{"transactional.id": f"id-{it}", "linger.ms": 100} for it in range(open_count)]
    producers = [Producer(clients.settings(first.bootstrap, it)) for it in settings]
    for producer in producers:
        producer.init_transactions(30)
        producer.begin_transaction()
        producer.produce("t", "aborted")
        assert producer.flush(30) == 0
    first.await_backup()
    earlier = set(site.bucket.glob("backups/*.records"))
    producers[0].abort_transaction(30)
    eventually("the marker", lambda: first.admin.end_offsets("t") == [open_count + 1])
    first.await_backup()
    lost = set(site.bucket.glob("backups/*.records")) - earlier
    for batch in (["first", "second"], ["third"]):
        producers[0].begin_transaction()
        for value in batch:
            producers[0].produce("t", value)
        producers[0].commit_transaction(30)
    first.await_backup()
    first.destroy()
    for path in lost:
        path.unlink()

    cluster = site.unstarted("restored")
    cluster.begin_restore("read-only")
    cluster.confirm("RestoreDamaged")
    cluster.await_restored()
    assert cluster.values("t") == ([b"first", b"second"] if open_count == 1 else []) + [b"third"]
    ranges = [lost for loss in cluster.status()["losses"] for lost in loss["ranges"]]
    bounds = [(lost["firstOffset"], lost["lastOffset"]) for lost in ranges if lost["topic"] == "t"]
    assert sorted(bounds) == ([(0, 1)] if open_count == 1 else [(0, 3), (4, 4)])


def test_the_owner_replaces_a_backup_whose_catalog_is_corrupt(site):
    first = site.started()
    first.fill("t")
    first.await_evicted("t")
    first.await_backup()
    first.coordinator.kill()
    for path in site.bucket.glob("backups/*.catalog"):
        path.write_bytes(b"")
    first.coordinator.start()
    eventually("a new generation", lambda: list(site.bucket.glob("backups/2-*.metadata")))
    first.await_backup()
    first.destroy()
    assert site.restored().values("t") == values()
