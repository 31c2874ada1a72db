"""A consumer group: its members' own accounts, and the brokers' account of it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConsumerGroupDescription

from harness import clients
from harness.history import History
from harness.waiting import eventually
from interop.clients import EAGER, Client, Variant
from interop.member import Member, Read


class Group:
    def __init__(self, name: str, bootstrap: str, folder: Path):
        self.name = name
        self.live: list[Member] = []
        self._all: list[Member] = []
        self._bootstrap, self._folder = bootstrap, folder

    def join(self, client: Client, variant: Variant = EAGER, **options) -> Member:
        """The client ids are `member-0`, `member-1` and so on."""
        client_id = f"member-{len(self._all)}"
        options |= {"group": self.name, "client": client_id, **variant._asdict()}
        member = Member(
            client, self._bootstrap, options, self._folder / f"{self.name}-{client_id}.log"
        )
        self._all.append(member)
        self.live.append(member)
        return member

    def stop(self, *members: Member) -> None:
        for member in members:
            member.stop()
            self.live.remove(member)

    def close(self) -> None:
        for member in self._all:
            member.close()

    def await_split(self, topics: Sequence[str], partitions: int = 4) -> None:
        """Waits until each partition has one owner, and the live members have equal shares."""
        everything = sorted((topic, n) for topic in topics for n in range(partitions))

        def split() -> bool:
            shares = [member.owned() for member in self.live]
            assert sorted(partition for share in shares for partition in share) == everything
            assert len(set(map(len, shares))) == 1, shares
            return True

        eventually(f"{self.name} to share {topics}", split, 120)

    def await_read(self, topic: str, written: History) -> None:
        """Waits until its members, past and present, have read these records and no others.

        A record may be read twice, since an owner can lose a partition before it commits.
        """
        expected = as_read(topic, written)

        def complete() -> bool:
            read = {r for member in self._all for r in member.records() if r.topic == topic}
            missed, stray = expected - read, read - expected
            if missed or stray:
                raise AssertionError(
                    f"{len(missed)} missed: {sorted(missed)[:3]}; {len(stray)} stray: {list(stray)[:3]}"
                )
            return True

        eventually(f"{self.name} to read {topic}", complete)

    def await_committed(self, topic: str, written: History) -> None:
        ends = {partition: len(records) for partition, records in written.items()}

        def committed() -> bool:
            assert self.offsets(topic) == ends
            return True

        eventually(f"{self.name} to commit all of {topic}", committed)

    def offsets(self, topic: str) -> dict[int, int]:
        """The first answer that is not an error."""
        everything = [ConsumerGroupTopicPartitions(self.name)]
        found = self._ask(AdminClient.list_consumer_group_offsets, everything).topic_partitions
        return {each.partition: each.offset for each in found if each.topic == topic}

    def commit(self, topic: str, offsets: dict[int, int]) -> None:
        """From outside, which a group allows only while it has no members."""
        partitions = [TopicPartition(topic, *each) for each in offsets.items()]
        request = [ConsumerGroupTopicPartitions(self.name, partitions)]
        self._ask(AdminClient.alter_consumer_group_offsets, request)
        assert self.offsets(topic) == offsets

    def describe(self) -> ConsumerGroupDescription:
        return self._ask(AdminClient.describe_consumer_groups, [self.name])

    def protocol(self) -> str:
        return self.describe().type.name.lower()

    def _ask(self, method: Callable, request: list):
        def answer():
            admin = AdminClient(clients.settings(self._bootstrap))
            try:
                return method(admin, request, request_timeout=3)[self.name].result()
            except KafkaException as error:
                raise AssertionError(error) from error

        return eventually(f"the coordinator of {self.name}", answer)


def as_read(topic: str, written: History) -> set[Read]:
    return {
        Read(topic, partition, offset, key.decode(), value.decode())
        for partition, records in written.items()
        for offset, key, value in records
    }
