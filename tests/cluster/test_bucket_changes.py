"""Turning object storage on or off, or changing the URL, never strands or drops history."""

import contextlib
import re

import pytest
from confluent_kafka import KafkaError, KafkaException

from harness import contents
from harness.millrace import DevCluster
from harness.object_storage import COUNT, EVICTING, values
from harness.waiting import eventually, throughout


def test_a_running_cluster_gets_a_bucket_and_a_topic_opts_out(site):
    url, site.url = site.url, None
    cluster = site.started()
    assert cluster.object_storage() is None
    assert "no object storage" in cluster.commands.refusal("cluster confirm anything")
    with pytest.raises(KafkaException) as rejected:
        cluster.admin.create_topic("early", 1, 1, {"remote.storage.enable": "true"})
    assert rejected.value.args[0].code() == KafkaError.INVALID_CONFIG
    cluster.fill("t")
    cluster.fill("local", {"segment.bytes": 1 << 20, "local.retention.bytes": 1})
    cluster.admin.set_config("local", "remote.storage.enable", "false")
    assert cluster.admin.config("t")["remote.storage.enable"] == "false"

    site.url = url
    cluster.declare(url)
    cluster.await_evicted("t")
    status = cluster.await_backup(lacking=("local",))
    assert (status["url"], status["generation"], status["topicsNotBackedUpCount"]) == (url, 1, 1)
    assert cluster.local_starts("local") == [0]
    assert not (site.bucket / "topics" / cluster.admin.topic_id("local")).exists()
    text = cluster.commands("cluster status").decode()
    for expected in (f"Bucket:      {url}, ", "MiB of history", "s old\n", "lacks local\n"):
        assert expected in text
    cluster.commands.refusal("cluster confirm anything")

    cluster.admin.set_config("t", "remote.storage.enable", "false")
    cluster.await_backup(lacking=("local", "t"))
    assert cluster.values("t") == values()
    cluster.admin.set_config("t", "remote.log.delete.on.disable", "true")
    (local_start,) = cluster.local_starts("t")
    eventually("the history to go", lambda: cluster.admin.start_offsets("t") == [local_start])
    assert cluster.values("t") == values()[local_start:]

    cluster.destroy()
    restored = site.restored()
    assert (restored.admin.topics().keys(), restored.values("local")) == ({"local", "t"}, [])


@pytest.mark.parametrize("is_moved", [False, True], ids=["off", "moved"])
def test_the_old_bucket_stays_until_its_history_is_given_up(site, is_moved):
    other = site.folder / "other"
    other.mkdir()
    new_url = f"file://{other}" if is_moved else None
    cluster = site.started()
    cluster.fill("t")
    cluster.await_evicted("t")

    cluster.declare(new_url)
    problem = cluster.await_problem("HistoryOnlyInBucket")
    assert f"millrace cluster confirm {problem['confirmation']} " in str(
        cluster.commands("cluster status")
    )
    cluster.admin.set_config("t", "local.retention.bytes", -2)
    cluster.brokers[0].kill()
    cluster.brokers[0].start()
    cluster.append("t", range(COUNT, COUNT + 10))
    assert cluster.values("t") == values(COUNT + 10)
    assert (cluster.object_storage()["url"], list(other.iterdir())) == (site.url, [])

    (local_start,) = cluster.local_starts("t")
    cluster.confirm("HistoryOnlyInBucket")
    eventually("the change", lambda: (cluster.object_storage() or {}).get("url") == new_url)
    assert cluster.admin.start_offsets("t") == [local_start]
    assert cluster.values("t") == values(COUNT + 10)[local_start:]


def test_a_cluster_that_has_all_records_moves_to_another_bucket_by_itself(site):
    cluster = site.started()
    cluster.fill("t", {})
    cluster.await_backup()
    old_bucket, site.bucket = site.bucket, site.folder / "other"
    site.bucket.mkdir()
    site.url = f"file://{site.bucket}"

    cluster.declare(site.url)
    eventually("the move", lambda: cluster.object_storage()["url"] == site.url)
    cluster.await_backup()
    owner = (old_bucket / "owner").read_bytes()
    cluster.append("t", range(COUNT, COUNT + 10))
    cluster.await_backup()
    assert (old_bucket / "owner").read_bytes() == owner
    cluster.destroy()
    assert site.restored().values("t") == values(COUNT + 10)


def test_a_bucket_is_turned_off_and_on_again(site):
    cluster = site.started()
    cluster.fill("t", {})
    cluster.await_backup()
    cluster.declare(None)
    eventually("the bucket to be detached", lambda: cluster.object_storage() is None)
    objects = site.objects()
    cluster.append("t", range(COUNT, COUNT + 10))
    throughout("the bucket is untouched", lambda: site.objects() == objects, 3)

    cluster.declare(site.url)
    assert cluster.await_backup()["generation"] == 2
    cluster.destroy()
    assert site.restored().values("t") == values(COUNT + 10)


def test_dev_keeps_serving_without_the_flag_and_says_how_to_confirm(site):
    dev = site.enter_context(contextlib.closing(DevCluster(site.folder)))
    dev.process.command += ["--brokers=1", f"--object-storage={site.url}"]
    dev.process.set_flag("backup-interval", "1s")
    dev.start()
    dev.admin.create_topic("t", 1, 1, EVICTING)
    assert contents.write(dev.addresses[0], "t", values()) == list(range(COUNT))
    replica = dev.replica(0, dev.admin.topic_id("t"), 0)
    eventually("an eviction", lambda: list(replica.glob("*.local")))
    dev.process.terminate()

    for flag in ("object-storage", "backup-interval"):
        dev.process.set_flag(flag, None)
    dev.start()
    advice = re.compile(r"discard-history-\S+")
    confirmation = eventually("the advice", lambda: advice.search(dev.process.output()))[0]
    assert [it.value for it in contents.read(dev.addresses[0], "t")] == values()
    dev.process.terminate()

    dev.process.set_flag("confirm", confirmation)
    dev.start()
    eventually("the history to go", lambda: dev.admin.start_offsets("t")[0] > 0)
