"""Damage to the objects without which no restore can start."""

import pytest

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
