"""A producer for tests that inspect each response."""

from collections.abc import Iterable

from confluent_kafka import KafkaError, KafkaException, Producer

from harness import clients


class Writer:
    def __init__(self, bootstrap: str, topic: str, settings: dict | None = None):
        self._topic = topic
        self._producer = Producer(clients.settings(bootstrap, {"linger.ms": 0, **(settings or {})}))

    def write(self, value: bytes, partition: int = 0, **fields) -> int:
        """Returns the record's offset, or raises the broker's error."""
        [outcome] = self.attempt([{"value": value, "partition": partition, **fields}])
        if isinstance(outcome, KafkaError):
            raise KafkaException(outcome)
        return outcome

    def attempt(self, records: Iterable[dict]) -> list[int | KafkaError]:
        """Sends them together, and returns each one's offset or error."""
        outcomes = []
        for fields in records:
            self._producer.produce(
                self._topic,
                on_delivery=lambda error, it: outcomes.append(error or it.offset()),
                **fields,
            )
        assert self._producer.flush(60) == 0, "a write was never answered"
        return outcomes
