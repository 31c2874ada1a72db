"""The two clusters, set up alike."""

from pathlib import Path

from harness.kafka import KafkaCluster
from harness.millrace import ProcessCluster

RACKS = ["a", "b", "c"]

_BOTH = {
    "default.replication.factor": 3,
    "min.insync.replicas": 2,
    "replica.lag.time.max.ms": 30000,
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
    "group.initial.rebalance.delay.ms": 0,
}

# Otherwise the first write to each new replicated partition waits for up to a second.
_KAFKA_PACE = {"replica.fetch.wait.max.ms": 100, "replica.fetch.backoff.ms": 20}
# Otherwise a transaction outlives its timeout by up to ten seconds.
_KAFKA_PACE["transaction.abort.timed.out.transaction.cleanup.interval.ms"] = 200


def kafka(folder: Path) -> KafkaCluster:
    return KafkaCluster(folder, settings=_BOTH | _KAFKA_PACE, racks=RACKS)


def millrace(folder: Path) -> ProcessCluster:
    cluster = ProcessCluster(folder, settings=_BOTH)
    # Kafka does not balance. The scenarios crowd broker 0, so balancing would move leaders of
    # the internal topics at some time in the run, and every marker shows that leader's epoch.
    cluster.coordinator.command.append("--balancing=off")
    for broker, rack in zip(cluster.brokers, RACKS, strict=True):
        broker.command.append(f"--rack={rack}")
    return cluster
