"""The requests that set and describe quotas."""

from differential.rig.cluster import Cluster
from differential.rig.codec import Struct

USER, CLIENT = "user", "client-id"
PRODUCE, FETCH = "producer_byte_rate", "consumer_byte_rate"
EXACT, DEFAULT, SPECIFIED = range(3)


def change(entity: dict[str, str | None], rates: dict[str, float | None]) -> dict:
    """None as a name is the default entity, and as a rate removes it."""
    return {
        "Entity": [{"EntityType": kind, "EntityName": name} for kind, name in entity.items()],
        "Ops": [{"Key": k, "Value": v or 0, "Remove": v is None} for k, v in rates.items()],
    }


def alter(c: Cluster, label: str | None, *changes: dict, **rest) -> Struct:
    return c.step(label, "AlterClientQuotas", Entries=changes, view=_named, **rest)


def describe(c: Cluster, label: str | None, *components: tuple, **rest) -> Struct:
    """Each component is an entity type, a match type and a name."""
    fields = ("EntityType", "MatchType", "Match")
    asked = [dict(zip(fields, component, strict=True)) for component in components]
    return c.step(label, "DescribeClientQuotas", Components=asked, view=_named, **rest)


def _named(answer: Struct) -> None:
    for entry in answer.Entries or []:
        parts = (f"{part.EntityType}={part.EntityName}" for part in entry.pop("Entity"))
        entry["Name"] = ",".join(sorted(parts))
