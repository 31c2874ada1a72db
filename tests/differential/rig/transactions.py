"""A transactional producer at its coordinator, in either generation of the protocol (KIP-890)."""

from differential.rig import log
from differential.rig.cluster import BROKERS, Cluster
from differential.rig.codec import Struct
from differential.rig.groups import Group
from differential.rig.records import at, batch
from differential.rig.topics import TIMEOUT_MS, Topic

STATE = "__transaction_state"
TRANSACTION_KEY = 1
TRANSACTIONAL = 0x10
# So long that no transaction times out, however slow the machine.
LONG_MS = 600_000

_SECOND_GENERATION = {"Produce": 12, "EndTxn": 5, "TxnOffsetCommit": 5}
_LAST_FOR_CLIENTS = 3
# The coordinator is loading, is not available, or has yet to finish the last transaction.
_BUSY = {14, 15, 51}
_NOT_COORDINATOR = 16


def _codes(value) -> set[int]:
    if isinstance(value, list):
        return {code for item in value for code in _codes(item)}
    if isinstance(value, dict):
        own = {code for name, code in value.items() if name.endswith("ErrorCode")}
        return own | _codes(list(value.values()))
    return set()


def busy(answer: Struct) -> bool:
    return bool(_codes(answer) & _BUSY)


def succeeded(answer: Struct) -> bool:
    return _codes(answer) == {0}


def coordinator(c: Cluster, transactional_id: str) -> int:
    """Waits until it has loaded the id's partition and, since they ask it, all brokers know it."""

    def find() -> list[int]:
        key = {"KeyType": TRANSACTION_KEY, "CoordinatorKeys": [transactional_id]}
        found = [c.ask("FindCoordinator", broker, **key).Coordinators[0] for broker in c.brokers]
        assert succeeded(found), found
        state = c.ask("DescribeTransactions", found[0].NodeId, TransactionalIds=[transactional_id])
        assert not _codes(state) & {*_BUSY, _NOT_COORDINATOR}, state
        return [found[0].NodeId]

    return c.wait("a loaded transaction coordinator", find)[0]


class Producer:
    """It takes on the id and the epoch that it is given, and counts its sequences.

    Unless `old`, it speaks the generation that the version under test belongs to. In `pattern`,
    `{}` stands for the run's prefix. A request without a label must succeed.
    """

    def __init__(self, c: Cluster, name: str = "p", pattern: str | None = None, old: bool = False):
        self.c, self.name = c, name
        self.old = old or any(c.version(api) < first for api, first in _SECOND_GENERATION.items())
        self.key = c.name(name) if pattern is None else pattern.format(c.prefix)
        c.alias(self.key, name)
        self.broker = coordinator(c, self.key)
        self.elsewhere = (self.broker + 1) % len(BROKERS)
        self.id, self.epoch = -1, -1
        self._sequences: dict[tuple, int] = {}

    def step(self, label: str | None, api: str, **rest) -> Struct:
        version = self.c.version(api)
        if api == "AddPartitionsToTxn":
            version = min(version, _LAST_FOR_CLIENTS)
        elif self.old and api in _SECOND_GENERATION:
            version = min(version, _SECOND_GENERATION[api] - 1)
        answer = self.c.insist(label, api, busy, **{"to": self.broker, "version": version} | rest)
        assert label or succeeded(answer), answer
        return answer

    def _own(self) -> dict:
        return {"TransactionalId": self.key, "ProducerId": self.id, "ProducerEpoch": self.epoch}

    def _adopt(self, answer: Struct) -> None:
        if succeeded(answer) and "ProducerId" in answer:
            self.id, self.epoch = answer.ProducerId, answer.ProducerEpoch
            self.c.alias(self.id, self.name)

    def init(self, label: str | None = None, **rest) -> "Producer":
        fields = {"TransactionalId": self.key, "TransactionTimeoutMs": LONG_MS} | rest
        self._adopt(self.step(label, "InitProducerId", **fields))
        return self

    def add(self, label: str | None, wanted: dict[str, list[int]], **rest) -> Struct:
        fields = self._own() | {"Topics": [{"Name": n, "Partitions": p} for n, p in wanted.items()]}
        fields |= {name: rest.pop(name) for name in fields.keys() & rest}
        named = {f"V3AndBelow{name}": value for name, value in fields.items()}
        return self.step(label, "AddPartitionsToTxn", **named | rest)

    def produce(
        self, label: str | None, topic: Topic, partition: int = 0, header=None, **rest
    ) -> Struct:
        """Two records. `header` overrides fields of their batch."""
        own = {"Attributes": TRANSACTIONAL, "ProducerId": self.id, "ProducerEpoch": self.epoch}
        own |= header or {}
        stream = (topic, partition, own["ProducerId"], own["ProducerEpoch"])
        own.setdefault("BaseSequence", self._sequences.get(stream, 0))
        data = [log.writing(topic, batch(at(1, 2), **own), partition)]
        fields = {"to": 0, "TransactionalId": self.key, "Acks": -1, "TimeoutMs": TIMEOUT_MS} | rest
        answer = self.step(label, "Produce", TopicData=data, **fields)
        if succeeded(answer):
            self._sequences[stream] = max(own["BaseSequence"] + 2, self._sequences.get(stream, 0))
        return answer

    def write(self, label: str | None, topic: Topic, partition: int = 0, **rest) -> Struct:
        """As a client does: the first generation adds the partition itself."""
        if self.old:
            self.add(None, {topic.name: [partition]})
        return self.produce(label, topic, partition, **rest)

    def add_offsets(self, label: str | None, group: Group, **rest) -> Struct:
        return self.step(label, "AddOffsetsToTxn", **self._own() | {"GroupId": group.id} | rest)

    def commit_offsets(
        self,
        label: str | None,
        group: Group,
        topic: Topic,
        offset=5,
        partitions=(0,),
        metadata="",
        **rest,
    ) -> Struct:
        each = {"CommittedOffset": offset, "CommittedMetadata": metadata, "CommittedLeaderEpoch": 3}
        offsets = [{"PartitionIndex": n} | each for n in partitions]
        fields = self._own() | {"to": group.broker, "GroupId": group.id}
        fields["Topics"] = [{"Name": topic.name, "Partitions": offsets}]
        return self.step(label, "TxnOffsetCommit", **fields | rest)

    def send_offsets(self, label: str | None, group: Group, topic: Topic, *more, **rest) -> Struct:
        """As a client does: the first generation adds the group itself."""
        if self.old:
            self.add_offsets(None, group)
        return self.commit_offsets(label, group, topic, *more, **rest)

    def end(self, label: str | None, committed: bool, **rest) -> None:
        """Returns once the markers, if any, have landed."""
        self._adopt(self.step(label, "EndTxn", **self._own() | {"Committed": committed} | rest))
        self.await_state("Empty", "Ongoing", "CompleteCommit", "CompleteAbort")

    def commit(self, label: str | None = None, **rest) -> None:
        self.end(label, True, **rest)

    def abort(self, label: str | None = None, **rest) -> None:
        self.end(label, False, **rest)

    def describe(self, label: str | None, **rest) -> Struct:
        return self.step(label, "DescribeTransactions", **{"TransactionalIds": [self.key]} | rest)

    def await_state(self, *states: str) -> None:
        def reached() -> bool:
            found = self.describe(None).TransactionStates[0]
            assert found.TransactionState in states, found
            return True

        self.c.wait(" or ".join(states), reached)

    def strangers(self) -> dict[str, dict]:
        """Fields that make a request somebody else's."""
        return {
            "other-producer": {"ProducerId": self.id + 1_000_000},
            "no-producer": {"ProducerId": -1, "ProducerEpoch": -1},
            "older-epoch": {"ProducerEpoch": self.epoch - 1},
            "newer-epoch": {"ProducerEpoch": self.epoch + 1},
            "unknown-id": {"TransactionalId": self._unknown_neighbour()},
            "empty-id": {"TransactionalId": ""},
        }

    def _unknown_neighbour(self) -> str:
        keys = (self.c.name(f"unknown{n}") for n in range(100))
        return next(key for key in keys if coordinator(self.c, key) == self.broker)

    def neighbour(self, name: str) -> "Producer":
        """Another producer with the same coordinator."""
        others = (Producer(self.c, name, f"{{}}{name}{n}") for n in range(100))
        return next(other for other in others if other.broker == self.broker)


def read(c: Cluster, label: str, topic: Topic, offset: int = 0, partitions=(0,), **rest) -> Struct:
    """A Fetch under `read_committed`."""
    wanted = log.reading(topic, offset, partitions)
    return log.fetch(c, label, wanted, **{"IsolationLevel": 1} | rest)


def describe_producers(c: Cluster, label: str, name: str, partitions=(0,), **rest) -> Struct:
    asked = [{"Name": name, "PartitionIndexes": partitions}]
    return c.step(label, "DescribeProducers", Topics=asked, **rest)
