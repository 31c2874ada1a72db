"""Single writes, for tests that look at each answer."""

from confluent_kafka import KafkaException, Producer

from harness import clients


class Writer:
    def __init__(self, bootstrap: str, topic: str, settings: dict | None = None):
        self._topic = topic
        self._producer = Producer(clients.settings(bootstrap, {"linger.ms": 0, **(settings or {})}))

    def write(self, value: bytes, partition: int = 0, **fields) -> int:
        """Returns the record's offset, or raises the broker's error."""
        answers = []
        self._producer.produce(
            self._topic,
            value,
            partition=partition,
            on_delivery=lambda *answer: answers.append(answer),
            **fields,
        )
        assert self._producer.flush(60) == 0, "the write was never answered"
        error, message = answers[0]
        if error:
            raise KafkaException(error)
        return message.offset()
