"""Removes from a response whatever two correct clusters need not agree on."""

import time
from uuid import UUID

from differential.rig import records
from differential.rig.codec import NO_ID, Struct

MESSAGES = ("ErrorMessage", "BatchIndexErrorMessage")
PRESENT = "<present>"

# The field that tells a list's structs apart: the first of these that they have.
_KEYS = [
    *("ResourceName", "Name", "Topic", "TopicName", "GroupId", "Key", "MemberId", "TopicId"),
    *("PartitionIndex", "Partition", "PartitionId", "Index", "BatchIndex", "ApiKey"),
    *("NodeId", "BrokerId", "BaseOffset", "TransactionalId", "FirstOffset", "ProducerId"),
    *("User", "Mechanism", "EntityType"),
]
# Every other list is a set to Kafka, or is told apart by a key that implies its order.
_ORDERED = {"ReplicaNodes", "Replicas", "Synonyms", "Payload", "Order"}
_IDS = {"ClusterId", "LogDir"}
_POSITIVE = {"ProducerId", "SessionId", "TotalBytes", "UsableBytes", "FinalizedFeaturesEpoch"}
_NEAR_MS = 600_000


class Keyed(dict):
    """A list of structs, each under its key."""


class Normaliser:
    def __init__(self, prefix: str, addresses: list[str]):
        self._prefix = prefix
        self._ports = {int(address.rsplit(":", 1)[1]): n for n, address in enumerate(addresses)}
        self._aliases: dict[object, str] = {}

    def alias(self, chosen: object, name: str) -> None:
        """Gives a fixed name to an id that a cluster chose, so that its later uses are compared."""
        self._aliases.setdefault(chosen, f"<{name}>")

    def __call__(self, value, field: str = ""):
        if field in MESSAGES or field == "Documentation":
            return PRESENT if value else None
        if field == "Records" and isinstance(value, bytes):
            value = records.parse(value)
        if isinstance(value, dict):
            kept = (name for name in value if name != "ThrottleTimeMs")
            return Struct({name: self(value[name], name) for name in kept})
        if isinstance(value, list):
            return _arrange([self(item) for item in value], field)
        if isinstance(value, int):
            return self._number(value, field)
        if isinstance(value, UUID):
            return self._aliases.get(value, "<zero id>" if value == NO_ID else "<an id>")
        if isinstance(value, bytes):
            return value.replace(self._prefix.encode(), b"")
        if isinstance(value, str):
            if field in _IDS and value:
                return PRESENT
            return self._aliases.get(value, value.replace(self._prefix, ""))
        return value

    def _number(self, value: int, field: str):
        if field == "Port" and value in self._ports:
            return f"<broker {self._ports[value]}>"
        if field == "ControllerId" and value in self._ports.values():
            return "<a broker>"
        if field == "ProducerId" and value in self._aliases:
            return self._aliases[value]
        # Of these only a producer id may be 0 and mean something.
        if field in _POSITIVE and value >= (0 if field == "ProducerId" else 1):
            return PRESENT
        if abs(value - time.time() * 1000) < _NEAR_MS:
            return "<now>"
        return f"T0{value - records.T0:+}" if abs(value - records.T0) < _NEAR_MS else value


def _arrange(items: list, field: str):
    if field in _ORDERED:
        return items
    items.sort(key=repr)
    if not items or not isinstance(items[0], dict):
        return items
    keyed, seen = Keyed(), []
    for item in items:
        key = str(next((item[name] for name in _KEYS if item.get(name) is not None), ""))[:60]
        key = key if key.isprintable() else repr(key)
        seen.append(key)
        keyed[key if key not in keyed else f"{key}#{seen.count(key)}"] = item
    return keyed
