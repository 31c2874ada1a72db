"""Our client commands, against Millrace and against Apache Kafka, over TLS."""

import base64
import contextlib
import dataclasses
import json
import random
import secrets
import signal
import time
from pathlib import Path

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients
from harness.commands import lines, properties
from harness.login import PLAIN, SHA_256, SHA_512
from harness.secured import SecuredCluster, SecuredKafka
from harness.waiting import eventually
from interop.secured import USER, admit

SETTINGS = {"auto.create.topics.enable": "false", "group.initial.rebalance.delay.ms": 0}
HOUR_MS = 3_600_000


@pytest.fixture(scope="module", params=["millrace", "kafka"])
def cluster(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "kafka":
        unstarted = SecuredKafka(directory, USER, SETTINGS)
    else:
        unstarted = SecuredCluster(directory, settings=SETTINGS)
    with contextlib.closing(unstarted) as cluster:
        cluster.start()
        admit(cluster)
        yield cluster


@pytest.fixture
def millrace(cluster, tmp_path):
    return properties(tmp_path / "admin.properties", cluster.listeners.admin.java())


@pytest.fixture
def topic(cluster, millrace):
    """Creates a topic. The test may also use a consumer group of the same name."""

    def create(partitions: int = 1, flags: str = "") -> str:
        name = f"{USER}-{secrets.token_hex(4)}"
        millrace(f"topic create {name} --partitions {partitions} {flags}")
        eventually("the topic", lambda: cluster.admin.await_in_sync(name))
        return name

    return create


def librdkafka(cluster, kind, settings):
    admin = cluster.listeners.admin
    return kind(clients.settings(admin.bootstrap, admin.librdkafka() | settings))


def as_json(records) -> bytes:
    return "\n".join(map(json.dumps, records)).encode()


def values(records: list[dict]) -> list[str]:
    return [record["value"] for record in records]


def test_every_mechanism_works_from_either_kind_of_file(cluster, topic, tmp_path):
    listeners, name, file = cluster.listeners, topic(), tmp_path / "client.properties"
    logins = [listeners.sasl(USER, mechanism) for mechanism in (SHA_256, SHA_512, PLAIN)]
    logins.append(listeners.sasl(USER, tls=False))
    logins.append(listeners.certified(listeners.client_ca.issue_user(USER)))
    for n, login in enumerate(logins):
        properties(file, login.java())(f"produce {name}", stdin=b"%d" % n)
        assert len(properties(file, login.librdkafka()).records(name)) == n + 1

    for changes, cause in [
        ({"password": "hunter2"}, "cannot authenticate"),
        ({"ca": listeners.client_ca.certificate}, "TLS with"),
        ({"ca": None}, "check security.protocol"),
    ]:
        login = dataclasses.replace(logins[0], **changes)
        line = properties(file, login.java()).refusal("topic list")
        assert cause in line
        assert login.password not in line
    assert "Authorization" in properties(file, logins[0].java()).refusal("consume other")


@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_json_copies_binary_records_exactly(cluster, millrace, topic, codec):
    source, copy, chance = topic(2), topic(2), random.Random(1)
    contents = [None, b"", b"a\nb\r\n", "\x1b\u2028é".encode(), b"\xff\x00", chance.randbytes(9999)]
    producer, now_ms = librdkafka(cluster, Producer, {"compression.type": codec}), time.time() * 1e3
    for n, (key, value) in enumerate((key, value) for key in contents for value in contents):
        headers = [("same", key), ("same", value), ("", b"")]
        producer.produce(source, value, key, n % 2, timestamp=int(now_ms) - n, headers=headers)
    assert producer.flush(60) == 0

    printed = millrace(f"consume {source} --until end -o json")
    assert base64.b64encode(contents[-1]) in printed
    millrace(f"produce {copy} --input json -z {codec}", stdin=printed)

    def read(name: str) -> list[tuple]:
        with contextlib.closing(librdkafka(cluster, Consumer, {"group.id": name})) as consumer:
            consumer.assign([TopicPartition(name, n, 0) for n in range(2)])
            found = consumer.consume(len(contents) ** 2, 60)
        return sorted(
            (m.partition(), m.offset(), m.timestamp(), m.key(), m.value(), m.headers())
            for m in found
        )

    original = read(source)
    assert (len(original), read(copy)) == (len(contents) ** 2, original)


def test_records_go_by_choice_or_in_turn(millrace, topic):
    name = topic(3)
    for acks in ("all", "1", "0"):
        millrace(f"produce {name} --acks {acks}", stdin=lines(range(30)))
    millrace(f"produce {name} --partition 2", stdin=b"\xef\xbb\xbfa\r\n\r\nb")
    ends = lambda: [p["end"] for p in millrace.json(f"topic describe {name}")["partitions"]]  # noqa: E731
    eventually("every record", lambda: ends() == [30, 30, 33])
    assert {"a", "", "b"} < set(values(millrace.records(f"{name} --partition 2")))
    assert "partition 3" in millrace.refusal(f"produce {name} --partition 3", stdin=b"a")


def test_a_batch_is_split_and_a_record_that_is_too_large_is_counted(millrace, topic):
    name = topic(1, "--set max.message.bytes=2000")
    sent = lines(range(500), 100)
    line = millrace.refusal(f"produce {name}", stdin=sent + lines(range(1), 3000) + b"after")
    assert "MessageTooLarge" in line
    assert "500 were acknowledged and 2 were not" in line
    assert millrace(f"consume {name} --until end") == sent


def test_reading_starts_at_an_offset_a_time_or_the_end(millrace, topic):
    name, now_ms = topic(), int(time.time() * 1000)
    records = [{"value": str(n), "timestamp": now_ms - (5 - n) * HOUR_MS} for n in range(5)]
    millrace(f"produce {name} --input json", stdin=as_json(records))
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(records[1]["timestamp"] / 1000))
    for place, expected in {"start": "01234", "3": "34", "150m": "34", stamp: "1234"}.items():
        assert values(millrace.records(name, f"--from={place}")) == list(expected)
    for place in ("end", "1m"):
        assert millrace.records(name, f"--from={place}") == []
    assert millrace(f"consume {name} --count 2 --poll-interval 100ms") == b"0\n1\n"


def test_only_committed_transactions_are_read(cluster, millrace, topic):
    name = topic()
    producer = librdkafka(cluster, Producer, {"transactional.id": name})
    producer.init_transactions(60)
    ends = {"a": producer.commit_transaction, "b": producer.abort_transaction}
    for value in "abac":
        producer.begin_transaction()
        producer.produce(name, value)
        assert producer.flush(60) == 0
        ends.get(value, lambda _: None)(60)
    assert values(millrace.records(name)) == list("aa")
    assert values(millrace.records(f"{name} --uncommitted")) == list("abac")


def test_a_group_resumes_from_what_was_written_out(cluster, millrace, topic):
    name = topic(3)
    millrace(f"produce {name}", stdin=lines(range(30)))
    with (
        Path("/dev/full").open("wb") as full,
        millrace.running(f"consume {name} -g {name}", stdout=full) as consumer,
    ):
        assert consumer.wait(60) == 1
    limits = ("-n 7", "-n 11", "--until end")
    parts = [millrace(f"consume {name} -g {name} {limit}") for limit in limits]
    assert [len(part.split()) for part in parts] == [7, 11, 12]
    assert sorted(map(int, b"".join(parts).split())) == list(range(30))
    assert cluster.admin.group_offsets(name, name) == [10, 10, 10]


def test_a_group_is_shared_with_librdkafka_and_a_pattern_finds_new_topics(cluster, millrace, topic):
    name = topic(4)
    other = librdkafka(cluster, Consumer, {"group.id": name, "heartbeat.interval.ms": 200})
    with millrace.running(f"consume --regex {name}.* --group {name}") as ours:
        with contextlib.closing(other):
            other.subscribe([name])
            eventually("a share", lambda: not other.poll(0.1) and len(other.assignment()) == 2)
            assert "members: stop" in millrace.refusal(f"group reset {name} --to end --yes")
            assert len(millrace.json(f"group describe {name}")["members"]) == 2
        millrace(f"topic create {name}-new --partitions 1")
        millrace(f"produce {name}-new", stdin=b"late")
        assert ours.stdout.readline() == b"late\n"
        ours.send_signal(signal.SIGINT)
        assert ours.wait(60) == 0
    assert cluster.admin.group_offsets(name, f"{name}-new") == [1]


def test_a_group_is_described_reset_and_deleted(cluster, millrace, topic):
    name, then_ms = topic(), int(time.time() * 1000) - HOUR_MS
    records = [{"value": str(n), "timestamp": then_ms} for n in range(10)]
    millrace(f"produce {name} --input json", stdin=as_json(records))
    millrace(f"group reset {name} --topic {name} --to 4 --yes")
    cluster.admin.delete_records(name, 1)
    (found,) = millrace.json(f"group describe {name}")["partitions"]
    assert [found[key] for key in ("committed", "end", "lag", "lead")] == [4, 10, 6, 3]
    assert 3600 <= found["lagSeconds"] <= time.time() - then_ms / 1000
    assert [row["lag"] for row in millrace.json("group list") if row["group"] == name] == [6]

    plan = millrace.json(f"group reset {name} --to end --dry-run")
    assert (plan[0]["to"], cluster.admin.group_offsets(name, name)) == (10, [4])
    with millrace.running(f"group describe {name} --watch -o json") as watch:
        assert json.loads(watch.stdout.readline())["lag"] == 6
        millrace(f"group reset {name} --to end --yes")
        eventually("no lag", lambda: json.loads(watch.stdout.readline())["verdict"] == "ok")
    millrace(f"group delete {name} --yes")
    assert "GroupIdNotFound" in millrace.refusal(f"group describe {name}")


def test_a_topic_is_described_altered_and_deleted(cluster, millrace, topic):
    name = topic(2, "--set retention.ms=5000 --set segment.ms=9000")
    assert "TopicAlreadyExists" in millrace.refusal(f"topic create {name}")
    assert "InvalidConfig" in millrace.refusal(f"topic alter {name} -p 9 --set retention.ms=soon")
    millrace(f"topic alter {name} --partitions 3 --unset segment.ms --set retention.ms=7000")

    def shape() -> tuple:
        described = millrace.json(f"topic describe {name}")
        return len(described["partitions"]), described["config"]

    eventually("the change", lambda: shape() == (3, {"retention.ms": "7000"}))
    assert [row["partitions"] for row in millrace.json("topic list") if row["name"] == name] == [3]
    status = millrace.json("cluster status")
    assert status["clusterId"] == cluster.admin.cluster_id()
    assert {broker["id"] for broker in status["brokers"]} == cluster.admin.brokers()

    assert "UnknownTopic" in millrace.refusal(f"topic delete {name} absent --yes")
    millrace(f"topic delete {name} --yes")
    eventually("the deletion", lambda: name not in cluster.admin.topics())
    assert "UnknownTopic" in millrace.refusal(f"consume {name}")
