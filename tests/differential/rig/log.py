"""The requests that write and read partitions."""

from differential.rig.cluster import Cluster
from differential.rig.codec import Struct
from differential.rig.records import at, batch
from differential.rig.topics import TIMEOUT_MS, Topic

LATEST, EARLIEST, MAX_TIMESTAMP = -1, -2, -3
PLENTY = 1 << 20


def writing(topic: Topic, records: bytes | None, partition: int = 0) -> dict:
    data = [{"Index": partition, "Records": records}]
    return {"Name": topic.name, "TopicId": topic.id, "PartitionData": data}


def produce(
    c: Cluster, label: str | None, topic: Topic, records: bytes | None, partition: int = 0, **rest
) -> Struct:
    fields = {"Acks": -1, "TimeoutMs": TIMEOUT_MS} | rest
    return c.step(label, "Produce", TopicData=[writing(topic, records, partition)], **fields)


def append(c: Cluster, topic: Topic, records: bytes, partition: int = 0) -> None:
    answer = produce(c, None, topic, records, partition)
    assert answer.Responses[0].PartitionResponses[0].ErrorCode == 0, answer


def fill(c: Cluster, topic: Topic, partition: int = 0) -> None:
    """Offsets 0 to 2, 3 to 4 and 5 to 7. Times repeat and go back; the greatest is at 6."""
    for records in (batch(at(10, 20, 20)), batch(at(40, 30), "gzip"), batch(at(50, 70, 60))):
        append(c, topic, records, partition)


def reading(topic: Topic, offset: int = 0, partitions=(0,), **fields) -> dict:
    each = {"FetchOffset": offset, "PartitionMaxBytes": PLENTY} | fields
    wanted = [{"Partition": partition} | each for partition in partitions]
    return {"Topic": topic.name, "TopicId": topic.id, "Partitions": wanted}


def fetch(c: Cluster, label: str | None, *topics: dict, **rest) -> Struct:
    return c.step(label, "Fetch", Topics=topics, view=_by_topic, **rest)


class FetchSession:
    def __init__(self, c, label, *wanted, **rest):
        self.c, self.id, self.epoch = c, 0, 0
        self.id = self.next(label, *wanted, **rest).SessionId

    def next(self, label, *wanted, **rest):
        own = {"SessionId": self.id, "SessionEpoch": self.epoch}
        answer = fetch(self.c, label, *wanted, **own | rest)
        self.epoch += answer.ErrorCode == 0
        return answer


def _by_topic(answer: Struct) -> None:
    """Kafka starts a new entry for a topic whenever its partitions are not adjacent."""
    merged: dict[object, Struct] = {}
    for entry in answer.Responses:
        first = merged.setdefault(entry.get("Topic", entry.get("TopicId")), entry)
        if first is not entry:
            first.Partitions.extend(entry.Partitions)
    answer["Responses"] = list(merged.values())


def list_offsets(
    c: Cluster, label: str | None, name: str, timestamp: int, partitions=(0,), epoch=-1, **rest
) -> Struct:
    each = {"Timestamp": timestamp, "CurrentLeaderEpoch": epoch}
    asked = [{"Name": name, "Partitions": [{"PartitionIndex": n} | each for n in partitions]}]
    return c.step(label, "ListOffsets", Topics=asked, **{"ReplicaId": -1} | rest)


def trim(c: Cluster, label: str | None, name: str, offset: int, partitions=(0,), **rest) -> Struct:
    cuts = [{"PartitionIndex": n, "Offset": offset} for n in partitions]
    asked = [{"Name": name, "Partitions": cuts}]
    return c.step(label, "DeleteRecords", Topics=asked, TimeoutMs=TIMEOUT_MS, **rest)


def await_follower(c: Cluster, topic: Topic, broker: int, end: int, start: int = 0) -> None:
    """Waits until a follower knows that partition 0 is committed up to `end`."""

    def knows() -> bool:
        answer = c.ask("Fetch", broker, Topics=[reading(topic, start)])
        return answer.Responses[0].Partitions[0].HighWatermark == end

    c.wait(f"broker {broker} to serve up to {end}", knows)


def producer_id(c: Cluster) -> int:
    """Kafka's brokers return an error until they have fetched a block of ids."""

    def granted():
        answer = c.ask("InitProducerId", TransactionalId=None)
        return answer.ErrorCode == 0 and answer

    return c.wait("a producer id", granted).ProducerId
