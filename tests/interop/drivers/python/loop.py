"""Consumes, transforms and produces in transactions, as ../../test_exactly_once.py describes."""

import itertools
import json
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from contract import emit

T = TypeVar("T")

PATIENCE_S = 60

# `committed` passes these on without calling them retriable.
COORDINATOR_MOVING = {
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError._TRANSPORT,
}


class Loop:
    def __init__(self, bootstrap: str, options: dict):
        self._options = options
        self._random = random.Random(options["seed"])
        self._batch: list[Message] = []
        common = {"bootstrap.servers": bootstrap, "reconnect.backoff.max.ms": 500}
        reading = {
            "group.id": options["name"],
            "group.instance.id": options["name"],
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "isolation.level": "read_committed",
            "fetch.wait.max.ms": 50,
        }
        self._consumer = Consumer(common | reading)
        self._producer = Producer(common | {"transactional.id": options["name"]})

    def run(self) -> None:
        _retried(self._producer.init_transactions)
        # After a rebalance the consumer starts over from what is committed.
        self._consumer.subscribe([self._options["input"]], on_revoke=lambda *_: self._batch.clear())
        for number in itertools.count():
            self._fill_batch()
            transaction = f"{os.getpid()}-{number}"
            outcome = self._transact(transaction)
            emit(event=outcome, transaction=transaction, records=len(self._batch))
            if outcome != "committed":
                self._rewind()

    def _fill_batch(self) -> None:
        self._batch.clear()
        while len(self._batch) < self._options["batch"]:
            message = self._consumer.poll(0 if self._batch else 0.1)
            if message is None:
                if self._batch:
                    return
            elif error := message.error():
                if error.fatal():
                    raise KafkaException(error)
                print(error, file=sys.stderr)
            else:
                self._batch.append(message)

    def _transact(self, transaction: str) -> str:
        producer = self._producer
        producer.begin_transaction()
        try:
            self._send(transaction)
            if Path(self._options["hold"]).exists():
                emit(event="held", transaction=transaction, records=len(self._batch))
                threading.Event().wait()
            if self._random.random() >= self._options["abort_share"]:
                _retried(producer.commit_transaction)
                return "committed"
            outcome = "aborted"
        except KafkaException:
            traceback.print_exc()
            outcome = "failed"
        # After a fatal error this raises too, and ends the process.
        _retried(producer.abort_transaction)
        return outcome

    def _send(self, transaction: str) -> None:
        ends = {}
        for message in self._batch:
            value = f"{transaction} ".encode() + message.value().upper()
            partition = message.partition()
            self._producer.produce(self._options["output"], value, message.key(), partition)
            ends[partition] = message.offset() + 1
        # Or an abort would drop the records before any broker had them.
        self._producer.flush()
        offsets = [TopicPartition(self._options["input"], *end) for end in ends.items()]
        group = self._consumer.consumer_group_metadata()
        _retried(lambda: self._producer.send_offsets_to_transaction(offsets, group))

    def _rewind(self) -> None:
        """Asks the broker, so that records go missing if it kept an aborted one's offsets."""
        numbers = {message.partition() for message in self._batch}
        partitions = [TopicPartition(self._options["input"], number) for number in numbers]
        for position in _retried(lambda: self._consumer.committed(partitions, PATIENCE_S)):
            if position.error:
                raise KafkaException(position.error)
            position.offset = max(position.offset, 0)
            self._consumer.seek(position)


def _retried(call: Callable[[], T]) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        try:
            return call()
        except KafkaException as exception:
            (error,) = exception.args
            if not (error.retriable() or error.code() in COORDINATOR_MOVING):
                raise
            print(error, file=sys.stderr)
    return call()


if __name__ == "__main__":
    Loop(sys.argv[1], json.loads(sys.argv[2])).run()
