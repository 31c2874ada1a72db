"""Record batches made by hand."""

import struct


def crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


CRC_TABLE = [crc_of_byte(byte) for byte in range(256)]


def varint(number: int) -> bytes:
    groups = [2 * number >> shift & 0x7F for shift in range(0, number.bit_length() + 1, 7)]
    return bytes(group | 0x80 for group in groups[:-1]) + bytes(groups[-1:])


def batch(records: bytes, codec: int = 0, producer: int = -1) -> bytes:
    """A batch of one record, which is its producer's first."""
    first = -1 if producer < 0 else 0
    covered = struct.pack(">hiqqqhii", codec, 0, -1, -1, producer, first, first, 1) + records
    crc = 0xFFFFFFFF
    for byte in covered:
        crc = crc >> 8 ^ CRC_TABLE[(crc ^ byte) & 0xFF]
    return struct.pack(">qiibI", 0, len(covered) + 9, -1, 2, crc ^ 0xFFFFFFFF) + covered


def first_batch_of(producer: int) -> bytes:
    return batch(b"\x0c\0\0\0\1\1\0", producer=producer)
