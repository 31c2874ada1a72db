"""A replica's segment files, which are Kafka v2 record batches back to back."""

import contextlib
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]

# Base offset, length, leader epoch, magic, CRC, attributes, last offset delta.
_HEADER = struct.Struct(">qiibIhi")
_BYTES_BEFORE_LENGTH_COUNTS = 12
_CHECKSUM_AT = 17
_RECORD_COUNT_AT = 57


class Batch(NamedTuple):
    first_offset: int
    end_offset: int
    leader_epoch: int
    codec: str
    data: bytes

    def __repr__(self) -> str:
        span = f"{self.first_offset}..{self.end_offset}"
        return f"<batch {span} of epoch {self.leader_epoch}, {len(self.data)} bytes>"


def files(replica: Path) -> list[Path]:
    return sorted(replica.glob("*.log"))


def size(folder: Path) -> int:
    """Of all segments below it."""
    return _total(folder, lambda path: path.stat().st_size)


def record_count(folder: Path) -> int:
    """In all segments below it, so too many while compaction has both the old and the new."""

    def held(path: Path) -> int:
        found = batches_of(path, may_be_torn=True)
        return sum(struct.unpack_from(">i", it.data, _RECORD_COUNT_AT)[0] for it in found)

    return _total(folder, held)


def batches(replica: Path) -> list[Batch]:
    return [batch for path in files(replica) for batch in batches_of(path)]


def batches_of(path: Path, may_be_torn: bool = False) -> list[Batch]:
    found, data, at = [], path.read_bytes(), 0
    while at + _HEADER.size <= len(data):
        first, length, epoch, magic, _, attributes, last_delta = _HEADER.unpack_from(data, at)
        end = at + _BYTES_BEFORE_LENGTH_COUNTS + length
        assert (magic, length > 0) == (2, True), f"{path} holds no batch at {at}"
        if end > len(data):
            break
        codec = CODECS[attributes & 7]
        found.append(Batch(first, first + last_delta + 1, epoch, codec, data[at:end]))
        at = end
    assert may_be_torn or at == len(data), f"{path} ends in a torn batch at {at}"
    return found


def verify_identical(replicas: Sequence[Path], end_offset: int, kept_from: int = 0) -> list[Batch]:
    """All hold the same bytes, wherever their segments end, up to `end_offset` and gapless.

    Retention may have taken what is below `kept_from`; there, what all still hold is compared.
    """
    logs = [batches(replica) for replica in replicas]
    start = max((log[0].first_offset for log in logs if log), default=0)
    start = start if start <= kept_from else 0
    reference, *others = ([batch for batch in log if batch.end_offset > start] for log in logs)
    starts = [batch.first_offset for batch in reference]
    ends = [batch.end_offset for batch in reference]
    if [*starts, end_offset] != [start, *ends]:
        span = f"from {start} to {end_offset}"
        raise AssertionError(f"{replicas[0]} does not run {span}: {reference[:1] + reference[-3:]}")
    for replica, held in zip(replicas[1:], others, strict=True):
        for ours, theirs in zip([*reference, None], [*held, None], strict=False):
            if _unsummed(ours) != _unsummed(theirs):
                raise AssertionError(f"{replicas[0]} has {ours} where {replica} has {theirs}")
    return reference


def _unsummed(batch: Batch | None) -> bytes | None:
    """Whether a replica masks a batch's checksum depends on the batch that it holds before."""
    return batch and batch.data[:_CHECKSUM_AT] + batch.data[_CHECKSUM_AT + 4 :]


def _total(folder: Path, measure: Callable[[Path], int]) -> int:
    """The broker may be removing some segments meanwhile."""
    for _ in range(100):
        with contextlib.suppress(FileNotFoundError):
            return sum(map(measure, folder.rglob("*.log")))
    raise AssertionError(f"{folder} keeps changing")
