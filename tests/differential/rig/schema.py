"""Kafka's message definitions, read from its client jar."""

import functools
import json
import re
import zipfile
from dataclasses import dataclass

from harness import kafka


@dataclass(frozen=True)
class Field:
    name: str
    # A primitive's name, or a struct's fields.
    kind: "str | tuple[Field, ...]"
    is_array: bool
    versions: range
    nullable: range
    tag: int | None
    default: str | None


@dataclass(frozen=True)
class Message:
    key: int | None
    versions: range
    flexible: range
    fields: tuple[Field, ...]


@functools.cache
def message(name: str) -> Message:
    """Its `versions` leave out one that Kafka marks as unstable, and so does not serve."""
    with zipfile.ZipFile(next(kafka.jars().glob("kafka-clients-*.jar"))) as jar:
        text = jar.read(f"common/message/{name}.json").decode()
    spec = json.loads(re.sub(r"(?m)^\s*//.*", "", text))
    structs = {struct["name"]: struct["fields"] for struct in spec.get("commonStructs", [])}
    versions = _versions(spec["validVersions"])
    return Message(
        spec.get("apiKey"),
        versions[:-1] if spec.get("latestVersionUnstable") else versions,
        _versions(spec["flexibleVersions"]),
        tuple(_field(field, structs) for field in spec["fields"]),
    )


def request(api: str) -> Message:
    return message(f"{api}Request")


def _field(spec: dict, structs: dict) -> Field:
    kind = spec["type"].removeprefix("[]")
    members = spec.get("fields") or structs.get(kind)
    return Field(
        name=spec["name"][0].upper() + spec["name"][1:],
        kind=tuple(_field(member, structs) for member in members) if members else kind,
        is_array=spec["type"].startswith("[]"),
        versions=_versions(spec["versions"]),
        nullable=_versions(spec.get("nullableVersions", "none")),
        tag=int(spec["tag"]) if "tag" in spec else None,
        default=str(spec["default"]) if "default" in spec else None,
    )


def _versions(text: str) -> range:
    if text == "none":
        return range(0)
    if text.endswith("+"):
        return range(int(text[:-1]), 1 << 15)
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)
