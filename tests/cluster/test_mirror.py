"""One Millrace cluster mirrors another. tests/interop has the move from Apache Kafka."""

import contextlib
import json
import os
import shutil
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer

from harness import clients, last_release, paths, ports, raw
from harness.contents import read, write
from harness.metrics import Page
from harness.millrace import ProcessCluster, refusal
from harness.mirror import Mirror, await_same_ends, stream_mirror
from harness.secured import SecuredCluster, password_of
from harness.waiting import eventually, throughout
from harness.writer import Writer


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    settings = {"log.retention.ms": -1}
    with contextlib.closing(ProcessCluster(tmp_path / "source", 1, settings)) as source:
        source.start()
        yield source


@pytest.fixture
def mirror(cluster, source, tmp_path):
    return Mirror(cluster, source.bootstrap, tmp_path)


def fill(cluster, topic: str, count: int, mark: str = "a") -> None:
    if topic not in cluster.admin.topics():
        cluster.admin.create_topic(topic, 1, replicas=1)
    assert len(write(cluster.bootstrap, topic, [f"{mark}{n}" for n in range(count)])) == count


def open_transaction(bootstrap: str, name: str, topic: str) -> Producer:
    producer = Producer(clients.settings(bootstrap, {"transactional.id": name}))
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(topic, name, partition=0)
    assert producer.flush(30) == 0
    return producer


@pytest.mark.parametrize("state", ["Mirroring", "Promoted"])
def test_a_renamed_mirror_goes_on_with_the_same_copies(source, cluster, mirror, state):
    fill(source, "orders", 10)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "orders")
    topic_id = cluster.admin.topic_id("orders")
    mirror.apply(name="new", state=state)
    fill(source, "orders", 10, "b")
    mirror.remove()
    await_same_ends(source.admin, cluster.admin, "orders")
    assert mirror.promote() == []
    assert (cluster.admin.topic_id("orders"), mirror.status()["name"]) == (topic_id, "new")
    assert Writer(cluster.bootstrap, "orders").write(b"own") == 20


def test_a_promotion_waits_for_a_topic_that_the_source_does_not_show(source, cluster, mirror):
    fill(source, "hidden", 10)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "hidden")
    source.admin.delete_topic("hidden")
    mirror.await_problem("no longer shows")
    mirror.apply(state="Promoted")
    mirror.await_problem("may lack records")
    assert mirror.status()["state"] == "Promoting"
    assert mirror.promote(topics={"exclude": ["hidden"]}) == []


def test_it_follows_topics_partitions_settings_starts_and_offsets(source, cluster, mirror):
    for topic in ("orders", "emptied", "orders-tmp"):
        fill(source, topic, 100)
    source.admin.delete_records("emptied", 100)
    source.admin.delete_records("orders", 7)
    for group in ("billing", "console-1"):
        source.admin.commit_offsets(group, "orders", [40])
    mirror.apply(topics={"exclude": [".*-tmp"]}, groups={"include": ["bill.*"]})
    await_same_ends(source.admin, cluster.admin, "orders", "emptied")
    mirror.await_status(topics=2, groups=1, lagRecords=0, problems=[])
    assert read(cluster.bootstrap, "orders") == read(source.bootstrap, "orders")
    assert cluster.admin.group_offsets("billing", "orders") == [40]
    assert cluster.admin.group_offsets("console-1", "orders") == []
    assert cluster.admin.config("orders")["retention.ms"] == "-1"
    assert len(cluster.admin.partitions("orders")[0].replicas) == 3

    fill(source, "late", 5)
    source.admin.add_partitions("orders", 2)
    source.admin.set_config("orders", "max.message.bytes", 5_000_000)
    write(source.bootstrap, "orders", [os.urandom(3_000_000)], 1, **{"message.max.bytes": 10**7})
    source.admin.delete_records("orders", 50)
    await_same_ends(source.admin, cluster.admin, "orders", "late")
    assert read(cluster.bootstrap, "orders") == read(source.bootstrap, "orders")
    eventually(
        "the setting", lambda: cluster.admin.config("orders")["max.message.bytes"] == "5000000"
    )
    assert set(cluster.admin.topics()) == {"orders", "emptied", "late"}

    # An offset goes no further than the copy, and back only if it is the mirror's own.
    source.admin.commit_offsets("billing", "orders", [500, 0])
    eventually("the offset", lambda: cluster.admin.group_offsets("billing", "orders") == [100, 0])
    cluster.admin.commit_offsets("billed", "orders", [70, 0])
    for group in ("billing", "billed"):
        source.admin.commit_offsets(group, "orders", [60, 1])
    assert mirror.promote() == []
    assert cluster.admin.group_offsets("billing", "orders") == [60, 1]
    assert cluster.admin.group_offsets("billed", "orders") == [70, 1]
    assert write(cluster.bootstrap, "emptied", ["x"]) == [100]


def test_a_copy_takes_nothing_local_until_it_is_promoted(source, cluster, mirror):
    fill(source, "t", 3)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "t")
    (error,) = write(cluster.bootstrap, "t", ["x"])
    assert error.code() == KafkaError.POLICY_VIOLATION
    # The marker of a rejected transaction must not take an offset either.
    open_transaction(cluster.bootstrap, "local", "t").abort_transaction(30)
    with pytest.raises(KafkaException, match='StreamMirror "old"'):
        cluster.admin.add_partitions("t", 2)

    mirror.apply(state="Paused")
    mirror.await_status(state="Paused", lagRecords=0)
    theirs = open_transaction(source.bootstrap, "left open", "t")
    fill(source, "t", 2, "b")
    mirror.await_status(lagRecords=3)
    assert cluster.admin.end_offsets("t") == [3]

    mirror.apply(state="Promoted", promotionTimeoutSeconds=1)
    mirror.await_stall('A transaction is open in the source\'s topic "t": commit or abort it')
    await_same_ends(source.admin, cluster.admin, "t")
    (remark,) = mirror.promote(promotionTimeoutSeconds=0)
    assert "open transactions are aborted here" in remark
    theirs.commit_transaction(30)
    open_transaction(cluster.bootstrap, "local", "t").commit_transaction(30)
    values = [b"a0", b"a1", b"a2", b"b0", b"b1", b"local"]
    eventually("both", lambda: [it.value for it in read(cluster.bootstrap, "t")] == values)
    assert b"left open" in [it.value for it in read(cluster.bootstrap, "t", "read_uncommitted")]
    assert "cannot be undone" in refusal(mirror.command(state="Mirroring"))
    cluster.verify_replicas("t")


def test_a_promotion_outwaits_its_timeout_for_a_producer_and_for_a_transaction(
    source, cluster, mirror
):
    fill(source, "t", 1)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "t")
    writer = Writer(source.bootstrap, "t", {"linger.ms": 0})
    done = threading.Event()

    def produce() -> None:
        for _ in range(1200):
            writer.attempt([{"value": "busy", "partition": 0}])
            if done.wait(0.05):
                return

    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            mirror.apply(state="Promoted", promotionTimeoutSeconds=1)
            mirror.await_stall('"t" is still written to: stop its producers')
            theirs = open_transaction(source.bootstrap, "slow", "t")
        finally:
            done.set()
        producing.result()
    mirror.await_stall("commit or abort it")
    theirs.commit_transaction(30)
    mirror.await_status(state="Promoted", problems=[])
    copied = read(cluster.bootstrap, "t")
    assert copied == read(source.bootstrap, "t")
    assert b"slow" in [it.value for it in copied]


def fall_behind_a_dead_source(source, cluster, mirror) -> None:
    """Leaves 100 of the source's 1,000 records in the copy."""
    fill(source, "t", 100)
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "t")
    mirror.pause()
    fill(source, "t", 900, "b")
    source.admin.commit_offsets("billing", "t", [950])
    source.brokers[0].terminate()


@pytest.mark.parametrize("brokers", ["this release", "the last release"])
def test_a_promotion_stalls_until_its_source_is_back(source, unstarted, tmp_path, brokers):
    cluster = unstarted
    if brokers == "the last release":
        start_with_old_brokers(cluster)
    else:
        cluster.start()
    mirror = Mirror(cluster, source.bootstrap, tmp_path)
    fall_behind_a_dead_source(source, cluster, mirror)
    mirror.apply(state="Promoted", promotionTimeoutSeconds=1)
    mirror.await_stall("bring the source back")
    (error,) = write(cluster.bootstrap, "t", ["x"])
    assert error.code() == KafkaError.POLICY_VIOLATION

    source.brokers[0].start()
    mirror.await_status(state="Promoted", problems=[])
    assert cluster.admin.end_offsets("t") == [1000]
    assert cluster.admin.group_offsets("billing", "t") == [950]


def start_with_old_brokers(cluster) -> None:
    """The last release founds the cluster, and then only its coordinator is upgraded."""
    for process in cluster.processes:
        last_release.install(process, last_release.binary())
    cluster.start()
    cluster.coordinator.terminate()
    last_release.install(cluster.coordinator, paths.binary())
    cluster.coordinator.start()
    eventually(
        "the brokers", lambda: [it["status"] for it in cluster.status()["brokers"]] == ["live"] * 3
    )


def test_only_a_timeout_of_zero_gives_up_what_a_stalled_promotion_lacks(
    source, unstarted, tmp_path
):
    cluster = unstarted
    addresses = cluster.serve_metrics()
    cluster.start()
    mirror = Mirror(cluster, source.bootstrap, tmp_path)
    fall_behind_a_dead_source(source, cluster, mirror)
    assert Page(*addresses).total("millrace_mirror_paused", mirror="old") == 3
    mirror.apply(state="Promoted", promotionTimeoutSeconds=1)
    mirror.await_stall("bring the source back")
    page = Page(*addresses)
    assert page.value("millrace_mirror_problems", mirror="old", kind="lasting") == 1
    assert page.total("millrace_mirror_paused", mirror="old") == 0

    (remark,) = mirror.promote(promotionTimeoutSeconds=0)
    assert "its last records and offsets may be missing" in remark
    eventually("a write", lambda: write(cluster.bootstrap, "t", ["x"]) == [100])
    eventually("the alert's series to go", lambda: "millrace_mirror_" not in Page(*addresses).text)


def test_a_lagging_compacted_copy_gets_the_deletions_that_its_source_has_compacted_away(
    source, cluster, mirror
):
    eager = {"segment.ms": 100, "min.cleanable.dirty.ratio": 0, "delete.retention.ms": 0}
    source.admin.create_topic("t", 1, replicas=1, config={"cleanup.policy": "compact", **eager})
    writer = Writer(source.bootstrap, "t", {"linger.ms": 100, "compression.type": "lz4"})

    def put(**values: str | None) -> None:
        outcomes = writer.attempt({"key": key, "value": it} for key, it in values.items())
        assert all(isinstance(it, int) for it in outcomes)

    def table(bootstrap: str) -> dict:
        last = {it.key.decode(): it for it in read(bootstrap, "t")}
        return {key: it for key, it in last.items() if it.value is not None}

    put(kept="1", changed="1", revived="1", gone="1", also_gone="1", last_gone="1")
    theirs = Producer(clients.settings(source.bootstrap, {"transactional.id": "undecided"}))
    theirs.init_transactions(30)
    theirs.begin_transaction()
    theirs.produce("t", key="kept", value="aborted")
    assert theirs.flush(30) == 0
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "t")
    mirror.pause()

    theirs.abort_transaction(30)
    put(gone=None, revived=None)
    # This batch stays, without its first and its last record.
    put(also_gone=None, changed="2", last_gone=None)
    put(revived="2", new="1")

    def is_compacted() -> bool:
        return all(it.value for it in read(source.bootstrap, "t", "read_uncommitted"))

    eventually("the source to drop its tombstones", is_compacted)
    assert mirror.promote() == []
    assert table(cluster.bootstrap) == table(source.bootstrap)
    assert table(cluster.bootstrap).keys() == {"kept", "changed", "revived", "new"}
    assert cluster.admin.end_offsets("t") == source.admin.end_offsets("t")


def test_a_truncated_or_recreated_source_and_a_local_namesake_stop_only_their_topics(
    source, cluster, mirror, tmp_path
):
    for topic in ("cut", "remade", "taken", "sound"):
        fill(source, topic, 10)
    fill(cluster, "taken", 2, "local")
    # The source goes back in time, as after an unclean election.
    broker, backup = source.brokers[0], tmp_path / "backup"
    replica = source.replica(0, source.admin.topic_id("cut"), 0)
    broker.terminate()
    shutil.copytree(replica, backup)
    broker.start()
    source.admin.await_in_sync("cut")
    fill(source, "cut", 10, "b")
    mirror.apply()
    await_same_ends(source.admin, cluster.admin, "cut", "remade")
    before = {it: read(cluster.bootstrap, it) for it in ("cut", "remade", "taken")}
    broker.kill()
    shutil.rmtree(replica)
    shutil.copytree(backup, replica)
    broker.start()
    source.admin.await_in_sync("cut")
    mirror.await_problem('"cut" ends before offset 20')
    fill(source, "cut", 30, "c")
    source.admin.delete_topic("remade")
    fill(source, "remade", 30, "c")
    fill(source, "sound", 1, "c")

    mirror.await_problem('"cut" is not copied', "has another record at offset")
    mirror.await_problem('"remade" is not copied', "recreated")
    mirror.await_problem('"taken" is not copied', "another topic has its name")
    await_same_ends(source.admin, cluster.admin, "sound")
    assert {it: read(cluster.bootstrap, it) for it in before} == before

    mirror.apply(state="Promoted")
    throughout("the wait", lambda: mirror.status()["state"] == "Promoting", 1.5)
    cluster.admin.delete_topic("remade")
    assert mirror.promote(topics={"exclude": ["cut|taken"]}) == []
    assert read(cluster.bootstrap, "remade") == read(source.bootstrap, "remade")
    assert read(cluster.bootstrap, "cut") == before["cut"]


def test_it_keeps_to_its_throttle_and_shows_its_lag(source, unstarted, tmp_path):
    rate, cluster = 1 << 20, unstarted
    addresses = cluster.serve_metrics()
    cluster.start()
    source.admin.create_topic("t", 1, replicas=1)
    write(source.bootstrap, "t", [os.urandom(1000)] * 20_000, **{"batch.size": 16384})
    mirror = Mirror(cluster, source.bootstrap, tmp_path)
    mirror.apply(throttle="1Mi")

    def fetched() -> tuple[float, float]:
        return Page(*addresses).total("millrace_mirror_fetched_bytes_total"), time.monotonic()

    eventually("a start", lambda: fetched()[0] > 0)
    first = fetched()
    last = eventually("6 MiB", lambda: (now := fetched())[0] > first[0] + 6 * rate and now)
    # A slow machine only makes it slower. One fetch may be taken on credit.
    assert last[0] - first[0] <= rate * (last[1] - first[1]) + rate / 2
    page = Page(*addresses)
    assert 0 < page.value("millrace_mirror_lag_records", mirror="old") < 20_000
    assert 0 < page.value("millrace_mirror_topic_lag_records", mirror="old", topic="t") < 20_000
    assert page.value("millrace_mirror_problems", kind="lasting") == 0
    assert mirror.promote(throttle=None) == []
    assert cluster.admin.end_offsets("t") == [20_000]


def test_a_source_that_states_a_huge_length_or_is_ourselves_is_only_a_problem(cluster, tmp_path):
    address = ports.address()
    with socket.create_server(raw.endpoint(address)) as server:
        server.settimeout(60)
        mirror = Mirror(cluster, address, tmp_path)
        mirror.apply()
        # Each round asks twice at most.
        for _ in range(4):
            with server.accept()[0] as connection:
                correlation_id = raw.answer(connection)[4:8]
                connection.sendall(raw.frame(correlation_id + struct.pack(">hi", 0, 2**31 - 1)))
        mirror.await_problem("is not Kafka's protocol")
    mirror.apply(source={"bootstrapServers": cluster.bootstrap})
    mirror.await_problem("this cluster itself")


def test_dev_mirrors_over_tls_and_scram_and_shows_no_password(dev, tmp_path):
    (tmp_path / "source").mkdir()
    with contextlib.closing(SecuredCluster(tmp_path / "source", 1)) as source:
        source.start()
        source.admin.create_topic("t", 2, replicas=1)
        admin = source.listeners.admin.librdkafka()
        write(source.bootstrap, "t", ["a", "b"], 1, **admin)
        login, password = source.listeners.sasl("mover"), password_of('"\\é')
        source.set_password("mover", password)
        source.access.allow("mover", "t")
        file = tmp_path / "mirror.yaml"
        dev.process.command.append(f"--file={file}")

        def start(password: str, **spec) -> None:
            data = {
                "username": "mover",
                "password": f"{password}\n",
                "ca.crt": login.ca.read_text(),
            }
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}}
            named = {"bootstrapServers": login.bootstrap, "secretRef": {"name": "s"}}
            documents = [secret | {"stringData": data}, stream_mirror(named, **spec)]
            file.write_text("\n---\n".join(map(json.dumps, documents)))
            dev.start()

        start("secret-of-nobody")
        dev.process.wait_until("it told", lambda: "cannot authenticate" in dev.process.output())
        dev.process.terminate()
        start(password)
        await_same_ends(source.admin, dev.admin, "t")
        dev.process.terminate()
        write(source.bootstrap, "t", ["c"], 1, **admin)
        start(password, state="Promoted")
        dev.process.wait_until("it told", lambda: "promoted" in dev.process.output())
        assert read(dev.bootstrap, "t") == read(source.bootstrap, "t", **admin)
    eventually("a write", lambda: write(dev.bootstrap, "t", ["d"], 1) == [3])
    holders = [
        it for it in dev.folder.rglob("*") if it.is_file() and b"secret-of" in it.read_bytes()
    ]
    assert [(it.name, it.stat().st_mode & 0o77) for it in holders] == [("mirror-old.properties", 0)]
    assert "secret-of" not in dev.process.log.read_text()
