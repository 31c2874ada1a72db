"""The judge of a run: what was read must be what was acknowledged, no more and no less."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Record(NamedTuple):
    offset: int
    key: bytes | None
    value: bytes | None


# By partition, in the order of writing or of reading.
History = Mapping[int, Sequence[Record]]


def numbered(number: int) -> tuple[bytes, bytes]:
    """A key and a value of 8 to 200 bytes, which compresses a little, and is unlike all others."""
    key = b"%07d" % number
    return key, key + b":" + (hashlib.sha256(key).hexdigest() * 3)[: number % 193].encode()


def verify(acknowledged: History, read: History) -> None:
    """Holds each partition to its acknowledgements, whose offsets count from 0 without a gap."""
    for partition in sorted(acknowledged.keys() | read.keys()):
        fault = _fault(acknowledged.get(partition, []), read.get(partition, []))
        assert fault is None, f"partition {partition}: {fault}"


def _fault(written: Sequence[Record], read: Sequence[Record]) -> str | None:
    written_keys = {record.key for record in written}
    times_read = Counter(record.key for record in read)
    for kind, records in (
        ("lost", [record for record in written if record.key not in times_read]),
        ("duplicated", [record for record in read if times_read[record.key] > 1]),
        ("never written", [record for record in read if record.key not in written_keys]),
    ):
        if records:
            return f"{len(records)} {kind}, first {records[0]}"
    for position, (expected, found) in enumerate(zip(written, read, strict=True)):
        for kind, differs in (
            ("out of order", found.key != expected.key),
            ("altered", found.value != expected.value),
            # librdkafka gives no offset for a batch that a later one's success has acknowledged.
            ("moved", expected.offset not in (found.offset, None)),
            ("after a gap", found.offset != position),
        ):
            if differs:
                return f"{kind}: acknowledged {expected}, read {found}"
    return None
