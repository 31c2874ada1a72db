"""Record batches in format 2, sound and faulty."""

import gzip
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass

from differential.rig import varint
from differential.rig.codec import Struct

CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
# A day ago: too recent for retention, and too old to be taken for a broker's clock.
T0 = (int(time.time()) - 86_400) * 1000

_FRONT = struct.Struct(">qiibI")
_CHECKED = struct.Struct(">hiqqqhii")
_CHECKED_NAMES = [
    *("Attributes", "LastOffsetDelta", "BaseTimestamp", "MaxTimestamp"),
    *("ProducerId", "ProducerEpoch", "BaseSequence", "Count"),
]


@dataclass(frozen=True)
class Record:
    value: bytes | None = b"value"
    key: bytes | None = b"key"
    time: int = T0
    headers: Sequence[tuple[bytes, bytes | None]] = ()
    delta: int | None = None


def at(*times: int) -> list[Record]:
    """Records stamped so many milliseconds after T0."""
    return [Record(b"at %d" % ms, time=T0 + ms) for ms in times]


def batch(
    records: Sequence[Record] = (Record(),),
    codec: str = "none",
    *,
    base_offset: int = 0,
    magic: int = 2,
    payload: bytes | None = None,
    **header: int,
) -> bytes:
    """`header` overrides the fields under the checksum, and `payload` what follows them."""
    times = [record.time for record in records] or [T0]
    sound = [CODECS.index(codec), len(records) - 1, times[0], max(times), -1, -1, -1, len(records)]
    fields = dict(zip(_CHECKED_NAMES, sound, strict=True)) | header
    if payload is None:
        plain = b"".join(_record(record, n, times[0]) for n, record in enumerate(records))
        payload = _compress(codec, plain)
    checked = _CHECKED.pack(*fields.values()) + payload
    return _FRONT.pack(base_offset, len(checked) + 9, -1, magic, _crc32c(checked)) + checked


def parse(data: bytes) -> list[Struct]:
    """The whole batches. Kafka may end with a part of one, which clients discard.

    Only plain and gzip batches are opened: the standard library has no other codec. Of
    snappy and lz4 it shows the choices of framing that some clients cannot read.
    """
    batches, start = [], 0
    for _ in range(len(data) // (_FRONT.size + _CHECKED.size)):
        if len(data) - start < _FRONT.size:
            break
        offset, length, epoch, magic, crc = _FRONT.unpack_from(data, start)
        checked, start = data[start + _FRONT.size : start + 12 + length], start + 12 + length
        if start > len(data):
            break
        found = Struct(BaseOffset=offset, LeaderEpoch=epoch, Magic=magic)
        found.update(zip(_CHECKED_NAMES, _CHECKED.unpack_from(checked), strict=True))
        found["CrcHolds"] = crc == _crc32c(checked)
        codec, payload = found.Attributes & 7, checked[_CHECKED.size :]
        if codec <= 1:
            source = varint.Reader(gzip.decompress(payload) if codec else payload)
            found["Payload"] = [source.take(source.signed()).hex() for _ in range(found.Count)]
        elif CODECS[codec] == "snappy":
            found["XerialHeader"] = payload[:16] if payload.startswith(b"\x82SNAPPY") else None
        elif CODECS[codec] == "lz4":
            found["IndependentBlocks"] = bool(payload[4] & 0x20)
        batches.append(found)
    return batches


def _record(record: Record, delta: int, base_time: int) -> bytes:
    body = b"\0" + varint.signed(record.time - base_time)
    body += varint.signed(delta if record.delta is None else record.delta)
    body += _sized(record.key) + _sized(record.value) + varint.signed(len(record.headers))
    return _sized(body + b"".join(_sized(key) + _sized(value) for key, value in record.headers))


def _sized(data: bytes | None) -> bytes:
    return varint.signed(-1) if data is None else varint.signed(len(data)) + data


def _compress(codec: str, data: bytes) -> bytes:
    """But for gzip, a frame of one literal block, which needs no compressor."""
    size = len(data)
    match codec:
        case "gzip":
            return gzip.compress(data, mtime=0)
        case "snappy":
            return varint.unsigned(size) + b"\xf4" + struct.pack("<H", size - 1) + data
        case "lz4":
            return b"\x04\x22\x4d\x18\x60\x40\x82" + struct.pack(
                f"<I{size}sI", size | 1 << 31, data, 0
            )
        case "zstd":
            return b"\x28\xb5\x2f\xfd\x00\x38" + (size << 3 | 1).to_bytes(3, "little") + data
    return data


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    return crc ^ 0xFFFFFFFF
