"""Checked clients that depend on more than a log's records: transactions, and compaction."""

import contextlib
import time
from collections.abc import Callable

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from harness import clients, contents
from harness.admin import Admin
from harness.loops import Loops
from harness.waiting import eventually

PARTITIONS = 3
PAUSE_S = 0.1
SLOW_S = 1


class Transactions:
    """Each writes its number to every partition and to a group's offset. Every third aborts."""

    TOPIC = GROUP = "transactional"

    def __init__(self, bootstrap: str):
        self._bootstrap = bootstrap
        Admin(bootstrap).create_topic(self.TOPIC, PARTITIONS, config={"segment.ms": 600_000})
        self._producer = self._new_producer()
        with self._group_client() as consumer:
            self._group = consumer.consumer_group_metadata()
        self._committed: list[int] = []
        self.steps = 0

    def step(self) -> None:
        producer, number, started = self._producer, self.steps, time.monotonic()
        producer.begin_transaction()
        try:
            for partition in range(PARTITIONS):
                producer.produce(self.TOPIC, b"%d" % number, partition=partition)
            offsets = [TopicPartition(self.TOPIC, 0, number)]
            _until_done(lambda s: producer.send_offsets_to_transaction(offsets, self._group, s))
            if number % 3 == 1:
                producer.flush(120)
                _until_done(producer.abort_transaction)
            else:
                _until_done(producer.commit_transaction)
                self._committed.append(number)
        except KafkaException as error:
            if not error.args[0].txn_requires_abort():
                raise
            _until_done(producer.abort_transaction)
        # librdkafka keeps one epoch for all its transactions. A request that it gave up on could
        # still arrive and end a later one, as on Kafka, unless a new producer fences it.
        if time.monotonic() - started > SLOW_S:
            self._producer = self._new_producer()
        self.steps += 1
        time.sleep(PAUSE_S)

    def verify(self) -> None:
        expected = [(p, number) for p in range(PARTITIONS) for number in self._committed]

        def read(isolation: str) -> list[tuple[int, int]]:
            records = contents.read(self._bootstrap, self.TOPIC, isolation)
            return [(record.partition, int(record.value)) for record in records]

        def has_ended() -> bool:
            """The markers follow the commit's response."""
            found = read("read_committed")
            assert found == expected, f"they differ in {sorted(set(found) ^ set(expected))}"
            offsets = Admin(self._bootstrap).group_offsets(self.GROUP, self.TOPIC)
            return offsets == self._committed[-1:]

        eventually("exactly the committed transactions", has_ended)
        assert set(read("read_uncommitted")) > set(expected), "no transaction was aborted"

    def _new_producer(self) -> Producer:
        settings = {
            "transactional.id": "load",
            "transaction.timeout.ms": 600_000,
            "socket.timeout.ms": 3 * SLOW_S * 1000,
            "request.timeout.ms": 3 * SLOW_S * 1000,
            # Once librdkafka has bootstrapped again, it waits for ever for a group coordinator
            # whose connection it has discarded.
            "metadata.recovery.strategy": "none",
        }
        producer = Producer(clients.settings(self._bootstrap, settings))
        _until_done(producer.init_transactions)
        return producer

    def _group_client(self) -> contextlib.closing[Consumer]:
        settings = clients.settings(self._bootstrap, {"group.id": self.GROUP})
        return contextlib.closing(Consumer(settings))


class Table:
    """A compacted topic. Each step adds a key, updates one and deletes one that never returns."""

    TOPIC = "compacted"

    def __init__(self, bootstrap: str):
        self._bootstrap = bootstrap
        config = {
            "cleanup.policy": "compact",
            "segment.ms": 2000,
            "min.cleanable.dirty.ratio": 0,
            "delete.retention.ms": 10_000,
        }
        Admin(bootstrap).create_topic(self.TOPIC, PARTITIONS, config=config)
        settings = {
            "enable.idempotence": True,
            "message.timeout.ms": 0,
            "request.timeout.ms": 3000,
            "socket.timeout.ms": 3000,
        }
        self._producer = Producer(clients.settings(bootstrap, settings))
        self._live: dict[bytes, bytes] = {}
        self._written = 0
        self.steps = 0

    def step(self) -> None:
        value = b"%d" % self.steps
        self._write(b"added %d" % self.steps, value)
        self._write(b"updated %d" % (self.steps % 10), value)
        self._write(b"added %d" % (self.steps // 2), None)
        assert self._producer.flush(120) == 0, "a write was never acknowledged"
        self.steps += 1
        time.sleep(PAUSE_S)

    def verify(self) -> None:
        def is_compacted() -> bool:
            records = contents.read(self._bootstrap, self.TOPIC)
            last = {record.key: record.value for record in records}
            found.append({key: value for key, value in last.items() if value is not None})
            return len(records) < self._written

        found: list[dict[bytes, bytes]] = []
        eventually("compaction", is_compacted)
        for table in found:
            assert table == self._live, f"they differ in {table.items() ^ self._live.items()}"

    def _write(self, key: bytes, value: bytes | None) -> None:
        def delivered(error: KafkaError | None, _: Message) -> None:
            assert not error, f"the write of {key} failed: {error}"

        self._producer.produce(self.TOPIC, value, key, on_delivery=delivered)
        self._written += 1
        if value is None:
            self._live.pop(key, None)
        else:
            self._live[key] = value


class StatefulLoad:
    """Runs both beside a test."""

    def __init__(self, bootstrap: str):
        self._clients = [Transactions(bootstrap), Table(bootstrap)]
        self._start()

    def await_progress(self) -> None:
        """Waits until each has finished two steps that began after this call."""
        marks = [client.steps + 3 for client in self._clients]
        self._loops.wait(
            "transactions and compacted writes",
            lambda: all(it.steps >= mark for it, mark in zip(self._clients, marks, strict=True)),
            lambda: f"steps {[client.steps for client in self._clients]}, short of {marks}",
            120,
        )

    def verify(self) -> None:
        """Pauses the clients meanwhile."""
        self.close()
        for client in self._clients:
            client.verify()
        self._start()

    def close(self) -> None:
        self._loops.stop()
        self._loops.check()

    def _start(self) -> None:
        self._loops = Loops()
        self._loops.start(*(client.step for client in self._clients))


def _until_done(call: Callable[[float], None]) -> None:
    """Repeats a transactional call, which takes a timeout, for as long as the client allows."""

    def attempt() -> bool:
        try:
            call(30)
        except KafkaException as error:
            if error.args[0].retriable():
                raise AssertionError(error) from error
            raise
        return True

    eventually("a transactional call", attempt, 120)
