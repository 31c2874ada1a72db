"""A bucket on a real S3 server, and what happens when the cluster cannot use it."""

import contextlib
import hashlib
import json

from harness.certificates import Authority
from harness.lenient_store import LenientStore
from harness.metrics import Page
from harness.object_storage import COUNT, SEGMENT_COUNT, values
from harness.reader import Reader
from harness.seaweedfs import SECRET_ACCESS_KEY
from harness.waiting import throughout

WRONG_SECRET = "a-wrong-secret"


def verify_nothing_is_dropped(cluster, offsets: range) -> None:
    """Writes records that the topic's settings would evict, while the bucket cannot take them."""
    cluster.append("t", offsets)
    # This outlasts two rounds of retention.
    throughout("the records stay", lambda: max(cluster.local_starts("t")) <= offsets.start, 11, 1)


def test_wrong_credentials_are_reported_and_replaced_without_a_restart(site, s3_server):
    site.url = s3_server.create_bucket("rotated") + "/events"
    cluster, authority = site.unstarted(), Authority(site.folder / "ca")
    directories = cluster.certify(authority)
    cluster.commands.flags += (f"--tls-dir={authority.issue('operator')}",)
    name = f"object-storage-{hashlib.sha256(site.url.encode()).hexdigest()[:16]}.json"
    shown = []

    def deliver(secret: str) -> None:
        for directory in directories:
            variables = s3_server.aws_environment | {"AWS_SECRET_ACCESS_KEY": secret}
            (directory / "new").write_text(json.dumps(variables))
            (directory / "new").replace(directory / name)

    def await_denial() -> None:
        cluster.await_problem("BucketAccessDenied")
        shown.extend([cluster.commands("cluster status").decode(), Page(*cluster.metrics).text])

    deliver(WRONG_SECRET)
    for process in cluster.processes:
        process.command.append("--log-level=debug")
        process.start()
    await_denial()
    deliver(SECRET_ACCESS_KEY)
    cluster.await_backup()
    cluster.await_brokers([0])
    cluster.fill("t", count=10)

    deliver(WRONG_SECRET)
    await_denial()
    verify_nothing_is_dropped(cluster, range(10, COUNT))
    deliver(SECRET_ACCESS_KEY)
    cluster.await_evicted("t")
    cluster.await_backup()
    assert cluster.values("t") == values()

    assert all(key.startswith("events/") for key in s3_server.objects("rotated"))
    shown += [process.log.read_text() for process in cluster.processes]
    shown += [it.read_text("latin-1") for it in cluster.folder.rglob("*") if it.is_file()]
    for secret in (SECRET_ACCESS_KEY, WRONG_SECRET):
        assert not any(secret in text for text in shown)


def test_a_missing_bucket_and_an_outage_lose_nothing(site, s3_server):
    site.url, site.environment = "s3://late", s3_server.aws_environment
    cluster = site.unstarted(size=2)
    for process in cluster.processes:
        process.start()
    assert "does not exist" in cluster.await_problem("BucketMisconfigured")["message"]
    s3_server.create_bucket("late")
    cluster.await_backup()
    cluster.await_brokers([0, 1])
    cluster.fill("t")
    cluster.await_evicted("t")

    s3_server.kill()
    verify_nothing_is_dropped(cluster, range(COUNT, 2 * COUNT))
    cluster.await_problem("BucketUnavailable")
    assert cluster.object_storage()["backupAgeMs"] > 10_000
    assert cluster.admin.start_offsets("t") == [0]
    with contextlib.closing(Reader(cluster.bootstrap, "t", [0])) as reader:
        # This fails if the reader is told that its offset is out of range.
        reader.poll(2)
        s3_server.start()
        reader.read_to([2 * COUNT])
        assert [record.value for record in reader.history[0]] == values(2 * COUNT)
    cluster.await_evicted("t", 2 * COUNT - SEGMENT_COUNT)
    cluster.append("t", range(2 * COUNT, 2 * COUNT + 10))
    # A failed read stays in the status for a minute.
    cluster.await_backup(despite="BucketUnavailable")

    cluster.destroy()
    assert site.restored().values("t") == values(2 * COUNT + 10)


def test_a_store_that_ignores_conditions_is_never_used(site):
    store = site.enter_context(LenientStore())
    keys = {"AWS_ACCESS_KEY_ID": "unchecked", "AWS_SECRET_ACCESS_KEY": "unchecked"}
    site.url, site.environment = None, keys | {"AWS_ENDPOINT_URL": store.endpoint}
    cluster = site.started()
    cluster.fill("t", count=10)

    cluster.declare("s3://lenient")
    cluster.await_problem("ConditionalWritesIgnored")
    verify_nothing_is_dropped(cluster, range(10, COUNT))
    assert cluster.object_storage()["generation"] == 0
    assert store.objects.keys() <= {"/lenient/probe"}
