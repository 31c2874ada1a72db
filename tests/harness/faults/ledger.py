"""The history of a run as its clients saw it, and the judge of that history."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from harness.history import Record

VALUE_BYTES = 512


class Write(NamedTuple):
    """A producer's `number`th record for a partition, from 0."""

    producer: int
    partition: int
    number: int

    def key(self) -> bytes:
        return b"%d %d %d" % self

    def value(self) -> bytes:
        return hashlib.shake_128(self.key()).digest(VALUE_BYTES)


class Ledger:
    """One partition's records. It is told of every acknowledgement, and of every read by anyone."""

    def __init__(self, partition: int):
        self._partition = partition
        self._read: dict[int, Write] = {}
        self._acknowledged: dict[Write, int | None] = {}
        self._judged_by_producer: Counter[int] = Counter()
        self.judged = 0

    def acknowledge(self, write: Write, offset: int | None) -> None:
        """librdkafka gives no offset for a batch that a later one's success has acknowledged."""
        self._acknowledged[write] = offset

    def read(self, record: Record) -> None:
        write = Write(*map(int, record.key.split()))
        first = self._read.setdefault(record.offset, write)
        self._require(first == write, f"two values at {record.offset}: {first} and {write}")
        self._require(record.value == write.value(), f"altered at {record.offset}: {write}")

    def judge(self, end: int) -> None:
        """With no write under way, the log up to `end` is just what was acknowledged, in order."""
        self._require(end >= self.judged, f"lost: it ends at {end}, and had reached {self.judged}")
        moved = []
        for offset in range(self.judged, end):
            self._require(offset in self._read, f"a gap at {offset}")
            write = self._read[offset]
            due = self._judged_by_producer[write.producer]
            found = f"at {offset}: {write}"
            self._require(write.number >= due, f"duplicated {found}")
            self._require(write in self._acknowledged, f"never written {found}")
            self._require(write.number == due, f"lost or out of order before it {found}")
            promised = self._acknowledged.pop(write)
            if promised not in (offset, None):
                moved.append(f"from {promised}, now {found}")
            self._judged_by_producer[write.producer] += 1
        self._require(not self._acknowledged, f"lost: {list(self._acknowledged.items())[:3]}")
        self._require(not moved, f"moved: {moved[:3]}")
        self.judged = end

    def _require(self, holds: bool, fault: str) -> None:
        assert holds, f"partition {self._partition}: {fault}"


class Commits:
    """The offsets that a group may have: the last acknowledged, or one that may have come late."""

    def __init__(self, partitions: int):
        self.acknowledged: list[int | None] = [None] * partitions
        self.count = 0
        self._in_doubt: set[tuple[int, int]] = set()

    def acknowledge(self, partition: int, offset: int) -> None:
        self.acknowledged[partition] = offset
        self.count += 1

    def doubt(self, partition: int, offset: int) -> None:
        """A request that the client has given up on may still arrive, even after later ones."""
        self._in_doubt.add((partition, offset))

    def judge(self, fetched: Sequence[int | None]) -> None:
        for partition, (found, last) in enumerate(zip(fetched, self.acknowledged, strict=True)):
            assert found == last or (partition, found) in self._in_doubt, (
                f"partition {partition}: a lost commit: acknowledged {last}, fetched {found}"
            )
