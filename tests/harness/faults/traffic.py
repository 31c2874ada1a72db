"""The clients of a run: idempotent producers, and a group's consumer that commits."""

import functools
import time
from collections.abc import Callable, Sequence

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from harness import clients
from harness.faults.ledger import Commits, Ledger, Write
from harness.history import Record
from harness.loops import Loops

TOPIC = "t"
PARTITIONS = 6
RECORDS_PER_S = 300
# Short, so that a fault of a few seconds makes clients give up on requests and send them again.
TIMEOUT_S = 2
IMPATIENT = {
    "socket.timeout.ms": TIMEOUT_S * 1000,
    "socket.connection.setup.timeout.ms": TIMEOUT_S * 1000,
    "retry.backoff.max.ms": 300,
    "log_level": 0,
}


class Source:
    """A producer that writes to each partition in turn, and never gives a record up."""

    def __init__(
        self, bootstrap: str, ledgers: Sequence[Ledger], name: int, codec: str, per_s: float
    ):
        overrides = {
            "acks": "all",
            "enable.idempotence": True,
            "enable.gapless.guarantee": True,
            "message.timeout.ms": 0,
            "request.timeout.ms": TIMEOUT_S * 1000,
            "compression.type": codec,
        }
        self._producer = Producer(clients.settings(bootstrap, IMPATIENT | overrides))
        self._ledgers, self._name, self._round_s = ledgers, name, PARTITIONS / per_s
        self.is_paused = False
        self.is_idle = False
        self.rounds = 0
        self.acknowledged = [0] * PARTITIONS

    def step(self) -> None:
        is_paused = self.is_paused
        if not is_paused:
            for partition in range(PARTITIONS):
                write = Write(self._name, partition, self.rounds)
                done = functools.partial(self._delivered, write)
                self._producer.produce(
                    TOPIC, write.value(), write.key(), partition, on_delivery=done
                )
            self.rounds += 1
        time.sleep(self._round_s)
        self._producer.poll(0)
        self.is_idle = is_paused and min(self.acknowledged) == self.rounds

    def backlog_s(self) -> float:
        """How many seconds' worth of writes the slowest partition has not acknowledged."""
        return (self.rounds - min(self.acknowledged)) * self._round_s

    def _delivered(self, write: Write, error: KafkaError | None, message: Message) -> None:
        assert not error, f"{write} failed: {error}"
        self._ledgers[write.partition].acknowledge(write, message.offset())
        self.acknowledged[write.partition] += 1


class Member:
    """A group's only consumer.

    A commit would cover up the loss of the one before. So it commits one partition at a time, and
    only once it has fetched all the group's offsets and found them as they should be.
    """

    def __init__(self, bootstrap: str, ledgers: Sequence[Ledger]):
        overrides = {
            "session.timeout.ms": 6000,
            "heartbeat.interval.ms": 500,
            "fetch.wait.max.ms": 200,
            "auto.offset.reset": "earliest",
            "check.crcs": True,
        }
        self._consumer = group_client(bootstrap, "busy", overrides)
        self._consumer.subscribe([TOPIC])
        self._ledgers = ledgers
        self._turn = 0
        self.commits = Commits(PARTITIONS)
        self.positions = [0] * PARTITIONS
        self.obstacle: Exception | None = None

    def step(self) -> None:
        for message in self._consumer.consume(10_000, 0.05):
            # The client recovers by itself. What it skips in doing so is a gap in the ledger.
            if message.error():
                self.obstacle = KafkaException(message.error())
                continue
            record = Record(message.offset(), message.key(), message.value())
            self._ledgers[message.partition()].read(record)
            self.positions[message.partition()] = record.offset + 1
        try:
            # A deposed leader may return stale data. A loss lasts, and stops the commits.
            self.commits.judge(committed(self._consumer))
            self._turn = (self._turn + 1) % PARTITIONS
            self._commit(self._turn, self.positions[self._turn])
        except (AssertionError, KafkaException) as error:
            self.obstacle = error

    def close(self) -> None:
        self._consumer.close()

    def _commit(self, partition: int, offset: int) -> None:
        started = time.monotonic()
        try:
            commit(self._consumer, {partition: offset})
        except KafkaException:
            self.commits.doubt(partition, offset)
            raise
        self.commits.acknowledge(partition, offset)
        # The client does not say whether it had to send the request twice.
        if time.monotonic() - started > TIMEOUT_S / 2:
            self.commits.doubt(partition, offset)


class Traffic:
    def __init__(self, bootstrap: str):
        self.ledgers = [Ledger(partition) for partition in range(PARTITIONS)]
        codecs = ["none", "lz4"]
        self._sources = [
            Source(bootstrap, self.ledgers, name, codec, RECORDS_PER_S / len(codecs))
            for name, codec in enumerate(codecs)
        ]
        self.member = Member(bootstrap, self.ledgers)
        self._loops = Loops()
        self._loops.start(*(client.step for client in [*self._sources, self.member]))

    def await_writes(self) -> None:
        """Waits until each producer has had a new record acknowledged on every partition."""
        marks = [source.rounds + 1 for source in self._sources]
        self._await(
            "new writes on every partition",
            lambda: all(min(s.acknowledged) > m for s, m in zip(self._sources, marks, strict=True)),
        )

    def await_service(self) -> None:
        """Waits until every partition has new writes, and the group has read and committed."""
        self.await_writes()
        end = sum(min(source.acknowledged) for source in self._sources)
        self._await(
            "the consumer to read the new writes", lambda: min(self.member.positions) >= end
        )
        mark = self.member.commits.count + 1
        self._await("a commit", lambda: self.member.commits.count > mark)

    def is_stalled(self) -> bool:
        """Whether each producer has waited for some partition long enough to give a request up."""
        return all(source.backlog_s() > TIMEOUT_S + 1 for source in self._sources)

    def pause(self) -> None:
        """Waits until all that was sent is acknowledged and consumed, and a commit has followed."""
        for source in self._sources:
            source.is_paused = True
        self._await("the last acknowledgement", lambda: all(s.is_idle for s in self._sources))
        end = sum(source.rounds for source in self._sources)
        mark = self.member.commits.count + 1
        self._await("the consumer to catch up", lambda: min(self.member.positions) >= end)
        self._await("a commit", lambda: self.member.commits.count > mark)

    def resume(self) -> None:
        for source in self._sources:
            source.is_paused = False
        self.await_writes()

    def close(self) -> None:
        self._loops.stop()
        self.member.close()
        self._loops.check()

    def _await(self, what: str, probe: Callable[[], bool]) -> None:
        def state() -> str:
            return (
                f"sent and acknowledged {[(s.rounds, s.acknowledged) for s in self._sources]}, "
                f"read {self.member.positions}, the consumer last met {self.member.obstacle!r}"
            )

        self._loops.wait(what, probe, state, 120)


def group_client(bootstrap: str, group: str, overrides: dict | None = None) -> Consumer:
    own = {"group.id": group, "enable.auto.commit": False, **(overrides or {})}
    return Consumer(clients.settings(bootstrap, IMPATIENT | own))


def commit(consumer: Consumer, offsets: dict[int, int]) -> None:
    wanted = [TopicPartition(TOPIC, *pair) for pair in offsets.items()]
    _raise_errors(consumer.commit(offsets=wanted, asynchronous=False))


def committed(consumer: Consumer) -> list[int | None]:
    found = consumer.committed([TopicPartition(TOPIC, n) for n in range(PARTITIONS)], TIMEOUT_S)
    _raise_errors(found)
    return [answer.offset if answer.offset >= 0 else None for answer in found]


def _raise_errors(answers: Sequence[TopicPartition]) -> None:
    for answer in answers:
        if answer.error:
            raise KafkaException(answer.error)
