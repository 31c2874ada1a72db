"""A namespace and its volumes are destroyed under an exactly-once Kafka Streams job, and the same
manifests bring the cluster back from its bucket.

The job is that of `interop/test_streams.py`. It and the other clients run beside the test, and
reach the brokers through NodePorts.
"""

import contextlib
import json
import socket
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from threading import Event

import pytest
from confluent_kafka import KafkaError, Producer, TopicPartition

from harness import clients
from harness.access import Access
from harness.admin import Admin
from harness.kubectl import Kubectl
from harness.kubernetes import CLUSTER, ExampleCluster
from harness.login import Login
from harness.manifests import manifest
from harness.process import Process
from harness.reader import assigned
from harness.seaweedfs import REGION, SeaweedFS
from harness.waiting import eventually
from interop import builds

KEYS, WINDOW_MS, PARTITIONS = 11, 33, 3
TOPICS = {
    "input": {"config": {"retention.ms": 123_456_789, "min.insync.replicas": 2}},
    "counts": {},
    "pairs": {},
    "wide": {"replicationFactor": 3},
}
# After the restore, one StreamUser is applied late, one lacks its password, and one is left out.
USERS = ("adopted", "blocked", "forgotten")
ACLS = [{"resource": {"type": "Topic", "name": "input"}, "operations": ["Read"]}]
PASSWORD = "not-a-real-password"


@pytest.fixture
def store(operator, rig, tmp_path):
    """It listens on the address by which the rig's nodes know this machine."""
    addresses = operator.items("nodes")[0]["status"]["addresses"]
    node = next(it["address"] for it in addresses if it["type"] == "InternalIP")
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        # This only looks the route up, and sends nothing.
        route.connect((node, 1))
        host = route.getsockname()[0]
    with contextlib.closing(SeaweedFS(tmp_path, host)) as store:
        store.start()
        yield store


@pytest.fixture
def cluster(operator):
    kubectl = Kubectl(operator.kubeconfig, "millrace-restore")
    with kubectl.scratch_namespace():
        yield ExampleCluster(kubectl)


def test_a_streams_job_is_exact_after_the_loss_of_every_volume(cluster, store, tmp_path):
    kubectl, url = cluster.kubectl, store.create_bucket("streams") + "/events"
    start_ms = int(time.time() * 1000)
    declare_cluster(cluster, store, url, replicas=3)
    declare_topics(cluster)
    kubectl.put_secret("password", {"password": PASSWORD})
    for name in USERS:
        declare_user(cluster, name, "password")
    kubectl.await_ready(CLUSTER)
    kubectl("wait", "--for=condition=Ready", "--timeout=120s", "streamtopics,streamusers", "--all")
    cluster.await_condition(CLUSTER, "BackedUp")
    admin = Admin(address(cluster, "open"))
    admin.commit_offsets("idle", "wide", [0] * PARTITIONS)

    with job(admin.bootstrap, tmp_path / "first", start_ms) as first, numbers(admin.bootstrap, 0):
        first.wait_until("the job wrote", lambda: len(read(admin, "pairs")) > 100, 120)
        before = describe(cluster)
        safe = {topic: Counter(read(admin, topic)) for topic in ("input", "counts", "pairs")}
        offsets, safe_at = admin.group_offsets("tally", "input"), time.time()
        rotate_credentials(cluster, store)
        eventually("a backup", lambda: backup_time(cluster) > safe_at, 120, pause_s=1)
        assert first.running
        destroy(kubectl)

    # A cluster that is not told to restore must not start empty on top of the backup.
    kubectl.create_namespace()
    declare_cluster(cluster, store, url, replicas=2)
    declare_topics(cluster)
    assert "restore" in cluster.await_reason(CLUSTER, "BucketInUse")
    cluster.await_condition(CLUSTER, "Stalled")
    assert "clusterId" not in cluster.status()

    kubectl.patch(CLUSTER, {"restore": {"mode": "TakeOver"}})
    declare_user(cluster, "blocked", "missing")
    # The message ends in the command that cuts the watch of the owner short.
    command = cluster.await_reason(CLUSTER, "WatchingOwner").partition("run: kubectl ")[2]
    confirmed_at = time.monotonic()
    kubectl(*command.split())
    eventually("the restore to begin", lambda: "clusterId" in cluster.status(), 120, pause_s=0.5)
    assert time.monotonic() - confirmed_at < 45, "the watch of 60 s was not cut short"
    kubectl.await_ready(CLUSTER)
    status = cluster.status()["objectStorage"]
    assert (status["generation"], status["restoringPartitions"]) == (2, 0)
    assert datetime.fromisoformat(status["restoredBackupTime"]).timestamp() > safe_at

    cluster.await_reason("streamuser/blocked", "InvalidPassword")
    cluster.await_reason("streamtopic/wide", "InvalidReplicationFactor")
    kubectl.put_secret("password", {"password": PASSWORD})
    declare_user(cluster, "adopted", "password")
    kubectl.await_ready("streamuser/adopted", "streamtopic/input")
    assert kubectl.get("streamtopic/input")["status"]["topicId"] == before["ids"]["input"]
    assert describe(cluster) == before

    admin = Admin(address(cluster, "open"))
    assert admin.brokers() == {0, 1}
    assert admin.group_offsets("idle", "wide") == [0] * PARTITIONS
    restored = zip(offsets, admin.group_offsets("tally", "input"), strict=True)
    assert all(old <= new for old, new in restored)
    for topic, records in safe.items():
        assert not records - Counter(read(admin, topic)), f"{topic} lacks backed-up records"

    # The job's local state went with its namespace, and would be ahead of the restored changelogs.
    last = max(int(key) for key, _ in read(admin, "input"))
    with job(admin.bootstrap, tmp_path / "second", start_ms) as second:
        with numbers(admin.bootstrap, last + 1):
            counted = len(read(admin, "counts"))
            second.wait_until("it resumed", lambda: len(read(admin, "counts")) > counted, 120)
        expected = expected_output([int(key) for key, _ in read(admin, "input")])

        def has_caught_up() -> bool:
            return all(not it - Counter(read(admin, topic)) for topic, it in expected.items())

        second.wait_until("it caught up", has_caught_up, 120)
        assert {topic: Counter(read(admin, topic)) for topic in expected} == expected
    cluster.await_condition(CLUSTER, "BackedUp")


def declare_cluster(cluster: ExampleCluster, store: SeaweedFS, url: str, replicas: int) -> None:
    listeners = [
        {"name": name, "port": port, "type": "NodePort", "authentication": {"type": kind}}
        for name, port, kind in (("open", 9092, "None"), ("login", 9096, "Scram"))
    ]
    bucket = {"url": url, "endpoint": store.endpoint, "region": REGION, "backupInterval": "2s"}
    spec = {
        "replicas": replicas,
        "listeners": listeners,
        "superUsers": ["ANONYMOUS"],
        "objectStorage": bucket | {"credentialsSecretRef": {"name": "bucket"}},
        # Workload identity needs an account of the owner's, which must get the coordinators' role.
        "coordinator": {"podTemplate": {"spec": {"serviceAccountName": "own"}}},
    }
    cluster.kubectl("create", "serviceaccount", "own")
    cluster.kubectl.put_secret("bucket", store.credentials)
    cluster.kubectl.apply(manifest("StreamCluster", "events", spec))


def declare_topics(cluster: ExampleCluster) -> None:
    for name, spec in TOPICS.items():
        cluster.declare_topic(name, partitions=PARTITIONS, **spec)


def declare_user(cluster: ExampleCluster, name: str, secret: str) -> None:
    login = {"passwordSecretRef": {"name": secret}}
    spec = {"clusterRef": {"name": "events"}, "authentication": login, "acls": ACLS}
    cluster.kubectl.apply(manifest("StreamUser", name, spec))


def address(cluster: ExampleCluster, listener: str) -> str:
    listeners = cluster.status()["listeners"]
    return next(it["bootstrapServers"] for it in listeners if it["name"] == listener)


def backup_time(cluster: ExampleCluster) -> float:
    return datetime.fromisoformat(cluster.status()["objectStorage"]["lastBackupTime"]).timestamp()


def describe(cluster: ExampleCluster) -> dict:
    """Returns what a restore must bring back unchanged, apart from records and offsets."""
    admin, access = Admin(address(cluster, "open")), Access(Login([address(cluster, "open")]))
    visible = {}
    for user in access.users():
        login = Login([address(cluster, "login")], None, None, "SCRAM-SHA-512", user, PASSWORD)
        visible[user] = set(Admin(login.bootstrap, login.librdkafka()).topics())
    assert visible == {user: {"input"} for user in USERS}
    return {
        "cluster": admin.cluster_id(),
        "ids": {topic: admin.topic_id(topic) for topic in admin.topics()},
        "config": admin.config("input"),
        "acls": access.acls(),
    }


def rotate_credentials(cluster: ExampleCluster, store: SeaweedFS) -> None:
    """Replaces the keys with wrong ones, with none, and with the right ones, in the same pods."""
    kubectl, pods, wrong = cluster.kubectl, cluster.pod_ids(), "not-the-right-secret"
    kubectl.put_secret("bucket", store.credentials | {"AWS_SECRET_ACCESS_KEY": wrong})
    cluster.await_reason(CLUSTER, "BucketAccessDenied")
    cluster.await_condition(CLUSTER, "BackedUp", "False")

    kubectl("delete", "secret", "bucket")
    assert "credentialsSecretRef" in cluster.await_reason(CLUSTER, "InvalidSecret")
    for role in ("broker", "coordinator"):
        assert wrong in "".join(kubectl.secret(f"events-{role}-tls").values())

    kubectl.put_secret("bucket", store.credentials)
    cluster.await_condition(CLUSTER, "BackedUp")
    cluster.await_whole()
    assert cluster.pod_ids() == pods
    logs = kubectl("logs", "--selector=millrace.dev/cluster=events", "--tail=-1")
    shown = logs + kubectl("events") + json.dumps(cluster.status())
    assert wrong not in shown
    assert store.credentials["AWS_SECRET_ACCESS_KEY"] not in shown


def destroy(kubectl: Kubectl) -> None:
    kubectl("delete", "namespace", kubectl.namespace, "--wait=false")
    kubectl("delete", "statefulsets,deployments", "--all", "--wait=false")
    kubectl.delete_pods()
    kubectl.delete_namespace()
    eventually("the volumes to be deleted", lambda: not kubectl.volumes(), 120, pause_s=0.5)


@contextlib.contextmanager
def job(bootstrap: str, folder: Path, start_ms: int) -> Iterator[Process]:
    folder.mkdir()
    options = {"name": "tally", "keys": KEYS, "window_ms": WINDOW_MS, "start_ms": start_ms}
    options |= {topic: topic for topic in ("input", "counts", "pairs")}
    options |= {"state": str(folder / "state"), "hold": str(folder / "hold")}
    command = [*builds.java_streams(folder), bootstrap, json.dumps(options)]
    with contextlib.closing(Process(command, folder / "tally.log")) as process:
        process.start()
        yield process


@contextlib.contextmanager
def numbers(bootstrap: str, first: int) -> Iterator[None]:
    """Writes consecutive numbers to the job's input for as long as the block runs."""
    producer, done = Producer(clients.settings(bootstrap, {"enable.idempotence": True})), Event()

    def write() -> None:
        for number in range(first, first + 20_000):
            producer.produce("input", b"", str(number), partition=number % PARTITIONS)
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            done.set()
        writing.result()
    # What a destroyed cluster has not taken must not reach its successor.
    producer.flush(5)
    producer.purge()
    producer.flush(0)


def read(admin: Admin, topic: str) -> list[tuple[str, str]]:
    """Returns the keys and values of the committed records."""
    settings = {"isolation.level": "read_committed", "enable.partition.eof": True}
    consumer = assigned(admin.bootstrap, topic, [0] * PARTITIONS, settings)
    # A partition that is written all the time never reports its end.
    partitions = [TopicPartition(topic, n) for n in range(PARTITIONS)]
    ends = [consumer.get_watermark_offsets(partition, 30)[1] for partition in partitions]
    records, ended = [], set()

    def has_ended() -> bool:
        for message in consumer.consume(10_000, 0.2):
            if not message.error():
                records.append((message.key().decode(), message.value().decode()))
                if message.offset() + 1 >= ends[message.partition()]:
                    ended.add(message.partition())
            elif message.error().code() == KafkaError._PARTITION_EOF:
                ended.add(message.partition())
        return len(ended) == PARTITIONS

    with contextlib.closing(consumer):
        eventually(f"the end of {topic}", has_ended)
    return records


def expected_output(inputs: list[int]) -> dict[str, Counter]:
    """The input may have gaps, because each of its partitions was cut at its own offset."""
    present = set(inputs)
    assert len(present) == len(inputs)
    totals = Counter(number % KEYS for number in inputs)
    counts = [(str(key), str(n + 1)) for key, total in totals.items() for n in range(total)]
    pairs = [
        (str(even % KEYS), f"{even} {odd}")
        for even in inputs
        for odd in range(even - WINDOW_MS, even + WINDOW_MS + 1, KEYS)
        if even % 2 == 0 and odd % 2 == 1 and odd in present
    ]
    return {"counts": Counter(counts), "pairs": Counter(pairs)}
