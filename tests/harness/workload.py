"""The durability check: write through a fault, then find exactly what was acknowledged."""

import contextlib
import functools
import time
from collections.abc import Callable

from confluent_kafka import Producer

from harness import clients
from harness.admin import Admin
from harness.history import Record, numbered, verify
from harness.loops import Loops
from harness.reader import Reader, read_all

RECORDS = 100_000

# Until `finish`, the number sent approaches this share of the total, and never reaches it: the
# writes start fast, and outlast a fault of any length.
_SHARE_BEFORE_FINISH = 0.8
_HALF_SENT_AFTER_S = 4


class Workload(contextlib.AbstractContextManager):
    """Writes numbered records to an empty topic, with acks=all and idempotence, while tailing it.

    A test calls `await_progress` before a fault and after it, which proves that the fault landed
    among the writes, and then `finish`.
    """

    def __init__(
        self,
        bootstrap: str,
        topic: str,
        total: int = RECORDS,
        producer: dict | None = None,
        security: dict | None = None,
    ):
        self._bootstrap, self._topic, self._total = bootstrap, topic, total
        self._security = security
        self._partitions = len(Admin(bootstrap, security).partitions(topic))
        self._passing_errors: list[str] = []
        overrides = {
            "error_cb": lambda error: self._passing_errors.append(str(error)),
            "acks": "all",
            # Its refreshes of metadata outlast the workload, and would bring back a deleted topic.
            "allow.auto.create.topics": False,
            "enable.idempotence": True,
            "enable.gapless.guarantee": True,
            "request.timeout.ms": 5000,
            "queue.buffering.max.messages": total,
            **(security or {}),
            **(producer or {}),
        }
        self._producer = Producer(clients.settings(bootstrap, overrides))
        self._tail = Reader(bootstrap, topic, [0] * self._partitions, security)
        self._sent = 0
        self._offsets: dict[int, int] = {}
        self._newest_acknowledged = [-1] * self._partitions
        self._loops = Loops()
        self._finishing = False
        self._started = time.monotonic()
        self._loops.start(self._write, self._tail.poll)

    def await_progress(self, timeout_s: float = 120) -> int:
        """Waits until each partition has acknowledged a record that was sent after this call.

        Returns how many are acknowledged so far.
        """
        mark = self._sent + 1
        self._await(
            "new writes on every partition",
            lambda: min(self._newest_acknowledged) >= mark,
            timeout_s,
        )
        assert self._sent < self._total, "the writes were over"
        return len(self._offsets)

    def finish(self) -> int:
        """Writes the rest, and verifies the tail and a fresh read. Returns how many were read."""
        self._finishing = True
        self._await("the last acknowledgement", lambda: len(self._offsets) == self._total, 240)
        self._loops.stop()
        self._loops.check()
        acknowledged = self.acknowledged()
        self.verify_stored()
        self._tail.read_to([len(records) for records in acknowledged.values()])
        verify(acknowledged, self._tail.history)
        return sum(map(len, self._tail.history.values()))

    def passing_errors(self) -> list[str]:
        """What the producer and the tail were told of, and got over by themselves."""
        return self._passing_errors + self._tail.passing_errors

    def verify_stored(self) -> None:
        verify(self.acknowledged(), read_all(self._bootstrap, self._topic, self._security))

    def acknowledged(self) -> dict[int, list[Record]]:
        history = {partition: [] for partition in range(self._partitions)}
        for number, offset in sorted(self._offsets.items()):
            history[number % self._partitions].append(Record(offset, *numbered(number)))
        return history

    def __exit__(self, *_) -> None:
        self._loops.stop()
        self._producer.purge()
        self._producer.flush(0)
        self._tail.close()

    def _write(self) -> None:
        elapsed_s = time.monotonic() - self._started
        share = _SHARE_BEFORE_FINISH * elapsed_s / (elapsed_s + _HALF_SENT_AFTER_S)
        due = self._total if self._finishing else int(self._total * share)
        for number in range(self._sent, min(due, self._sent + 1000)):
            key, value = numbered(number)
            done = functools.partial(self._delivered, number)
            partition = number % self._partitions
            self._producer.produce(self._topic, value, key, partition, on_delivery=done)
            self._sent = number + 1
        self._producer.poll(0.002)

    def _delivered(self, number: int, error, message) -> None:
        if error:
            self._loops.failures.append(f"record {number}: {error}")
        else:
            self._offsets[number] = message.offset()
            self._newest_acknowledged[message.partition()] = number

    def _await(self, what: str, probe: Callable[[], bool], timeout_s: float) -> None:
        def state() -> str:
            return (
                f"{self._sent} sent, {len(self._offsets)} acknowledged, "
                f"the newest by partition {self._newest_acknowledged}"
            )

        self._loops.wait(what, probe, state, timeout_s)
