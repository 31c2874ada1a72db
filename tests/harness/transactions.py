"""A transactional application in a process of its own, which a test kills.

librdkafka's transactional calls can block for ever once their cluster is gone for good.
"""

import contextlib
import itertools
import multiprocessing

from confluent_kafka import Consumer, Producer, TopicPartition

from harness import clients
from harness.waiting import eventually


class Transactions(contextlib.AbstractContextManager):
    """Each writes its number to every partition, and commits it as the offset of the group "busy".

    Every fifth transaction is aborted. Another producer's transaction stays open throughout.
    """

    def __init__(self, bootstrap: str, topic: str, partitions: int):
        context = multiprocessing.get_context("spawn")
        self._committed = context.RawValue("q", 0)
        arguments = (bootstrap, topic, partitions, self._committed)
        self._process = context.Process(target=_run, args=arguments, daemon=True)
        self._process.start()

    def await_commits(self, count: int) -> int:
        """Waits for that many more transactions, and returns the number of the last commit."""
        wanted = self._committed.value + count
        eventually("commits", lambda: self._committed.value >= wanted, 120)
        return self._committed.value

    def __exit__(self, *_) -> None:
        self._process.kill()
        self._process.join()


def _run(bootstrap: str, topic: str, partitions: int, committed) -> None:
    # The timeout is longer than any test, so it does not end the open transaction.
    settings = {"transactional.id": "open", "transaction.timeout.ms": 900_000}
    left_open = Producer(clients.settings(bootstrap, settings))
    left_open.init_transactions(60)
    left_open.begin_transaction()
    left_open.produce(topic, b"-1", partition=0)
    assert left_open.flush(60) == 0

    producer = Producer(clients.settings(bootstrap, {"transactional.id": "busy"}))
    group = Consumer(clients.settings(bootstrap, {"group.id": "busy"}))
    producer.init_transactions(60)
    for number in itertools.count(1):
        producer.begin_transaction()
        for partition in range(partitions):
            producer.produce(topic, b"%d" % number, partition=partition)
            # Each record is written at its own time, so that a backup can fall between them.
            producer.flush(60)
        offsets = [TopicPartition(topic, 0, number)]
        producer.send_offsets_to_transaction(offsets, group.consumer_group_metadata(), 60)
        if number % 5 == 0:
            producer.abort_transaction(60)
        else:
            producer.commit_transaction(60)
            committed.value = number
