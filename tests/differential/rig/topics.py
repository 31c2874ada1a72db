"""Makes and changes topics without a record, and waits until every broker knows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from uuid import UUID

from differential.rig.cluster import Cluster
from differential.rig.codec import Struct

TIMEOUT_MS = 30_000
OFFSETS = "__consumer_offsets"
ODD_NAMES = ["", ".", "..", "../up", "a/b", "with space", "naïve-話題", "nul\0", "x" * 250]


@dataclass(frozen=True)
class Topic:
    name: str
    id: UUID


def missing(c: Cluster, name: str = "missing") -> Topic:
    topic = Topic(c.name(name), UUID(bytes=c.name(name).encode().ljust(16)[:16]))
    c.alias(topic.id, name)
    return topic


def named(*names: str | None) -> list[dict]:
    return [{"Name": name} for name in names]


def spec(
    name: str,
    replicas: Sequence[Sequence[int]] = ((0,),),
    config: Mapping[str, object] | None = None,
) -> dict:
    """One topic of a CreateTopics request. `replicas` lists each partition's brokers."""
    return {
        "Name": name,
        "NumPartitions": -1,
        "ReplicationFactor": -1,
        "Assignments": [{"PartitionIndex": n, "BrokerIds": ids} for n, ids in enumerate(replicas)],
        "Configs": [
            {"Name": key, "Value": None if value is None else str(value)}
            for key, value in (config or {}).items()
        ],
    }


def create(
    c: Cluster,
    name: str = "t",
    replicas: Sequence[Sequence[int]] = ((0,),),
    config: Mapping[str, object] | None = None,
) -> Topic:
    answer = c.ask("CreateTopics", Topics=[spec(c.name(name), replicas, config)]).Topics[0]
    assert answer.ErrorCode == 0, answer
    return await_ready(c, name, len(replicas))


def await_ready(c: Cluster, name: str, partitions: int = 1) -> Topic:
    full = c.name(name)
    c.topics.append(full)

    def is_led(broker: int) -> bool:
        found = describe(c, full, broker).Partitions
        if len(found) != partitions or any(p.LeaderId < 0 for p in found):
            return False
        # Kafka's brokers list a partition before they have opened its log.
        led = [p.PartitionIndex for p in found if p.LeaderId == broker]
        asked = [
            {"Name": full, "Partitions": [{"PartitionIndex": n, "Timestamp": -1} for n in led]}
        ]
        ends = c.ask("ListOffsets", broker, ReplicaId=-1, Topics=asked).Topics if led else []
        return all(p.ErrorCode == 0 for topic in ends for p in topic.Partitions)

    c.wait_everywhere(f"the topic {name}", is_led)
    topic = Topic(full, describe(c, full).TopicId)
    c.alias(topic.id, name)
    return topic


def describe(c: Cluster, name: str, broker: int = 0) -> Struct:
    asked = [{"Name": name}]
    return c.ask("Metadata", broker, Topics=asked, AllowAutoTopicCreation=False).Topics[0]


def delete(c: Cluster, topic: Topic) -> None:
    answer = c.ask("DeleteTopics", Topics=[{"Name": topic.name}], TimeoutMs=TIMEOUT_MS)
    assert answer.Responses[0].ErrorCode == 0, answer
    await_gone(c, topic)


def await_gone(c: Cluster, topic: Topic) -> None:
    c.wait_everywhere("the deletion", lambda b: describe(c, topic.name, b).ErrorCode == 3)


def settle(c: Cluster) -> None:
    """Waits until the brokers have acted on all the changes that they already show.

    Kafka applies changes in order, but shows each in Metadata before its logs and its group
    coordinator have heard of it. Once a later change shows, they have.
    """
    create(c, f"marker{len(c.topics)}")
