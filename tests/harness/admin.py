"""Topics and metadata, as a Kafka client sees them."""

import base64
import struct
from collections.abc import Mapping
from dataclasses import dataclass

from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

from harness import clients
from harness.waiting import eventually


@dataclass(frozen=True)
class Partition:
    leader: int
    replicas: list[int]
    in_sync: set[int]


class Admin:
    """Every call makes a new connection, so no result comes from a client's cache."""

    def __init__(self, bootstrap: str, security: Mapping[str, str] | None = None):
        self.bootstrap = bootstrap
        self._security = {**(security or {}), "bootstrap.servers": bootstrap}

    def create_topic(
        self,
        name: str,
        partitions: int,
        replicas: int = 3,
        config: Mapping[str, object] | None = None,
        timeout_s: float = 30,
    ) -> None:
        text = {key: str(value) for key, value in (config or {}).items()}
        topic = NewTopic(name, partitions, replicas, config=text)
        client = self._client()
        client.create_topics([topic], request_timeout=timeout_s)[name].result()

    def create_topic_on(self, name: str, replicas: list[list[int]]) -> None:
        """With each partition's brokers given."""
        topic, client = NewTopic(name, len(replicas), replica_assignment=replicas), self._client()
        client.create_topics([topic], request_timeout=30)[name].result()

    def delete_topic(self, name: str) -> None:
        client = self._client()
        client.delete_topics([name], request_timeout=30)[name].result()

    def add_partitions(self, topic: str, total: int) -> None:
        client = self._client()
        client.create_partitions([NewPartitions(topic, total)], request_timeout=30)[topic].result()

    def set_config(self, topic: str, key: str, value: object) -> None:
        entry = ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        client = self._client()
        client.incremental_alter_configs([resource], request_timeout=30)[resource].result()

    def config(self, topic: str) -> dict[str, str]:
        resource, client = ConfigResource("topic", topic), self._client()
        found = client.describe_configs([resource], request_timeout=30)[resource].result()
        return {key: entry.value for key, entry in found.items()}

    def delete_records(self, topic: str, below: int) -> None:
        """Of the first partition."""
        partition, client = TopicPartition(topic, 0, below), self._client()
        (answer,) = client.delete_records([partition], request_timeout=30).values()
        answer.result()

    def commit_offsets(self, group: str, topic: str, offsets: list[int]) -> None:
        partitions = [TopicPartition(topic, n, offset) for n, offset in enumerate(offsets)]
        request = ConsumerGroupTopicPartitions(group, partitions)
        errors: list[KafkaError] = []

        def reaches_coordinator() -> bool:
            client = self._client()
            future = client.alter_consumer_group_offsets([request], request_timeout=30)[group]
            errors[:] = [p.error for p in future.result().topic_partitions if p.error]
            return all(error.code() != KafkaError.NOT_COORDINATOR for error in errors)

        # A broker may be named the group coordinator before it has heard so itself. The protocol
        # leaves the retry to the client, and librdkafka's admin client leaves it to its caller.
        eventually(f"the group coordinator of {group}", reaches_coordinator)
        assert errors == []

    def group_offsets(self, group: str, topic: str) -> list[int]:
        request, client = ConsumerGroupTopicPartitions(group), self._client()
        answer = client.list_consumer_group_offsets([request], request_timeout=30)[group].result()
        found = sorted((p.partition, p.offset) for p in answer.topic_partitions if p.topic == topic)
        return [offset for _, offset in found]

    def brokers(self) -> set[int]:
        return set(self._metadata().brokers)

    def racks(self) -> dict[int, str | None]:
        client = self._client()
        return {n.id: n.rack for n in client.describe_cluster(request_timeout=30).result().nodes}

    def cluster_id(self) -> str:
        return self._metadata().cluster_id

    def topics(self, internal: bool = False) -> dict[str, list[Partition]]:
        return {
            name: [
                Partition(partition.leader, partition.replicas, set(partition.isrs))
                for _, partition in sorted(topic.partitions.items())
            ]
            for name, topic in self._metadata().topics.items()
            if internal or not name.startswith("__")
        }

    def partitions(self, topic: str) -> list[Partition]:
        topics = self.topics(internal=True)
        assert topic in topics
        return topics[topic]

    def topic_id(self, topic: str) -> str:
        """In URL-safe base64, as Kafka prints it."""
        client = self._client()
        found = client.describe_topics(TopicCollection([topic]), request_timeout=30)[topic].result()
        uuid = found.topic_id
        raw = struct.pack(
            ">qq", uuid.get_most_significant_bits(), uuid.get_least_significant_bits()
        )
        return base64.urlsafe_b64encode(raw).decode().rstrip("=")

    def start_offsets(self, topic: str) -> list[int]:
        return eventually("start offsets", lambda: self._offsets(topic, OffsetSpec.earliest()))

    def end_offsets(self, topic: str) -> list[int]:
        return eventually("end offsets", lambda: self._offsets(topic, OffsetSpec.latest()))

    def await_in_sync(self, topic: str, timeout_s: float = 90) -> list[Partition]:
        """Waits until every partition has a leader, and all its replicas are in the ISR."""

        def healthy() -> list[Partition]:
            partitions = self.partitions(topic)
            for partition in partitions:
                assert partition.leader in partition.in_sync, partition
                assert partition.in_sync == set(partition.replicas), partition
            return partitions

        return eventually(f"all replicas of {topic} to be in sync", healthy, timeout_s)

    def _offsets(self, topic: str, spec: OffsetSpec) -> list[int]:
        wanted = [TopicPartition(topic, n) for n in range(len(self.partitions(topic)))]
        client = self._client()
        answers = client.list_offsets(dict.fromkeys(wanted, spec), request_timeout=10)
        try:
            return [answers[partition].result().offset for partition in wanted]
        except KafkaException as error:
            # Leaders move; the caller asks again, and reports this if it lasts.
            raise AssertionError(error) from error

    def _metadata(self):
        def ask():
            try:
                return self._client().list_topics(timeout=2)
            except KafkaException as error:
                raise AssertionError(error) from error

        return eventually(f"metadata from {self.bootstrap}", ask)

    def _client(self) -> AdminClient:
        return AdminClient(clients.settings(self.bootstrap, self._security))
