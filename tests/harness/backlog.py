"""Old records for a replica to copy, and the rate at which it does."""

import time
from collections.abc import Callable

from confluent_kafka import Producer

from harness import clients
from harness.waiting import eventually

MIB = 1 << 20


def fill(bootstrap: str, topic: str, partitions: int, mib: int) -> None:
    producer = Producer(clients.settings(bootstrap, {"acks": "all", "batch.size": 64 << 10}))
    for n in range(mib * 64):
        producer.produce(topic, bytes(MIB // 64), partition=n % partitions)
    assert producer.flush(60) == 0


def verify_rate(copied_bytes: Callable[[], int], rate: int) -> None:
    """Within a tenth of it. A busy machine can only lower it, so the best spell counts for that."""
    eventually("the copying to begin", copied_bytes)
    samples = []
    for _ in range(25):
        samples.append((time.monotonic(), copied_bytes(), time.monotonic()))
        time.sleep(0.5)

    def between(first: tuple, last: tuple) -> float:
        return (last[1] - first[1]) / (last[2] - first[0]) / rate

    whole, best = between(samples[0], samples[-1]), max(map(between, samples, samples[8:]))
    print(f"copied at {whole:.3f} of the throttle")
    assert whole <= 1.1
    assert best >= 0.9
