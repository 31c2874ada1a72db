"""Encodes and decodes any version of any message.

Encoding drops the fields that a version lacks, so one request serves for all versions, and writes a
null even where it is illegal. Decoding is as strict as the Java client, and allows no spare bytes.
"""

import struct
from uuid import UUID

from differential.rig import varint
from differential.rig.schema import Field, Message

NO_ID = UUID(int=0)
_FIXED = {"bool": ">?", "int8": ">b", "int16": ">h", "int32": ">i", "int64": ">q", "float64": ">d"}
_EMPTY = {"string": "", "bytes": b"", "records": b"", "uuid": NO_ID}


class Struct(dict):
    """A decoded struct, whose fields are attributes too."""

    def __getattr__(self, name: str):
        if name not in self:
            raise AttributeError(f"no {name} in {self}")
        return self[name]


class Codec:
    def __init__(self, message: Message, version: int):
        self._fields = message.fields
        self._version = version
        self.flexible = version in message.flexible

    def encode(self, values: dict) -> bytes:
        return self._write_struct(self._fields, values)

    def decode(self, source: varint.Reader) -> Struct:
        values = self._read_struct(self._fields, source)
        if rest := source.read():
            raise ValueError(f"{len(rest)} bytes follow {values}")
        return values

    def _present(self, fields: tuple[Field, ...]) -> list[Field]:
        return [field for field in fields if self._version in field.versions]

    def _default(self, field: Field):
        if field.default == "null" and self._version in field.nullable:
            return None
        if field.is_array:
            return []
        if isinstance(field.kind, tuple):
            return Struct({f.name: self._default(f) for f in self._present(field.kind)})
        if field.kind == "bool":
            return str(field.default).lower() == "true"
        return _EMPTY[field.kind] if field.kind in _EMPTY else int(field.default or "0", 0)

    def _write_struct(self, fields: tuple[Field, ...], values: dict) -> bytes:
        if unknown := values.keys() - {field.name for field in fields}:
            raise KeyError(f"no version has {unknown}")
        out, tagged = [], {}
        for field in self._present(fields):
            if field.tag is None:
                out.append(self._write(field, values.get(field.name, self._default(field))))
            elif field.name in values:
                tagged[field.tag] = self._write(field, values[field.name])
        if self.flexible:
            out.append(varint.unsigned(len(tagged)))
            for tag, data in sorted(tagged.items()):
                out += [varint.unsigned(tag), varint.unsigned(len(data)), data]
        return b"".join(out)

    def _write(self, field: Field, value) -> bytes:
        if field.is_array:
            items = (self._write_one(field.kind, item) for item in value or [])
            return self._write_length(value, "int32") + b"".join(items)
        if isinstance(field.kind, tuple) and self._version in field.nullable:
            return b"\xff" if value is None else b"\x01" + self._write_one(field.kind, value)
        return self._write_one(field.kind, value)

    def _write_one(self, kind, value) -> bytes:
        if isinstance(kind, tuple):
            return self._write_struct(kind, value)
        if kind in _FIXED:
            return struct.pack(_FIXED[kind], value)
        if kind == "uuid":
            return value.bytes
        data = value.encode() if isinstance(value, str) else value
        return self._write_length(data, "int16" if kind == "string" else "int32") + (data or b"")

    def _write_length(self, value, kind: str) -> bytes:
        length = -1 if value is None else len(value)
        return varint.unsigned(length + 1) if self.flexible else self._write_one(kind, length)

    def _read_struct(self, fields: tuple[Field, ...], source: varint.Reader) -> Struct:
        values, tagged = Struct(), {}
        for field in self._present(fields):
            if field.tag is None:
                values[field.name] = self._read(field, source)
            else:
                values[field.name], tagged[field.tag] = self._default(field), field
        for _ in range(source.unsigned() if self.flexible else 0):
            tag, data = source.unsigned(), source.take(source.unsigned())
            if tag not in tagged:
                raise ValueError(f"version {self._version} has no tag {tag} beside {values}")
            values[tagged[tag].name] = self._read(tagged[tag], varint.Reader(data))
        return values

    def _read(self, field: Field, source: varint.Reader):
        nullable = self._version in field.nullable
        if field.is_array:
            count = self._read_length("int32", source)
            items = [self._read_one(field.kind, source) for _ in range(count)]
            value = None if count < 0 else items
        elif isinstance(field.kind, tuple) and nullable and self._read_one("int8", source) < 0:
            value = None
        else:
            value = self._read_one(field.kind, source)
        if value is None and not nullable:
            raise ValueError(f"{field.name} is null, which version {self._version} forbids")
        return value

    def _read_one(self, kind, source: varint.Reader):
        if isinstance(kind, tuple):
            return self._read_struct(kind, source)
        if kind in _FIXED:
            return struct.unpack(_FIXED[kind], source.take(struct.calcsize(_FIXED[kind])))[0]
        if kind == "uuid":
            return UUID(bytes=source.take(16))
        length = self._read_length("int16" if kind == "string" else "int32", source)
        if length < 0:
            return None
        return source.take(length).decode() if kind == "string" else source.take(length)

    def _read_length(self, kind: str, source: varint.Reader) -> int:
        return source.unsigned() - 1 if self.flexible else self._read_one(kind, source)
