"""The table of callers: groups and their offsets."""

from differential.rig import topics
from differential.rig.acls import Op, on_cluster, on_group, on_topic, on_transaction
from differential.rig.groups import Group
from differential.rig.members import Classic, Consumer
from differential.rig.scenario import scenario
from differential.rig.table import callers, row


def _committed(c):
    """The topic and the group that a row needs, and another of each, all with offsets."""
    t, u, g, h = topics.create(c), topics.create(c, "u"), Group(c), Group(c, "{}h")
    topics.settle(c)
    for group in (g, h):
        for topic in (t, u):
            group.commit(None, topic)
    return t, u, g, h


@row("FindCoordinator", 0, -1)
def may_find_a_group(c, version):
    g = Group(c)
    for _ in callers(c, on_group(Op.DESCRIBE), other_kind=[on_transaction(Op.ALL, "{}g")]):
        c.step("one", "FindCoordinator", Key=g.id, CoordinatorKeys=[g.id])
        c.step("several", "FindCoordinator", Key=c.name("h"), CoordinatorKeys=[g.id, c.name("h")])


@row("JoinGroup", 0, -1)
def may_join(c, version):
    g = Group(c)
    for _ in callers(c, on_group(Op.READ), witness=lambda: g.describe("not-made")):
        member = Classic(g, "a")
        member.start_entry("join")()
        if member.id:
            member.leave(None)


@row("SyncGroup")
def may_sync(c, version):
    member = Classic(Group(c), "a")
    member.start_entry(None)()
    for _ in callers(c, on_group(Op.READ), witness=lambda: member.group.describe("unassigned")):
        member.sync("sync", {member: b"share"})


@row("Heartbeat")
def may_heartbeat(c, version):
    member = Classic(Group(c), "a").found()
    for _ in callers(c, on_group(Op.READ)):
        member.heartbeat("member")
        member.heartbeat("stranger", MemberId="stranger")


@row("LeaveGroup", 0, -1)
def may_leave(c, version):
    member = Classic(Group(c), "a").found()
    for _ in callers(c, on_group(Op.READ), witness=lambda: member.group.describe("still-there")):
        member.leave("leave")


@row("DescribeGroups", 0, -1)
def may_describe_groups(c, version):
    g, h = (Classic(Group(c, name), "a").found().group for name in ("{}g", "{}h"))
    for _ in callers(c, on_group(Op.DESCRIBE), cluster=[on_cluster(Op.ALL)]):
        g.describe("one")
        g.describe("several", Groups=[g.id, h.id, c.name("no")], IncludeAuthorizedOperations=True)


@row("ListGroups", 0, -1)
def may_list_groups(c, version):
    for name in ("{}g", "{}h"):
        Classic(Group(c, name), "a").found()

    def only_ours(answer):
        answer["Groups"] = [it for it in answer.Groups if it.GroupId.startswith(c.prefix)]

    need, cluster = on_group(Op.DESCRIBE), on_cluster(Op.DESCRIBE)
    others = {
        "cluster_but_not_g": [cluster, need.denied()],
        "all_but_g": [on_group(Op.READ, "*"), need.denied()],
        "g_but_not_cluster": [need, cluster.denied()],
    }
    for _ in callers(c, need, instead=cluster, hides=True, **others):
        c.step("all", "ListGroups", view=only_ours)


@row("DeleteGroups")
def may_delete_groups(c, version):
    *_, g, h = _committed(c)
    for _ in callers(c, on_group(Op.DELETE), cluster=[on_cluster(Op.ALL)]):
        g.delete("one")
        g.delete("several", GroupsNames=[g.id, h.id, c.name("missing")])


@row("OffsetCommit", 2, -1)
def may_commit(c, version):
    t, u, g = topics.create(c), topics.create(c, "u"), Group(c)
    offsets = [{"PartitionIndex": n, "CommittedOffset": 7} for n in (0, 9)]
    asked = [{"Name": name, "Partitions": offsets} for name in (t.name, u.name, c.name("missing"))]

    def witness():
        g.offsets("uncommitted")
        g.describe("not-made")

    needs = on_group(Op.READ), on_topic(Op.READ)
    # It would see an offset that was stored for a topic to which access was denied.
    seeing = [*needs, on_topic(Op.DESCRIBE).prefixed()]
    for _ in callers(c, *needs, witness=witness, seeing=seeing):
        g.commit("one", t)
        g.send("several", "OffsetCommit", Topics=asked)
        g.offsets("stored")


@row("OffsetFetch", 1, 7, -1)
def may_fetch_offsets(c, version):
    t, u, g, h = _committed(c)
    for _ in callers(c, on_group(Op.DESCRIBE), on_topic(Op.DESCRIBE)):
        g.offsets("one", {t.name: [0]})
        g.offsets("several", {name: [0, 9] for name in (t.name, u.name, c.name("missing"))})
        if c.version(c.api) >= 2:
            g.offsets("all")
        if c.version(c.api) >= 8:
            groups = [{"GroupId": id, "Topics": None} for id in (g.id, h.id, c.name("missing"))]
            c.step("several-groups", "OffsetFetch", Groups=groups)


@row("OffsetDelete")
def may_delete_offsets(c, version):
    t, u, g, _ = _committed(c)
    first = [{"PartitionIndex": 0}]
    asked = [{"Name": name, "Partitions": first} for name in (t.name, u.name, c.name("missing"))]
    for _ in callers(c, on_group(Op.DELETE), on_topic(Op.READ), witness=lambda: g.offsets("kept")):
        g.delete_offsets("one", t.name)
        g.send("several", "OffsetDelete", Topics=asked)
        g.delete_offsets("missing-group", t.name, GroupId=c.name("missing"))


@row("ConsumerGroupHeartbeat")
def may_consume(c, version):
    t, u, g = topics.create(c), topics.create(c, "u"), Group(c)
    topics.settle(c)
    needs = on_group(Op.READ), on_topic(Op.DESCRIBE)
    for _ in callers(c, *needs, witness=lambda: g.describe_consumers("not-made")):
        member = Consumer(g, "a")
        if member.join("one", t).ErrorCode == 0:
            member.acknowledge("acknowledges")
            member.heartbeat("adds-another", SubscribedTopicNames=[t.name, u.name])
            member.leave("leaves")
        if member.join("missing", t, topics.missing(c)).ErrorCode == 0:
            member.leave(None)


@scenario("ConsumerGroupHeartbeat", only=[-1], secured=True)
def regex_matches_only_what_may_be_described(c, version):
    def only_the_assignment(answer):
        """Kafka resolves an expression in the background, which takes an epoch of its own."""
        del answer["MemberEpoch"]

    def unassigned(answer):
        return not (answer.Assignment and answer.Assignment.TopicPartitions)

    for name in ("in-1", "in-2", "in-3"):
        topics.create(c, name)
    topics.settle(c)
    group, every = on_group(Op.READ).prefixed(), on_topic(Op.DESCRIBE).prefixed()
    users = {
        "one": [group, on_topic(Op.READ, "{}in-1")],
        "all-but-one": [group, every, on_topic(Op.DESCRIBE, "{}in-2").denied()],
        "all": [group, every],
    }
    c.admit(users)
    for user in users:
        g = Group(c, "{}" + user)
        with c.acting_as(user):
            regex = {"SubscribedTopicNames": None, "SubscribedTopicRegex": c.name(r"in-\d")}
            # It joins again until the expression is resolved.
            fields = {"GroupId": g.id, "MemberId": "a", "MemberEpoch": 0} | regex
            fields |= {"RebalanceTimeoutMs": 60_000, "TopicPartitions": []}
            c.insist("assigned", c.api, unassigned, view=only_the_assignment, **fields)


@row("ConsumerGroupDescribe")
def may_describe_consumers(c, version):
    t, u, g, h = topics.create(c), topics.create(c, "u"), Group(c), Group(c, "{}h")
    topics.settle(c)
    Consumer(g, "a").join(None, t)
    Consumer(h, "a").join(None, t, u)
    needs = on_group(Op.DESCRIBE), on_topic(Op.DESCRIBE)
    for _ in callers(c, *needs, one_topic_of_two=[needs[0].prefixed(), needs[1]]):
        g.describe_consumers("one")
        asked = [g.id, h.id, c.name("missing")]
        g.describe_consumers("several", GroupIds=asked, IncludeAuthorizedOperations=True)
