"""One test's topics, groups and drivers, on the shared cluster."""

import contextlib
import secrets
from pathlib import Path

from confluent_kafka import KafkaException, Producer

from harness import clients
from harness.admin import Admin
from harness.history import History, Record, numbered
from harness.workload import Workload
from interop import brokers
from interop.clients import FRANZ_GO, Client
from interop.driver import Driver
from interop.group import Group


class Stage(contextlib.ExitStack):
    """On exit it ends its clients and deletes its topics, so that no later test pays for them."""

    def __init__(self, cluster, folder: Path):
        super().__init__()
        self.cluster, self.folder = cluster, folder
        self.bootstrap = cluster.bootstrap
        self.admin = Admin(self.bootstrap)
        self._prefix = f"test-{secrets.token_hex(4)}"
        self.callback(self._delete_topics)
        # Not confluent-kafka, whose group requests can crash the process that makes them.
        self._observer = self.driver(FRANZ_GO)

    def name(self, label: str) -> str:
        """For a topic or a group: one that no other test uses."""
        return f"{self._prefix}-{label}"

    def topic(
        self, label: str = "topic", partitions: int = 4, replicas: int = 3, config=None
    ) -> str:
        name = self.name(label)
        self.admin.create_topic(name, partitions, replicas, config, timeout_s=120)
        brokers.await_rest(self.cluster, name)
        return name

    def group(self, label: str = "group") -> Group:
        return self._closing(Group(self.name(label), self.bootstrap, self.folder, self._observer))

    def driver(self, client: Client) -> Driver:
        return self._closing(Driver(client, self.bootstrap, self.folder / f"{client}.log"))

    def flow(self, topic: str) -> Workload:
        """Records that keep coming until `finish`."""
        # With more in flight, librdkafka can acknowledge a retried record without its offset.
        producer = {"max.in.flight": 1}
        return self.enter_context(Workload(self.bootstrap, topic, total=5000, producer=producer))

    def fill(self, topic: str, each: int = 10) -> History:
        """Writes `each` numbered records to every partition of an empty topic."""
        producer = Producer(clients.settings(self.bootstrap, {"enable.idempotence": True}))
        written, errors = {}, []
        for partition in range(len(self.admin.partitions(topic))):
            written[partition] = [Record(n, *numbered(partition * each + n)) for n in range(each)]
            for _, key, value in written[partition]:
                producer.produce(
                    topic, value, key, partition, on_delivery=lambda e, _: errors.append(e)
                )
        producer.flush(60)
        assert errors == [None] * each * len(written)
        return written

    def _closing(self, thing):
        return self.enter_context(contextlib.closing(thing))

    def _delete_topics(self) -> None:
        for topic in self.admin.topics():
            if topic.startswith(self.name("")):
                # The test itself may have deleted it, and this broker not have heard yet.
                with contextlib.suppress(KafkaException):
                    self.admin.delete_topic(topic)
