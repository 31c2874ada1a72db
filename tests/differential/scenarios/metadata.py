"""Metadata, DescribeCluster and DescribeTopicPartitions."""

from differential.rig import topics
from differential.rig.cluster import BROKERS
from differential.rig.groups import Group
from differential.rig.scenario import scenario
from differential.rig.topics import named

LAYOUT = [[0, 1], [2, 1], [1, 0]]


def _only(c):
    def view(answer):
        answer["Topics"] = [t for t in answer.Topics if t.Name.startswith(c.prefix)]

    return view


def _unplaced(answer):
    """For topics whose brokers the cluster chose."""
    for topic in answer.Topics:
        topic["Partitions"] = [
            {"PartitionIndex": p.PartitionIndex, "ReplicaCount": len(p.ReplicaNodes)}
            for p in topic.Partitions
        ]


@scenario("Metadata")
def metadata(c, version):
    t, missing = topics.create(c, replicas=LAYOUT), topics.missing(c)

    def ask(label, wanted, **rest):
        c.step(label, "Metadata", Topics=wanted, AllowAutoTopicCreation=False, **rest)

    for broker in BROKERS:
        ask(f"broker-{broker}", named(t.name), to=broker)
    ask("null", None, view=_only(c))
    ask("empty", [], view=_only(c))
    ask("twice", named(t.name, t.name))
    ask("odd-names", named(*topics.ODD_NAMES))
    ask("null-name", named(None))
    if version >= 4:
        ask("missing", named(missing.name, t.name))
    if version >= 8:
        flags = {
            "IncludeClusterAuthorizedOperations": True,
            "IncludeTopicAuthorizedOperations": True,
        }
        ask("operations", named(t.name, missing.name), **flags)
    if version >= 10:
        ask("by-id", [{"TopicId": t.id, "Name": None}])
        ask("by-missing-id", [{"TopicId": missing.id, "Name": None}])
        ask("id-and-other-name", [{"TopicId": t.id, "Name": missing.name}])
        ask("ids-and-names", [{"TopicId": missing.id, "Name": None}, {"Name": t.name}])


@scenario("Metadata", only=[0, 4, -1])
def auto_creation(c, version):
    c.step("odd-names", "Metadata", Topics=named(*topics.ODD_NAMES))
    # What the request that causes the creation is told is a race in Kafka.
    c.step(None, "Metadata", Topics=named(c.name("auto")))
    t = topics.await_ready(c, "auto")
    c.step("created", "Metadata", Topics=named(t.name), view=_unplaced)


@scenario("Metadata", only=[1, -1])
def internal_topic(c, version):
    def first_partition(answer):
        _unplaced(answer)
        answer.Topics[0]["Partitions"] = [
            p for p in answer.Topics[0].Partitions if not p["PartitionIndex"]
        ]

    group = Group(c)
    for api in ("Metadata", "DescribeTopicPartitions"):
        group.step(api, api, Topics=named(topics.OFFSETS), view=first_partition)


@scenario("DescribeCluster")
def describe_cluster(c, version):
    for broker in BROKERS:
        c.step(f"broker-{broker}", "DescribeCluster", broker)
    c.step("operations", "DescribeCluster", IncludeClusterAuthorizedOperations=True)
    c.step("fenced-too", "DescribeCluster", IncludeFencedBrokers=True)
    for kind in (0, 2, 3):
        c.step(f"endpoint-type-{kind}", "DescribeCluster", EndpointType=kind)


@scenario("DescribeTopicPartitions")
def describe_topic_partitions(c, version):
    a, b = topics.create(c, "a", LAYOUT).name, topics.create(c, "b", [[0], [1]]).name

    def in_order(answer):
        answer["Order"] = [[t.Name, p.PartitionIndex] for t in answer.Topics for p in t.Partitions]

    def ask(label, names, limit=2000, cursor=None, view=in_order):
        cursor = cursor and {"TopicName": cursor[0], "PartitionIndex": cursor[1]}
        fields = {"Topics": named(*names), "ResponsePartitionLimit": limit, "Cursor": cursor}
        c.step(label, "DescribeTopicPartitions", view=view, **fields)

    ask("both", [b, a])
    ask("all", [], view=_only(c))
    ask("all-from-cursor", [], 2, (a, 2), view=in_order)
    ask("twice", [a, a])
    ask("missing", [a, c.name("missing")])
    ask("odd-names", topics.ODD_NAMES)
    for limit in (-1, 0, 1, 3, 4, 5):
        ask(f"limit-{limit}", [a, b], limit)
    for partition in (-1, 0, 2, 3, 9):
        ask(f"cursor-{partition}", [a, b], 2, (a, partition))
    ask("cursor-in-second", [a, b], cursor=(b, 1))
    ask("cursor-not-asked-for", [a], cursor=(b, 0))
