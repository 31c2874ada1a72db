"""A real client that writes steadily through a fault, and times each acknowledgement."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Sequence

from confluent_kafka import Producer

from bench import loads
from bench.systems import System
from harness.waiting import eventually

_PARTITIONS = 12


class Probe:
    """librdkafka with its default timeouts and backoffs, on twelve partitions of these topics."""

    def __init__(self, system: System, topics: Sequence[str], interval_s: float = 0.01):
        self._system, self._interval_s = system, interval_s
        self._before = {topic: sum(system.admin.end_offsets(topic)) for topic in topics}
        self._targets = list(zip(itertools.cycle(topics), range(_PARTITIONS)))
        # For each target, when each record was sent and when it was acknowledged.
        self._times: dict[tuple, list[tuple[float, float]]] = {it: [] for it in self._targets}
        self._errors: list[object] = []
        self._sent: Counter[str] = Counter()
        self._is_done = threading.Event()
        settings = {"bootstrap.servers": system.cluster.bootstrap, "enable.idempotence": True}
        self._producer = Producer({**settings, "log_level": 2})
        self._thread = threading.Thread(target=self._write)

    def __enter__(self) -> "Probe":
        self._thread.start()
        self.resumed_s(time.monotonic())
        return self

    def __exit__(self, failure, *_) -> None:
        self._is_done.set()
        self._thread.join()
        if not failure:
            assert (self._producer.flush(120), self._errors) == (0, [])
            for topic, sent in self._sent.items():
                records = self._before[topic] + sent
                loads.generate(self._system.address, topic, producers=0, records=records)

    def resumed_s(self, since: float) -> float:
        """How long it takes until every partition has acknowledged a record sent after `since`."""

        def firsts() -> list[float]:
            assert not self._errors, self._errors
            found = [[acked for sent, acked in it if sent >= since] for it in self._times.values()]
            return [acks[0] for acks in found] if all(found) else []

        return max(eventually("writes to every partition", firsts, 300)) - since

    def longest_wait_s(self, since: float) -> float:
        """That any record has had for its acknowledgement."""
        self.resumed_s(time.monotonic())
        times = itertools.chain.from_iterable(self._times.values())
        return max(acked - sent for sent, acked in times if sent >= since)

    def _write(self) -> None:
        while not self._is_done.is_set():
            now = time.monotonic()
            for topic, partition in self._targets:
                note = self._noter(self._times[topic, partition], now)
                self._producer.produce(topic, b"x" * 100, partition=partition, on_delivery=note)
                self._sent[topic] += 1
            while (left_s := now + self._interval_s - time.monotonic()) > 0:
                self._producer.poll(max(left_s, 0.001))

    def _noter(self, times: list[tuple[float, float]], sent: float):
        def note(error, _) -> None:
            if error:
                self._errors.append(error)
            else:
                times.append((sent, time.monotonic()))

        return note
