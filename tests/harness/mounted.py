"""A client that has nothing but the files of a StreamUser's Secret."""

import re
from pathlib import Path

from confluent_kafka import KafkaError, Producer

from harness import clients
from harness.waiting import eventually

_REFUSALS = {KafkaError._AUTHENTICATION, KafkaError._SSL}


class Mounted:
    """Takes `librdkafka.conf` as it is, when this is made."""

    def __init__(self, folder: Path | str, bootstrap: str | None = None):
        lines = Path(folder, "librdkafka.conf").read_text(encoding="utf-8").splitlines()
        self.settings = dict(line.split("=", 1) for line in lines)
        self.bootstrap = bootstrap or self.settings["bootstrap.servers"]
        self.settings["bootstrap.servers"] = self.bootstrap

    def write(self, topic: str, partitions: int = 3) -> str:
        """One record to each partition, over new connections. Returns "ok", or the first error."""
        outcomes = []

        def refused(error: KafkaError) -> None:
            if error.code() in _REFUSALS:
                outcomes.append(error.name())
            # In TLS 1.3 the server rejects a certificate only after the client's handshake is over.
            elif alert := re.search(r"alert (certificate \w+|unknown ca)", error.str()):
                outcomes.append(alert[1])

        producer = self._producer({"error_cb": refused})
        for partition in range(partitions):
            producer.produce(
                topic,
                b"x",
                partition=partition,
                on_delivery=lambda error, _: outcomes.append(error.name() if error else "ok"),
            )

        def outcome() -> str | None:
            producer.poll(0.05)
            failures = (it for it in outcomes if it != "ok")
            return next(failures, "ok" if len(outcomes) == partitions else None)

        try:
            return eventually(f"an answer from {self.bootstrap}", outcome)
        finally:
            producer.purge()
            producer.flush(0)

    def is_throttled(self, topic: str, size_bytes: int, client_id: str = "any") -> bool:
        """Whether the response to one such record tells the client to wait."""
        waits, errors = [], []
        producer = self._producer({"client.id": client_id, "throttle_cb": waits.append})
        producer.produce(
            topic, bytes(size_bytes), partition=0, on_delivery=lambda error, _: errors.append(error)
        )
        producer.flush(60)
        assert errors == [None]
        return any(it.throttle_time > 0 for it in waits)

    def brokers(self) -> set[str]:
        found = self._producer({}).list_topics(timeout=30).brokers.values()
        return {f"{it.host}:{it.port}" for it in found}

    def _producer(self, overrides: dict) -> Producer:
        return Producer(clients.settings(self.bootstrap, self.settings | overrides))
