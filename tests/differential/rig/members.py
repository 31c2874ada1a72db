"""Members of a group, in the classic protocol and in that of KIP-848."""

from collections.abc import Callable

from differential.rig import schema
from differential.rig.codec import Codec, Struct
from differential.rig.groups import Group
from differential.rig.topics import Topic

# So long that no member times out, however slow the machine.
LONG_MS = 120_000
_MEMBER_ID_REQUIRED = 79


def subscription(topic: Topic, owned=(), generation: int = -1) -> bytes:
    held = [{"Topic": topic.name, "Partitions": owned}] if owned else []
    fields = {"Topics": [topic.name], "OwnedPartitions": held, "GenerationId": generation}
    return _embedded("ConsumerProtocolSubscription", fields)


def assignment(topic: Topic, partitions) -> bytes:
    fields = {"AssignedPartitions": [{"Topic": topic.name, "Partitions": partitions}]}
    return _embedded("ConsumerProtocolAssignment", fields)


def _embedded(name: str, fields: dict) -> bytes:
    return (3).to_bytes(2) + Codec(schema.message(name), 3).encode(fields)


class Classic:
    """It has its own connection, since a JoinGroup or a SyncGroup may be parked."""

    def __init__(
        self,
        group: Group,
        name: str,
        protocols: dict[str, bytes] | None = None,
        kind: str = "connect",
        instance: str | None = None,
    ):
        self.group, self.name, self.kind, self.instance = group, name, kind, instance
        self.protocols = {"p": name.encode()} if protocols is None else protocols
        self.id, self.generation, self.protocol = "", -1, "none yet"
        self._connection = group.c.connect(group.broker)

    def _start(self, label: str | None, api: str, fields: dict) -> Callable[[], Struct]:
        own = {"to": self._connection, "GroupId": self.group.id, "MemberId": self.id}
        return self.group.c.start(label, api, **own | {"GroupInstanceId": self.instance} | fields)

    def start_join(self, label: str | None, **rest) -> Callable[[], Struct]:
        """One JoinGroup. The member takes on the id and the generation that it is given."""
        fields = {
            "SessionTimeoutMs": LONG_MS,
            "RebalanceTimeoutMs": LONG_MS,
            "ProtocolType": self.kind,
            "Protocols": [{"Name": key, "Metadata": data} for key, data in self.protocols.items()],
        }
        pending = self._start(label, "JoinGroup", fields | rest)

        def finish() -> Struct:
            answer = pending()
            if answer.get("ErrorCode") in (0, _MEMBER_ID_REQUIRED):
                self.id, self.generation = answer.MemberId, answer.GenerationId
                self.protocol = answer.ProtocolName or self.protocol
                self.group.c.alias(self.id, self.name)
            return answer

        return finish

    def start_entry(self, label: str | None, **rest) -> Callable[[], Struct]:
        """A first join, which takes two requests where KIP-394 applies."""
        if self.instance is None and self.group.c.version("JoinGroup") >= 4:
            self.join(label and f"{label}-without-id", **rest)
        return self.start_join(label, **rest)

    def join(self, label: str | None, **rest) -> Struct:
        return self.start_join(label, **rest)()

    def start_sync(self, label: str | None, shares=None, **rest) -> Callable[[], Struct]:
        given = [{"MemberId": m.id, "Assignment": data} for m, data in (shares or {}).items()]
        fields = {"GenerationId": self.generation, "Assignments": given}
        fields |= {"ProtocolType": self.kind, "ProtocolName": self.protocol}
        return self._start(label, "SyncGroup", fields | rest)

    def sync(self, label: str | None, shares=None, **rest) -> Struct:
        return self.start_sync(label, shares, **rest)()

    def found(self, share: bytes = b"all") -> "Classic":
        """Makes a stable group of this member alone, unrecorded."""
        self.start_entry(None)()
        answer = self.sync(None, {self: share})
        assert answer.ErrorCode == 0, answer
        return self

    def heartbeat(self, label: str, **rest) -> Struct:
        return self._start(label, "Heartbeat", {"GenerationId": self.generation} | rest)()

    def commit(self, label: str, topic: Topic, **rest) -> Struct:
        own = {"MemberId": self.id, "GenerationIdOrMemberEpoch": self.generation}
        return self.group.commit(label, topic, **own | {"GroupInstanceId": self.instance} | rest)

    def leave(self, label: str | None, **rest) -> Struct:
        who = {"MemberId": self.id, "GroupInstanceId": self.instance}
        return self.group.send(label, "LeaveGroup", MemberId=self.id, Members=[who], **rest)


class Consumer:
    """It holds what it was last assigned, and says so only in `acknowledge`."""

    def __init__(self, group: Group, name: str, view=None):
        self.group, self.id, self.view = group, name, view
        self.epoch, self.assigned = 0, []

    def join(self, label: str | None, *topics: Topic, **rest) -> Struct:
        fields = {
            "MemberEpoch": 0,
            "RebalanceTimeoutMs": LONG_MS,
            "SubscribedTopicNames": [topic.name for topic in topics],
            "TopicPartitions": [],
        }
        return self.heartbeat(label, **fields | rest)

    def heartbeat(self, label: str | None, **rest) -> Struct:
        fields = {"MemberId": self.id, "MemberEpoch": self.epoch, "view": self.view} | rest
        answer = self.group.send(label, "ConsumerGroupHeartbeat", **fields)
        if answer.get("ErrorCode") == 0:
            self.id, self.epoch = answer.MemberId or self.id, answer.MemberEpoch
            if answer.Assignment is not None:
                self.assigned = answer.Assignment.TopicPartitions
        return answer

    def acknowledge(self, label: str | None, **rest) -> Struct:
        return self.heartbeat(label, TopicPartitions=self.assigned, **rest)

    def leave(self, label: str | None, **rest) -> Struct:
        return self.heartbeat(label, **{"MemberEpoch": -1} | rest)

    def commit(self, label: str, topic: Topic, **rest) -> Struct:
        own = {"MemberId": self.id, "GenerationIdOrMemberEpoch": self.epoch}
        return self.group.commit(label, topic, **own | rest)
