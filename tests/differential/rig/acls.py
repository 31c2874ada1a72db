"""Kafka's vocabulary of ACLs, and grants in terms of a run's own names."""

from dataclasses import dataclass, replace
from enum import IntEnum

from differential.rig.cluster import Cluster
from differential.rig.codec import Struct

UNKNOWN, ANY = 0, 1
MATCH, LITERAL, PREFIXED = 2, 3, 4
DENY, ALLOW = 2, 3
CLUSTER_NAME = "kafka-cluster"


class Kind(IntEnum):
    TOPIC = 2
    GROUP = 3
    CLUSTER = 4
    TRANSACTIONAL_ID = 5


class Op(IntEnum):
    ALL = 2
    READ = 3
    WRITE = 4
    CREATE = 5
    DELETE = 6
    ALTER = 7
    DESCRIBE = 8
    CLUSTER_ACTION = 9
    DESCRIBE_CONFIGS = 10
    ALTER_CONFIGS = 11
    IDEMPOTENT_WRITE = 12


@dataclass(frozen=True)
class Grant:
    """In `name`, `{}` stands for the run's prefix. With no `principal` it is its holder's."""

    operation: Op
    kind: Kind
    name: str
    pattern: int = LITERAL
    permission: int = ALLOW
    host: str = "*"
    principal: str | None = None

    def but(self, **changes) -> "Grant":
        return replace(self, **changes)

    def denied(self) -> "Grant":
        return self.but(permission=DENY)

    def prefixed(self, name: str = "{}") -> "Grant":
        return self if self.kind == Kind.CLUSTER else self.but(name=name, pattern=PREFIXED)

    def creation(self, c: Cluster, holder: str = "holder") -> dict:
        principal = f"User:{{}}{holder}" if self.principal is None else self.principal
        return {
            "ResourceType": int(self.kind),
            "ResourceName": self.name.format(c.prefix),
            "ResourcePatternType": self.pattern,
            "Principal": principal.format(c.prefix),
            "Host": self.host,
            "Operation": int(self.operation),
            "PermissionType": self.permission,
        }


def on_topic(operation: Op, name: str = "{}t") -> Grant:
    return Grant(operation, Kind.TOPIC, name)


def on_group(operation: Op, name: str = "{}g") -> Grant:
    return Grant(operation, Kind.GROUP, name)


def on_transaction(operation: Op, name: str = "{}p") -> Grant:
    return Grant(operation, Kind.TRANSACTIONAL_ID, name)


def on_cluster(operation: Op) -> Grant:
    return Grant(operation, Kind.CLUSTER, CLUSTER_NAME)


def matching(**fields) -> dict:
    """A filter, which matches any value of the fields that are left out."""
    names = dict.fromkeys(["ResourceNameFilter", "PrincipalFilter", "HostFilter"])
    codes = ["ResourceTypeFilter", "PatternTypeFilter", "Operation", "PermissionType"]
    return names | dict.fromkeys(codes, ANY) | fields


def create(c: Cluster, creations: list[dict]) -> None:
    """Returns once these ACLs and all earlier changes apply. Kafka responds before they do."""
    answer = c.ask("CreateAcls", Creations=creations)
    assert {result.ErrorCode for result in answer.Results} == {0}, answer
    wanted = {tuple(creation.values()) for creation in creations}

    def in_force() -> bool:
        listed = c.ask("DescribeAcls", **matching()).Resources
        return wanted <= {
            (r.ResourceType, r.ResourceName, r.PatternType, *acl.values())
            for r in listed
            for acl in r.Acls
        }

    c.wait("the ACLs", in_force)


def view(answer: Struct) -> None:
    """Names each entry of an ACL API's response: results by position, and ACLs by their fields."""

    def name(entry: Struct) -> None:
        fields = [key for key in entry if key not in ("ErrorCode", "ErrorMessage", "Acls")]
        entry["Name"] = " ".join(str(entry.pop(key)) for key in fields)

    for resource in answer.get("Resources", []):
        for entry in (resource, *resource.Acls):
            name(entry)
    for n, result in enumerate(answer.get("Results", answer.get("FilterResults", []))):
        result["Index"] = n
        for entry in result.get("MatchingAcls", []):
            name(entry)
