"""The cluster that the tests share: Millrace, or Apache Kafka to confirm what they expect."""

import os
from pathlib import Path

from harness.admin import Admin
from harness.kafka import KafkaCluster
from harness.millrace import ProcessCluster
from harness.secured import SecuredCluster, SecuredKafka
from harness.waiting import eventually

RACKS = ["a", "b", "c"]

# Broker 0 is also Kafka's only controller.
EXPENDABLE = {1, 2}

_SETTINGS = {
    "auto.create.topics.enable": "false",
    "default.replication.factor": 3,
    "group.initial.rebalance.delay.ms": 0,
    # No shorter: librdkafka also takes it as the timeout of each heartbeat.
    "group.consumer.heartbeat.interval.ms": 500,
}

# These make Kafka do what Millrace does unasked, and about as soon.
_KAFKA_SETTINGS = {
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 5000,
    "group.consumer.min.heartbeat.interval.ms": 500,
    "leader.imbalance.check.interval.seconds": 2,
    "log.cleaner.backoff.ms": 500,
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
}


def unstarted(folder: Path) -> KafkaCluster | ProcessCluster:
    if _is_against_kafka():
        return KafkaCluster(folder, settings=_SETTINGS | _KAFKA_SETTINGS, racks=RACKS)
    cluster = ProcessCluster(folder, settings=_SETTINGS)
    for broker, rack in zip(cluster.brokers, RACKS, strict=True):
        broker.command.append(f"--rack={rack}")
    return cluster


def unstarted_secured(
    folder: Path, user: str, size: int, settings: dict | None = None, advertised: dict | None = None
) -> SecuredKafka | SecuredCluster:
    """Kafka has one broker whatever the size, and must know beforehand who will use PLAIN."""
    settings = _SETTINGS | {"default.replication.factor": 1} | (settings or {})
    if _is_against_kafka():
        return SecuredKafka(folder, user, settings | _KAFKA_SETTINGS, advertised)
    return SecuredCluster(folder, size, settings, advertised)


def replica(cluster: KafkaCluster | ProcessCluster, broker: int, topic: str) -> Path:
    """The directory of the topic's first partition."""
    if isinstance(cluster, KafkaCluster):
        return cluster.folder / f"kafka-{broker}" / f"{topic}-0"
    return cluster.replica(broker, cluster.admin.topic_id(topic), 0)


def await_rest(cluster: KafkaCluster | ProcessCluster, topic: str | None = None) -> None:
    """Waits until each broker says that the topic, or every topic, has no leader left to move."""

    def at_rest(admin: Admin) -> bool:
        topics = admin.topics(internal=True)
        for name in [topic] if topic else topics:
            assert name in topics
            for partition in topics[name]:
                assert partition.in_sync == set(partition.replicas), name
                assert partition.leader == partition.replicas[0], name
        return True

    for admin in map(Admin, cluster.addresses):
        eventually("preferred leaders, and all replicas in sync", lambda a=admin: at_rest(a), 120)


def _is_against_kafka() -> bool:
    against = os.environ.get("MILLRACE_TEST_AGAINST", "millrace")
    assert against in ("millrace", "kafka"), (
        f"MILLRACE_TEST_AGAINST is {against}, not millrace or kafka"
    )
    return against == "kafka"
