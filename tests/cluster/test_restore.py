"""A new cluster restores a backup after every process and directory is gone."""

import contextlib
import re
import shutil

from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients, contents, ports
from harness.access import Access
from harness.login import SHA_512, Login
from harness.metrics import Page
from harness.millrace import DevCluster
from harness.object_storage import COUNT, SEGMENT_COUNT, values
from harness.process import kill_together
from harness.transactions import Transactions
from harness.waiting import eventually
from harness.writer import Writer

PARTITIONS = 4


def authenticate(cluster) -> Access:
    """Adds a SCRAM listener, so that ACLs apply. Anonymous clients may still do everything."""
    cluster.coordinator.command.append("--super-user=ANONYMOUS")
    cluster.scram_addresses = [ports.address() for _ in cluster.brokers]
    for broker, address in zip(cluster.brokers, cluster.scram_addresses, strict=True):
        broker.command.append(f"--listener=name=scram,listen={address},auth=scram")
    return Access(Login(cluster.addresses))


def test_everything_comes_back_on_fewer_brokers_and_then_on_more(site):
    # The restored clusters omit this guarded setting, and so keep it.
    first = site.unstarted(size=3, settings={"log.retention.ms": -1})
    access = authenticate(first)
    first.start()
    first.fill("tiered")
    first.admin.create_topic("quiet", PARTITIONS, 3, {"max.message.bytes": 99_999})
    for partition in range(PARTITIONS - 1):
        Writer(first.bootstrap, "quiet").write(b"only", partition, headers=[("n", b"1")])
    compacting = {"cleanup.policy": "compact", "segment.ms": 500, "min.cleanable.dirty.ratio": 0}
    first.admin.create_topic("compacted", 1, 3, compacting)
    writer = Writer(first.bootstrap, "compacted")
    for key, value in [(b"a", b"1"), (b"b", b"1"), (b"c", b"1"), (b"a", b"2"), (b"b", None)]:
        writer.write(value, key=key)
    access.add_user("alice", "her password")
    access.allow("alice", "quiet")
    access.set_quota("user", "alice", 1 << 30)
    first.admin.commit_offsets("readers", "tiered", [1_234])
    first.await_evicted("tiered")
    first.append("tiered", range(COUNT, COUNT + 10))
    eventually("compaction", lambda: first.values("compacted") == [b"1", b"2", None])

    def describe(cluster, access: Access) -> dict:
        admin, keys = cluster.admin, ("max.message.bytes", "cleanup.policy", "retention.ms")
        topics = {
            topic: (
                admin.topic_id(topic),
                [admin.config(topic)[key] for key in keys],
                admin.end_offsets(topic),
            )
            for topic in admin.topics()
        }
        return {
            "id": admin.cluster_id(),
            "topics": topics,
            "records": [contents.read(cluster.bootstrap, it) for it in ("tiered", "quiet")],
            "keys": {it.key: it for it in contents.read(cluster.bootstrap, "compacted")},
            "offsets": admin.group_offsets("readers", "tiered"),
            "access": (access.users(), access.acls(), access.quotas()),
        }

    previous = first
    for generation, size in [(2, 2), (3, 4)]:
        expected = describe(previous, access)
        previous.await_backup()
        previous.destroy()
        cluster = site.unstarted(f"generation-{generation}", size)
        access = authenticate(cluster)
        cluster.take_over()
        assert describe(cluster, access) == expected
        assert min(cluster.local_starts("tiered")) >= COUNT - SEGMENT_COUNT, (
            "it downloaded the history"
        )
        alice = Login(cluster.scram_addresses, None, None, SHA_512, "alice", "her password")
        assert Writer(alice.bootstrap, "quiet", alice.librdkafka()).write(b"new") == generation - 1
        cluster.admin.commit_offsets("readers", "tiered", [generation])
        status = cluster.await_backup()
        assert (status["generation"], bool(status["restoredBackupTime"])) == (generation, True)
        assert cluster.status()["losses"] == []
        previous = cluster

    # The flag can stay: it has no effect on a cluster that has data.
    cluster.declare(site.url)
    assert cluster.await_backup()["generation"] == 3


def test_transactions_are_whole_or_absent_after_a_loss_under_load(site):
    first = site.started(size=3)
    first.admin.create_topic("t", PARTITIONS)
    with Transactions(first.bootstrap, "t", PARTITIONS) as transactions:
        backed_up = transactions.await_commits(20)
        first.await_backup()
        transactions.await_commits(20)
        first.destroy()

    cluster = site.restored(size=3)
    # This waits for the restored transactions to end.
    consumer = Consumer(clients.settings(cluster.bootstrap, {"group.id": "busy"}))
    (position,) = consumer.committed([TopicPartition("t", 0)], 60)
    consumer.close()
    assert position.offset >= backed_up
    numbers = [number for number in range(1, position.offset + 1) if number % 5]

    def verify() -> bool:
        records = contents.read(cluster.bootstrap, "t")
        found = [(it.partition, int(it.value)) for it in records]
        assert found == [(partition, it) for partition in range(PARTITIONS) for it in numbers]
        return True

    eventually("every partition to have its markers", verify)
    producer = Producer(clients.settings(cluster.bootstrap, {"transactional.id": "busy"}))
    producer.init_transactions(60)
    producer.begin_transaction()
    for partition in range(PARTITIONS):
        producer.produce("t", b"0", partition=partition)
    producer.commit_transaction(60)
    numbers.append(0)
    eventually("a new transaction", verify)


def test_a_damaged_backup_object_stalls_the_restore_until_it_is_back_or_given_up(site):
    first = site.started()
    first.fill("other", {}, 10)
    first.fill("t", {}, 10)
    first.await_backup()
    earlier = set(site.bucket.glob("backups/*.records"))
    first.append("t", range(10, 20))
    first.await_backup()
    first.destroy()
    path = min(set(site.bucket.glob("backups/*.records")) - earlier)
    intact = path.read_bytes()
    path.write_bytes(intact.replace(b"xxxx", b"xxxy", 1))
    shutil.copytree(site.bucket, site.folder / "copy")

    def stalled(name: str):
        cluster = site.unstarted(name)
        cluster.begin_restore("take-over")
        cluster.confirm("WatchingOwner")
        assert path.name in cluster.await_problem("RestoreDamaged")["message"]
        eventually("the other topic", lambda: cluster.object_storage()["restoringPartitions"] == 1)
        assert cluster.values("other") == values(10)
        return cluster

    cluster = stalled("repaired")
    kill_together(cluster.processes)
    cluster.start()
    cluster.await_problem("RestoreDamaged")
    path.write_bytes(intact)
    cluster.await_restored()
    assert cluster.values("t") == values(20)
    assert not any(loss["certain"] for loss in cluster.status()["losses"])

    site.url = f"file://{site.folder / 'copy'}"
    cluster = stalled("confirmed")
    cluster.confirm("RestoreDamaged")
    cluster.await_restored()
    (loss,) = eventually("the loss", lambda: cluster.status()["losses"])
    (lost,) = loss["ranges"]
    assert (lost["topic"], lost["firstOffset"], loss["certain"]) == ("t", 10, True)
    assert cluster.values("t") == values(10) + values(20)[lost["lastOffset"] + 1 :]
    cluster.append("t", range(20, 30))
    cluster.await_backup()


def test_dev_explains_each_wait_and_restores_with_manifests_on_fewer_brokers(site):
    manifest = site.folder / "topic.yaml"
    manifest.write_text(
        "{apiVersion: millrace.dev/v1, kind: StreamTopic, metadata: {name: t},"
        " spec: {clusterRef: {name: events}, partitions: 1, config: {retention.ms: -1}}}"
    )
    dev = site.enter_context(contextlib.closing(DevCluster(site.folder)))
    dev.process.command += [f"--object-storage={site.url}", f"--file={manifest}"]

    def failure() -> str:
        dev.process.start()
        eventually("dev to exit", lambda: not dev.process.running)
        assert dev.process.end() == 1
        return dev.process.output().splitlines()[-1]

    dev.process.set_flag("restore", "take-over")
    assert failure().startswith("error: NoBackup: ")
    dev.process.set_flag("restore", None)
    dev.process.set_flag("backup-interval", "1s")
    (metrics,) = dev.serve_metrics()
    dev.start()
    assert contents.write(dev.bootstrap, "t", values(10)) == list(range(10))
    topic_id, size = dev.admin.topic_id("t"), "millrace_object_storage_size_bytes"
    eventually("a backup", lambda: Page(metrics).value(size, kind="backup") > 10_000)
    dev.process.kill()
    shutil.rmtree(dev.folder)

    dev.process.set_flag("brokers", 1)
    assert failure().startswith("error: BucketInUse: ")
    dev.process.set_flag("restore", "take-over")
    dev.process.start()
    advice = re.compile(r"WatchingOwner: .* --confirm (\S+)")
    confirmation = eventually("the advice", lambda: advice.search(dev.process.output()))[1]
    dev.process.terminate()
    assert not re.search("^ready", dev.process.output(), re.MULTILINE)

    dev.process.set_flag("confirm", confirmation)
    assert dev.start() == f"ready {dev.addresses[0]}"
    assert Page(metrics).value("millrace_restoring_partitions") == 0
    assert dev.admin.topic_id("t") == topic_id
    assert [it.value for it in contents.read(dev.addresses[0], "t")] == values(10)

    dev.process.terminate()
    dev.process.set_flag("restore", "read-only")
    assert failure().startswith("error: RestoreModeFixed: ")
