"""Debezium on Kafka Connect, and MirrorMaker 2 between Millrace and Apache Kafka."""

import contextlib
import functools
import json

import pytest

from harness import ports
from harness.admin import Admin
from harness.history import numbered
from harness.kafka import KafkaCluster
from harness.postgres import Postgres
from harness.reader import read_all
from harness.waiting import eventually
from harness.writer import Writer
from interop import brokers
from interop.connect import Worker, mirror_maker
from interop.isolated import COMMITTED, IsolatedReader
from interop.stage import Stage

PARTITIONS, EACH = 2, 50


@pytest.fixture
def start():
    """Starts a server, and ends it after the test."""
    with contextlib.ExitStack() as stack:

        def started(server):
            stack.callback(server.close)
            server.start()
            return server

        yield started


@pytest.fixture
def cluster(start, tmp_path):
    """Not the shared one, where Connect's own topics would stay behind."""
    return start(brokers.unstarted(tmp_path))


@pytest.fixture
def stage(cluster, tmp_path):
    with Stage(cluster, tmp_path) as stage:
        yield stage


def test_debezium_streams_each_change_of_a_table_once(stage, start, tmp_path):
    database = start(Postgres(tmp_path))
    worker = start(Worker(tmp_path, stage.bootstrap))
    database.execute(
        "CREATE TABLE stock (id int PRIMARY KEY, item text);"
        "INSERT INTO stock VALUES (1, 'flour'), (2, 'bran')"
    )
    config = {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "database.hostname": ports.HOST,
        "database.port": database.port,
        "database.user": "postgres",
        "database.dbname": "postgres",
        "plugin.name": "pgoutput",
        "topic.prefix": "mill",
        "topic.creation.default.partitions": 1,
        "topic.creation.default.replication.factor": 3,
        "exactly.once.support": "required",
    }
    worker.wait_until("it was healthy", lambda: worker.ask("GET", "/health"), 120)
    worker.ask("PUT", "/connectors/stock/config", config)
    worker.await_states("stock", "RUNNING", "RUNNING")
    topic, expected = "mill.public.stock", []
    worker.wait_until("it had made the topic", lambda: topic in stage.admin.topics())
    reader = IsolatedReader(stage, topic, COMMITTED)

    def await_changes(*more: tuple) -> None:
        def arrived() -> bool:
            assert [change(*it) for it in reader.so_far()] == expected
            return True

        expected.extend(more)
        worker.wait_until(f"the changes {more}", arrived)

    await_changes(("r", 1, "flour"), ("r", 2, "bran"))
    database.execute(
        "INSERT INTO stock VALUES (3, 'gröats');"
        "UPDATE stock SET item = 'meal' WHERE id = 1;"
        "DELETE FROM stock WHERE id = 2"
    )
    await_changes(("c", 3, "gröats"), ("u", 1, "meal"), ("d", 2, None), ("tombstone", 2, None))

    # A new task knows its place only from the offsets that the last one left in Millrace.
    worker.ask("PUT", "/connectors/stock/stop")
    worker.await_states("stock", "STOPPED")
    database.execute("INSERT INTO stock VALUES (4, 'malt')")
    worker.ask("PUT", "/connectors/stock/resume")
    await_changes(("c", 4, "malt"))


def change(key: str, value: str) -> tuple:
    event = json.loads(value) if value else {"op": "tombstone", "after": None}
    return event["op"], json.loads(key)["id"], (event["after"] or {}).get("item")


def test_mirror_maker_copies_a_topic_and_a_groups_place_each_way(cluster, start, tmp_path):
    (tmp_path / "other").mkdir()
    other = KafkaCluster(tmp_path / "other", 1, {"group.initial.rebalance.delay.ms": 0})
    sides = {"kafka": start(other).bootstrap, "millrace": cluster.bootstrap}
    flows = [("kafka", "millrace", "orders"), ("millrace", "kafka", "invoices")]
    for source, _, topic in flows:
        admin = Admin(sides[source])
        admin.create_topic(topic, PARTITIONS, -1, {"retention.ms": 123_456_789})
        fill(sides[source], topic, range(EACH))
        # MirrorMaker looks for groups when it starts, and then rarely.
        commit(admin, topic, 0)
    driver = start(mirror_maker(tmp_path, sides, {f"{a}->{b}": topic for a, b, topic in flows}))

    def is_copied(source: str, target: str, topic: str, each: int) -> bool:
        original = read_all(sides[source], topic)
        assert [len(it) for it in original.values()] == [each] * PARTITIONS
        assert read_all(sides[target], f"{source}.{topic}") == original
        return True

    for source, target, topic in flows:
        flow, admin, copy = (source, target, topic), Admin(sides[target]), f"{source}.{topic}"
        driver.wait_until(f"{topic} was copied", lambda f=flow: is_copied(*f, EACH), 180)
        assert admin.config(copy)["retention.ms"] == "123456789"
        fill(sides[source], topic, range(EACH, 2 * EACH))
        driver.wait_until(f"{topic} was followed", lambda f=flow: is_copied(*f, 2 * EACH))

        # MirrorMaker forgets older pairs of offsets, so only the end is translated exactly.
        commit(Admin(sides[source]), topic, 2 * EACH)
        offsets = functools.partial(admin.group_offsets, f"{topic}-readers", copy)
        driver.wait_until("the group followed", lambda o=offsets: o() == [2 * EACH] * PARTITIONS)


def commit(admin: Admin, topic: str, offset: int) -> None:
    """A new Kafka cluster rejects this until it has loaded its groups."""
    place = (f"{topic}-readers", topic, [offset] * PARTITIONS)
    eventually("a commit", lambda: admin.commit_offsets(*place) is None)


def fill(bootstrap: str, topic: str, numbers: range) -> None:
    writer = Writer(bootstrap, topic, {"enable.idempotence": True})
    for number in numbers:
        for partition in range(PARTITIONS):
            key, value = numbered(number * PARTITIONS + partition)
            writer.write(value, partition, key=key)
