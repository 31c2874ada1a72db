"""A group at its coordinator, and its committed offsets."""

from differential.rig.cluster import BROKERS, Cluster
from differential.rig.codec import Struct
from differential.rig.topics import Topic

ODD_IDS = ["../../{}up", "/{}a/b", "{} with space", "{}naïve-組", "{}nul\0", "{}" + "x" * 1000]
_NOT_READY = (14, 15, 16)


class Group:
    """In `pattern`, `{}` stands for the run's prefix."""

    def __init__(self, c: Cluster, pattern: str = "{}g"):
        self.c = c
        self.id = pattern.format(c.prefix)
        self.broker = c.wait("a loaded coordinator", self._find).NodeId
        self.elsewhere = (self.broker + 1) % len(BROKERS)

    def _find(self) -> Struct:
        found = self.c.ask("FindCoordinator", CoordinatorKeys=[self.id]).Coordinators[0]
        assert found.ErrorCode == 0, found
        state = self.c.ask("DescribeGroups", found.NodeId, Groups=[self.id]).Groups[0]
        assert state.ErrorCode not in _NOT_READY, state
        return found

    def step(self, label: str | None, api: str, **rest) -> Struct:
        return self.c.step(label, api, **{"to": self.broker} | rest)

    def send(self, label: str | None, api: str, **rest) -> Struct:
        """For the requests that have a GroupId."""
        return self.step(label, api, **{"GroupId": self.id} | rest)

    def describe(self, label: str | None, **rest) -> Struct:
        return self.step(label, "DescribeGroups", **{"Groups": [self.id]} | rest)

    def describe_consumers(self, label: str | None, **rest) -> Struct:
        return self.step(label, "ConsumerGroupDescribe", **{"GroupIds": [self.id]} | rest)

    def delete(self, label: str, **rest) -> Struct:
        return self.step(label, "DeleteGroups", **{"GroupsNames": [self.id]} | rest)

    def listing(self, label: str, **rest) -> Struct:
        def only_this(answer: Struct) -> None:
            answer["Groups"] = [group for group in answer.Groups if group.GroupId == self.id]

        return self.step(label, "ListGroups", view=only_this, **rest)

    def await_state(self, state: str, members: int) -> None:
        def reached() -> bool:
            group = self.describe(None).Groups[0]
            assert (group.GroupState, len(group.Members)) == (state, members), group
            return True

        self.c.wait(f"{state} with {members} members", reached)

    def commit(
        self,
        label: str | None,
        topic: Topic,
        offset=5,
        partitions=(0,),
        metadata="",
        epoch=-1,
        **rest,
    ) -> Struct:
        each = {
            "CommittedOffset": offset,
            "CommittedMetadata": metadata,
            "CommittedLeaderEpoch": epoch,
        }
        offsets = [{"PartitionIndex": n} | each for n in partitions]
        return self.send(
            label, "OffsetCommit", Topics=[{"Name": topic.name, "Partitions": offsets}], **rest
        )

    def offsets(
        self, label: str | None, wanted: dict[str, list[int]] | None = None, member=None, **rest
    ) -> Struct:
        """Asks in both layouts, of which each version has one."""
        topics = None
        if wanted is not None:
            topics = [{"Name": name, "PartitionIndexes": ids} for name, ids in wanted.items()]
        group = {"GroupId": self.id, "Topics": topics}
        return self.step(label, "OffsetFetch", Groups=[group | (member or {})], **group, **rest)

    def delete_offsets(self, label: str, name: str, partitions=(0,), **rest) -> Struct:
        asked = [{"Name": name, "Partitions": [{"PartitionIndex": n} for n in partitions]}]
        return self.send(label, "OffsetDelete", Topics=asked, **rest)
