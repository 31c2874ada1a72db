"""After a power cut on all replicas, no group skips a new record and no transaction stays open.

The tests share one power cut. The topics "lossy" and "short" lose the last 10 of their 20 records,
and "intact" loses nothing. Live consumers are paused until the new records have been written, so
their old position is then within the log of "lossy", and past the end of "short".
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from types import SimpleNamespace

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from harness import clients, segments
from harness.metrics import Page
from harness.millrace import ProcessCluster
from harness.process import kill_together
from harness.reader import assigned
from harness.waiting import eventually
from harness.writer import Writer

OLD = [b"old %d" % n for n in range(20)]
NEW = [b"new %d" % n for n in range(15)]
WRITTEN = {"lossy": NEW, "short": NEW[:5], "intact": NEW}
# No setting of librdkafka's: `Member` then commits and pauses at bare offsets, as older clients do.
NO_EPOCHS = {"epochs": False}
COOPERATIVE = {"partition.assignment.strategy": "cooperative-sticky"}
# Each live group: its topic, its consumer's settings, and how many old records it commits.
LIVE = {
    "eager": ("lossy", NO_EPOCHS, 20),
    "cooperative": ("lossy", NO_EPOCHS | COOPERATIVE, 20),
    "uncommitted": ("lossy", NO_EPOCHS, 5),
    "never-committed": ("lossy", NO_EPOCHS | {"auto.offset.reset": "earliest"}, 0),
    "out-of-range": ("short", NO_EPOCHS, 20),
    "out-of-range-epochs": ("short", {}, 5),
    "epochs": ("lossy", {}, 20),
    "epochs-uncommitted": ("lossy", {}, 5),
    "kip-848": ("lossy", {"group.protocol": "consumer"}, 20),
    "kip-848-uncommitted": ("lossy", {"group.protocol": "consumer"}, 5),
    "intact": ("intact", NO_EPOCHS, 20),
    "intact-epochs": ("intact", {}, 20),
}


class Member(threading.Thread):
    """It commits each record that it reads, but for the old ones past `committed_count`."""

    def __init__(
        self, bootstrap: str, group: str, topic: str, settings: dict, committed_count: int
    ):
        super().__init__(daemon=True)
        self.values, self.fatal_errors, self.assignments = [], [], 0
        self._uncommitted, self._stopping = OLD[committed_count:], threading.Event()
        own = {"group.id": group, "enable.auto.commit": False, "auto.offset.reset": "latest"}
        own |= settings
        self._has_epochs = own.pop("epochs", True)
        self._consumer = Consumer(clients.settings(bootstrap, own))
        self._calls = queue.Queue()
        self._partitions = [TopicPartition(topic, 0)]
        self._consumer.subscribe([topic], on_assign=self._count_assignment)
        self.start()

    def run(self) -> None:
        while not self._stopping.is_set():
            if not self._calls.empty():
                self._calls.get()(self._partitions)
                self._calls.task_done()
            if (message := self._consumer.poll(0.2)) is None:
                continue
            try:
                if message.error():
                    raise KafkaException(message.error())
                if message.value() not in self._uncommitted:
                    self._commit(message)
            except KafkaException as error:
                self.fatal_errors += [error] if error.args[0].fatal() else []
            if not message.error():
                self.values.append(message.value())
        self._consumer.close()

    def await_values(self, values: list[bytes]) -> None:
        def has_all() -> bool:
            skipped = [value for value in values if value not in self.values]
            assert not skipped, skipped
            return True

        eventually("every record", has_all, 45)
        assert not self.fatal_errors

    def pause(self) -> None:
        self._call(self._pause)

    def resume(self) -> None:
        self._call(self._consumer.resume)

    def close(self) -> None:
        self._stopping.set()
        self.join(60)

    def _commit(self, message) -> None:
        position = TopicPartition(message.topic(), 0, message.offset() + 1)
        if self._has_epochs:
            position = TopicPartition(
                message.topic(), 0, position.offset, "", message.leader_epoch()
            )
        self._consumer.commit(offsets=[position], asynchronous=False)

    def _pause(self, partitions: list[TopicPartition]) -> None:
        self._consumer.pause(partitions)
        if not self._has_epochs:
            self._consumer.seek(TopicPartition(partitions[0].topic, 0, len(OLD)))

    def _call(self, method: Callable) -> None:
        """A consumer must be used by one thread only."""
        self._calls.put(method)
        eventually("the consumer's thread", lambda: not self._calls.unfinished_tasks)

    def _count_assignment(self, _consumer, partitions) -> None:
        self.assignments += bool(partitions)


def write(cluster, topic: str, values: list[bytes]) -> None:
    """Each record is a batch of its own."""
    writer = Writer(cluster.bootstrap, topic)
    for value in values:
        writer.write(value)


def begin(cluster, name: str) -> Producer:
    """Opens a transaction with one record. The topic and the transactional id share the name."""
    settings = {"transactional.id": name, "transaction.timeout.ms": 600_000}
    producer = Producer(clients.settings(cluster.bootstrap, settings))
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(name, name.encode())
    assert producer.flush(60) == 0
    return producer


def cut_logs(cluster, topic_id: str, is_lost: Callable[[segments.Batch], bool]) -> None:
    """Every replica of the topic loses its first such batch, and all after it."""
    cut_count = 0
    for data in cluster.data:
        for segment in (data / "logs" / topic_id).rglob("*.log"):
            position = 0
            for batch in segments.batches_of(segment, may_be_torn=True):
                if is_lost(batch):
                    os.truncate(segment, position)
                    cut_count += 1
                    break
                position += len(batch.data)
    assert cut_count == 3


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        cluster = ProcessCluster(tmp_path_factory.mktemp("loss"))
        stack.enter_context(contextlib.closing(cluster))
        _, *metrics = cluster.serve_metrics()
        cluster.start()
        admin, topics = cluster.admin, [*WRITTEN, "unmarked", "forgotten", "running", "regressed"]
        for topic in topics:
            admin.create_topic(topic, 1)
        for topic in WRITTEN:
            admin.await_in_sync(topic)
            write(cluster, topic, OLD)
        for group in ["stopped", "reset"]:
            admin.commit_offsets(group, "lossy", [20])
        members = {}
        for group, (topic, settings, committed_count) in LIVE.items():
            if committed_count:
                admin.commit_offsets(group, topic, [0])
            member = Member(cluster.bootstrap, group, topic, settings, committed_count)
            members[group] = stack.enter_context(contextlib.closing(member))

        begin(cluster, "unmarked").abort_transaction(60)
        eventually("the marker", lambda: admin.end_offsets("unmarked") == [2])
        begin(cluster, "forgotten")
        for _ in range(3):
            begin(cluster, "regressed").commit_transaction(60)
        eventually("the markers", lambda: admin.end_offsets("regressed") == [6])
        running = begin(cluster, "running")
        for member in members.values():
            member.await_values(OLD)
            member.pause()
        topics += ["__consumer_offsets", "__transaction_state"]
        ids = {topic: admin.topic_id(topic) for topic in topics}
        for topic in topics:
            admin.await_in_sync(topic)

        kill_together(cluster.processes)
        for topic in ["lossy", "short"]:
            cut_logs(cluster, ids[topic], lambda batch: batch.first_offset == 10)
        cut_logs(cluster, ids["unmarked"], lambda batch: batch.first_offset == 1)
        cut_logs(cluster, ids["__transaction_state"], lambda batch: b"forgotten" in batch.data)
        cut_logs(
            cluster,
            ids["__transaction_state"],
            lambda batch: b"regressed" in batch.data and batch.first_offset > 0,
        )
        cluster.start()
        for topic in topics:
            admin.await_in_sync(topic)
        for topic, values in WRITTEN.items():
            write(cluster, topic, values)
        for member in members.values():
            member.resume()
        assert admin.end_offsets("lossy") == [25]
        yield SimpleNamespace(cluster=cluster, metrics=metrics, members=members, running=running)


def test_a_stopped_group_reads_every_new_record(after):
    lag = "millrace_group_lag_records"
    eventually("the lag", lambda: Page(*after.metrics).series(lag, group="stopped"))
    assert Page(*after.metrics).value(lag, group="stopped") == len(NEW)
    with contextlib.closing(Member(after.cluster.bootstrap, "stopped", "lossy", {}, 0)) as member:
        member.await_values(NEW)
        assert member.values == NEW


@pytest.mark.parametrize("group", LIVE)
def test_a_live_consumer_reads_every_new_record(after, group):
    member, (topic, *_) = after.members[group], LIVE[group]
    member.await_values(WRITTEN[topic])
    admin = after.cluster.admin
    eventually("its commit", lambda: admin.group_offsets(group, topic) == admin.end_offsets(topic))
    assert member.assignments <= 2, "it rejoins at most once"


def test_a_crash_that_loses_nothing_costs_a_consumer_with_leader_epochs_nothing(after):
    member = after.members["intact-epochs"]
    member.await_values(NEW)
    assert member.values == OLD + NEW


def read_committed(cluster, topic: str, last: bytes) -> list[bytes]:
    settings, values = {"isolation.level": "read_committed"}, []
    with contextlib.closing(assigned(cluster.bootstrap, topic, [0], settings)) as consumer:

        def has_last() -> bool:
            values.extend(it.value() for it in consumer.consume(10, 0.2) if not it.error())
            return last in values

        eventually(f"{last} to be readable", has_last, 45)
    return values


@pytest.mark.parametrize("topic", ["unmarked", "forgotten"])
def test_a_transaction_that_lost_its_marker_or_its_record_is_aborted(after, topic):
    write(after.cluster, topic, [b"later"])
    assert read_committed(after.cluster, topic, b"later") == [b"later"]


def test_a_transactional_id_that_lost_its_last_epochs_can_be_used_at_once(after):
    begin(after.cluster, "regressed").commit_transaction(60)
    write(after.cluster, "regressed", [b"later"])
    assert read_committed(after.cluster, "regressed", b"later") == [b"regressed"] * 4 + [b"later"]


def test_a_transaction_that_is_only_slow_still_commits(after):
    write(after.cluster, "forgotten", [b"searched"])
    read_committed(after.cluster, "forgotten", b"searched")
    after.running.commit_transaction(60)
    write(after.cluster, "running", [b"later"])
    assert read_committed(after.cluster, "running", b"later") == [b"running", b"later"]


def test_an_administrators_reset_stands_across_a_failover(after):
    cluster = after.cluster
    assert cluster.admin.group_offsets("reset", "lossy") == [10]
    cluster.admin.commit_offsets("reset", "lossy", [20])
    for member in after.members.values():
        member.close()
    # By Kafka's hash of the group's id.
    home = sum(ord(letter) * 31**n for n, letter in enumerate(reversed("reset"))) % 50
    leader = cluster.admin.partitions("__consumer_offsets")[home].leader
    cluster.brokers[leader].terminate()
    cluster.brokers[leader].start()
    cluster.admin.await_in_sync("__consumer_offsets")
    assert cluster.admin.group_offsets("reset", "lossy") == [20]
