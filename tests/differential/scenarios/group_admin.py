"""FindCoordinator, DescribeGroups, ListGroups and DeleteGroups."""

from differential.rig import topics
from differential.rig.cluster import BROKERS
from differential.rig.groups import ODD_IDS, Group
from differential.rig.members import Classic, Consumer
from differential.rig.scenario import scenario


def _some_of_each(c):
    """A group of every kind, all with one topic."""
    t = topics.create(c)
    topics.settle(c)
    names = ["missing", "offsets-only", "classic", "classic-left", "consumer", "consumer-left"]
    groups = {name: Group(c, "{}" + name) for name in names}
    groups["offsets-only"].commit(None, t)
    Classic(groups["classic"], "a").found()
    Classic(groups["classic-left"], "b").found().leave(None)
    Consumer(groups["consumer"], "c").join(None, t)
    leaver = Consumer(groups["consumer-left"], "d")
    leaver.join(None, t)
    leaver.leave(None)
    return groups


@scenario("FindCoordinator")
def find_coordinator(c, version):
    group, metadata = Group(c), c.ask("Metadata", Topics=[])
    ports = {broker.NodeId: broker.Port for broker in metadata.Brokers}

    def any_broker(answer):
        for found in answer.get("Coordinators", [answer]):
            if ports.get(found.NodeId) == found.Port:
                is_it = found.get("Key", group.id) != group.id or found.NodeId == group.broker
                found.update(NodeId="<a broker>" if is_it else "<another>", Port="<its port>")

    def find(label, *keys, **rest):
        fields = {"Key": group.id, "CoordinatorKeys": keys}
        c.step(label, "FindCoordinator", view=any_broker, **fields | rest)

    for broker in BROKERS:
        find(f"broker-{broker}", group.id, to=broker)
    for n, pattern in enumerate(["", *ODD_IDS]):
        group = Group(c, pattern)
        find(f"odd-id-{n}", group.id)
    find("unknown-type", group.id, KeyType=9)
    find("share-type", group.id, KeyType=2)
    if version >= 4:
        find("none")
        find("several", group.id, c.name("other"), group.id)


@scenario("DescribeGroups")
@scenario("ConsumerGroupDescribe")
def describe_groups(c, version):
    def describe(label, group, ids, **rest):
        field = "Groups" if c.api == "DescribeGroups" else "GroupIds"
        group.step(label, c.api, **{field: ids}, **rest)

    groups = _some_of_each(c)
    for name, group in groups.items():
        describe(name, group, [group.id])
        describe(f"{name}-operations", group, [group.id], IncludeAuthorizedOperations=True)
    group = groups["classic" if c.api == "DescribeGroups" else "consumer"]
    describe("wrong-broker", group, [group.id], to=group.elsewhere)
    describe("twice", group, [group.id] * 2)
    describe("none", group, [])
    for n, pattern in enumerate(ODD_IDS):
        odd = Group(c, pattern)
        describe(f"odd-id-{n}", odd, [odd.id])


@scenario("ListGroups")
def list_groups(c, version):
    filters = {
        "all": {},
        "stable": {"StatesFilter": ["Stable"]},
        "any-case": {"StatesFilter": ["eMPTY", " stable "]},
        "unknown-state": {"StatesFilter": ["Asleep"]},
        "classic": {"TypesFilter": ["Classic"]},
        "empty-consumer": {"StatesFilter": ["Empty"], "TypesFilter": ["consumer"]},
        "unknown-type": {"TypesFilter": ["Other"]},
    }
    for name, group in _some_of_each(c).items():
        for label, fields in filters.items() if version >= 4 else [("all", {})]:
            group.listing(f"{name}-{label}", **fields)
        group.listing(f"{name}-elsewhere", to=group.elsewhere)


@scenario("DeleteGroups")
def delete_groups(c, version):
    groups = _some_of_each(c)
    group = groups["offsets-only"]
    group.delete("wrong-broker", to=group.elsewhere)
    group.delete("none", GroupsNames=[])
    for name, group in groups.items():
        group.delete(name)
        group.delete(f"{name}-again", GroupsNames=[group.id] * 2)
        group.describe(f"{name}-described")
        group.offsets(f"{name}-offsets")
        group.listing(f"{name}-listed")
