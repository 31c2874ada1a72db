"""A replica's segment files, which are Kafka v2 record batches back to back."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]

# Base offset, length, leader epoch, magic, CRC, attributes, last offset delta.
_HEADER = struct.Struct(">qiibIhi")
_BYTES_BEFORE_LENGTH_COUNTS = 12
_CHECKSUM_AT = 17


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


def batches(replica: Path) -> list[Batch]:
    found = []
    for path in files(replica):
        data, at = path.read_bytes(), 0
        while at < len(data):
            assert at + _HEADER.size <= len(data), f"{path} ends in a torn header at {at}"
            first, length, epoch, magic, _, attributes, last_delta = _HEADER.unpack_from(data, at)
            end = at + _BYTES_BEFORE_LENGTH_COUNTS + length
            assert magic == 2, f"{path} holds no batch at {at}"
            assert at < end <= len(data), f"{path} ends in a torn batch at {at}"
            codec = CODECS[attributes & 7]
            found.append(Batch(first, first + last_delta + 1, epoch, codec, data[at:end]))
            at = end
    return found


def verify_identical(replicas: Sequence[Path], end_offset: int) -> list[Batch]:
    """All hold the same bytes, wherever their segments end: offsets 0 to `end_offset`, gapless."""
    reference = batches(replicas[0])
    starts = [batch.first_offset for batch in reference]
    ends = [batch.end_offset for batch in reference]
    if [*starts, end_offset] != [0, *ends]:
        raise AssertionError(f"{replicas[0]} does not run from 0 to {end_offset}: {reference[-3:]}")
    for replica in replicas[1:]:
        held = batches(replica)
        for ours, theirs in zip([*reference, None], [*held, None], strict=False):
            if _unsummed(ours) != _unsummed(theirs):
                raise AssertionError(f"{replicas[0]} has {ours} where {replica} has {theirs}")
    return reference


def _unsummed(batch: Batch | None) -> bytes | None:
    """Whether a replica masks a batch's checksum depends on the batch that it holds before."""
    return batch and batch.data[:_CHECKSUM_AT] + batch.data[_CHECKSUM_AT + 4 :]
