"""A consumer group: its members' own accounts, and the brokers' account of it."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.history import History
from harness.waiting import eventually
from interop.clients import EAGER, Client, Variant
from interop.driver import Driver
from interop.member import Member, Read


class Description(NamedTuple):
    protocol: str
    state: str
    assignor: str
    members: list[dict]


class Group:
    def __init__(self, name: str, bootstrap: str, folder: Path, observer: Driver):
        self.name = name
        self._observer = observer
        self.live: list[Member] = []
        self._all: list[Member] = []
        self._bootstrap, self._folder = bootstrap, folder

    def join(
        self, client: Client, variant: Variant = EAGER, label: str = "member", **options
    ) -> Member:
        """The client ids are `member-0`, `member-1` and so on, or have another label."""
        client_id = f"{label}-{len(self._all)}"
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
            missed, stray = list(expected - read), list(read - expected)
            assert (len(missed), len(stray)) == (0, 0), f"missed {missed[:3]}, stray {stray[:3]}"
            return True

        eventually(f"{self.name} to read {topic}", complete)

    def await_committed(self, topic: str, written: History) -> None:
        ends = {partition: len(records) for partition, records in written.items()}

        def committed() -> bool:
            assert self.offsets(topic) == ends
            return True

        eventually(f"{self.name} to commit all of {topic}", committed)

    def offsets(self, topic: str) -> dict[int, int]:
        found = self._ask("group_offsets", topic=topic)
        return {int(partition): offset for partition, offset in found.items()}

    def commit(self, topic: str, offsets: dict[int, int]) -> None:
        """From outside, which a group allows only while it has no members."""
        self._ask("commit", topic=topic, offsets=offsets)

    def describe(self) -> Description:
        return Description(**self._ask("inspect_group"))

    def coordinator(self) -> int:
        return self._ask("coordinator")

    def _ask(self, op: str, **fields):
        """Returns the first response that is not an error, even if it is empty."""
        what = f"the coordinator of {self.name}"
        return eventually(what, lambda: [self._observer(op, group=self.name, **fields)])[0]


def as_read(topic: str, written: History) -> set[Read]:
    return {
        Read(topic, partition, offset, key.decode(), value.decode())
        for partition, records in written.items()
        for offset, key, value in records
    }
