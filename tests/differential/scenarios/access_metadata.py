"""The table of callers: what the cluster shows of itself, and topics made on first use."""

from differential.rig import topics
from differential.rig.acls import Op, on_cluster, on_topic
from differential.rig.groups import Group
from differential.rig.table import callers, refused, row
from differential.rig.topics import named
from differential.rig.versions import SOFTWARE

OPERATIONS = {"IncludeClusterAuthorizedOperations": True, "IncludeTopicAuthorizedOperations": True}


def _all_but_u():
    return [on_topic(Op.DESCRIBE).prefixed(), on_topic(Op.DESCRIBE, "{}u").denied()]


@row("Metadata", 0, 8, -1)
def may_see_metadata(c, version):
    t, u, missing = topics.create(c), topics.create(c, "u"), topics.missing(c)
    Group(c)

    def ask(label, wanted):
        c.step(label, "Metadata", Topics=wanted, AllowAutoTopicCreation=False, **OPERATIONS)

    others = {"cluster": [on_cluster(Op.DESCRIBE)], "all_but_u": _all_but_u()}
    for _ in callers(c, on_topic(Op.DESCRIBE), **others):
        ask("one", named(t.name))
        ask("several", named(t.name, u.name, missing.name, topics.OFFSETS, "a/b"))
        ask("all", None if c.version("Metadata") else [])
        if c.version("Metadata") >= 12:
            ask("by-id", [{"TopicId": topic.id, "Name": None} for topic in (t, u, missing)])


@row("Metadata", 0, -1)
def may_create_on_first_use(c, version):
    def verdict(answer):
        """What a request that causes a creation is told is a race in Kafka."""
        if not refused(answer):
            answer["Topics"] = "not refused"

    needs = on_topic(Op.DESCRIBE), on_topic(Op.CREATE)
    others = {"cluster": [needs[0], on_cluster(Op.CREATE)], "only_cluster": [on_cluster(Op.ALL)]}
    for _ in callers(c, *needs, **others):
        if refused(c.step("one", "Metadata", Topics=named(c.name("t")), view=verdict)):
            assert topics.describe(c, c.name("t")).ErrorCode == 3, "a refused caller made a topic"
        else:
            topics.delete(c, topics.await_ready(c, "t"))


@row("DescribeTopicPartitions")
def may_describe_topic_partitions(c, version):
    t, u, v = (topics.create(c, name).name for name in "tuv")

    def ask(label, *names, **rest):
        c.step(label, "DescribeTopicPartitions", Topics=named(*names), **rest)

    for _ in callers(c, on_topic(Op.DESCRIBE), all_but_u=_all_but_u()):
        ask("one", t)
        ask("several", t, u, c.name("missing"))
        ask("all")
        ask("first-page-of-all", ResponsePartitionLimit=1)
        ask("first-page", t, u, v, ResponsePartitionLimit=1)
        for label, name in {"from-u": u, "from-v": v}.items():
            cursor = {"TopicName": name, "PartitionIndex": 0}
            ask(label, t, u, v, Cursor=cursor)
            ask(f"all-{label}", Cursor=cursor)


@row("DescribeCluster")
def may_describe_the_cluster(c, version):
    for _ in callers(c, on_cluster(Op.DESCRIBE), hides=True):
        c.step("operations", "DescribeCluster", IncludeClusterAuthorizedOperations=True)
        c.step("brokers", "DescribeCluster")


@row("ApiVersions")
def may_ask_for_versions(c, version):
    def one_api(answer):
        kept = {
            "ErrorCode": answer.ErrorCode,
            "ApiKeys": [a for a in answer.ApiKeys if a.ApiKey == 3],
        }
        answer.clear()
        answer.update(kept)

    for _ in callers(c):
        c.step("listed", "ApiVersions", view=one_api, **SOFTWARE)
