"""Variable-length integers, and reading that never runs short unnoticed."""

import io


class Reader(io.BytesIO):
    def take(self, count: int) -> bytes:
        data = self.read(count)
        if len(data) != count:
            raise ValueError(f"{count} bytes were announced, and {len(data)} are there")
        return data

    def unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a varint of more than ten bytes")

    def signed(self) -> int:
        value = self.unsigned()
        return (value >> 1) ^ -(value & 1)


def unsigned(value: int) -> bytes:
    *leading, last = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in leading), last])


def signed(value: int) -> bytes:
    return unsigned((value << 1) ^ (value >> 63))
