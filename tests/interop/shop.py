"""An application that writes three kinds of topic and reads them in a group."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from harness import clients
from harness.contents import Record, record

TOPICS = ("orders", "prices", "payments")
PARTITIONS = 3
GROUP = "shop"
_CODECS = ("gzip", "snappy", "lz4", "zstd", "none")


class Shop:
    """It keeps its notes from one run to the next."""

    def __init__(self):
        # The values that were acknowledged; of payments, those whose transactions were committed.
        self.written: dict[str, list[bytes]] = {topic: [] for topic in TOPICS}
        self.handled: list[tuple[str, Record]] = []
        self._numbers, self._is_closed = itertools.count(), False
        self._stop_writing, self._stop_reading = threading.Event(), threading.Event()

    def start(self, bootstrap: str) -> None:
        self._stop_writing.clear()
        self._stop_reading.clear()
        pool = ThreadPoolExecutor()
        self._writers = [pool.submit(it, bootstrap) for it in (self._write, self._transact)]
        self._reader = pool.submit(self._read, bootstrap)
        pool.shutdown(wait=False)

    def stop_reading(self) -> None:
        self._stop_reading.set()
        self._reader.result(120)

    def stop_writing(self) -> None:
        self._stop_writing.set()
        for writer in self._writers:
            writer.result(120)

    def close(self) -> None:
        self._is_closed = True
        self._stop_writing.set()
        self._stop_reading.set()

    def progress(self) -> list[int]:
        """It fails if a writer has."""
        for done in (it for it in self._writers if it.done()):
            done.result()
        return [len(it) for it in self.written.values()]

    def _write(self, bootstrap: str) -> None:
        settings = [{"enable.idempotence": True, "compression.type": it} for it in _CODECS]
        producers = [Producer(clients.settings(bootstrap, it)) for it in settings]
        failures = []

        def note(error, it) -> None:
            (failures if error else self.written[it.topic()]).append(error or it.value())

        for producer in itertools.cycle(producers):
            if self._stop_writing.wait(0.02):
                break
            for topic in ("orders", "prices") * 5:
                n = next(self._numbers)
                headers = [("trace", str(n)), ("empty", None)]
                value = f"{n} {'x' * 200}"
                producer.produce(topic, value, f"k{n % 50}", headers=headers, on_delivery=note)
            producer.poll(0)
        assert ([it.flush(90) for it in producers], failures) == ([0] * len(producers), [])

    def _transact(self, bootstrap: str) -> None:
        producer = Producer(clients.settings(bootstrap, {"transactional.id": "payments"}))
        _patiently(producer.init_transactions)
        for turn in itertools.count():
            if self._stop_writing.wait(0.02):
                break
            values = [b"%d" % next(self._numbers) for _ in range(PARTITIONS)]
            producer.begin_transaction()
            for partition, value in enumerate(values):
                producer.produce("payments", value, partition=partition)
            producer.flush(90)
            try:
                if turn % 3:
                    _patiently(producer.commit_transaction)
                    self.written["payments"] += values
                    continue
            except KafkaException as error:
                if not error.args[0].txn_requires_abort():
                    raise
            _patiently(producer.abort_transaction)

    def _read(self, bootstrap: str) -> None:
        # A missing offset must cause an error, and not a reset.
        reset = "error" if self.handled else "earliest"
        settings = {"group.id": GROUP, "enable.auto.commit": False, "auto.offset.reset": reset}
        consumer = Consumer(clients.settings(bootstrap, settings | {"socket.timeout.ms": 10_000}))
        # Of this run alone: a rebalance repeats nothing, and the next run has only the group's.
        places: dict[tuple[str, int], TopicPartition] = {}

        def resume(_, assigned) -> None:
            consumer.assign([places.get((it.topic, it.partition), it) for it in assigned])

        def has_committed() -> bool:
            try:
                answer = consumer.commit(offsets=list(places.values()), asynchronous=False)
            except KafkaException:
                return False
            return not any(it.error for it in answer)

        consumer.subscribe(list(TOPICS), on_assign=resume)
        try:
            while not (self._stop_reading.is_set() and (self._is_closed or has_committed())):
                batch = consumer.consume(500, 0.1)
                errors = [it.error() for it in batch if it.error()]
                assert KafkaError._AUTO_OFFSET_RESET not in [it.code() for it in errors], errors
                for it in (it for it in batch if not it.error()):
                    self.handled.append((it.topic(), record(it)))
                    place = (it.topic(), it.partition())
                    places[place] = TopicPartition(*place, it.offset() + 1)
                if batch:
                    consumer.commit()
        finally:
            consumer.close()


def _patiently(step) -> None:
    for _ in range(6):
        try:
            return step(20)
        except KafkaException as error:
            if not error.args[0].retriable():
                raise
            time.sleep(0.2)
    return step(20)
