"""The consumer group protocol (KIP-848)."""

from differential.rig import topics
from differential.rig.groups import ODD_IDS, Group
from differential.rig.members import Consumer
from differential.rig.scenario import scenario

HEARTBEAT = "ConsumerGroupHeartbeat"


def counted(answer):
    """Which partitions a member gets is the assignor's choice; how many is not."""
    members = [member for group in answer.get("Groups", []) for member in group.Members]
    for holder in (answer, *members):
        for field in ("Assignment", "TargetAssignment"):
            if holder.get(field):
                holder[field] = sum(len(t.Partitions) for t in holder[field].TopicPartitions)


def _topic(c, partitions, name="t"):
    topic = topics.create(c, name, [[0]] * partitions)
    topics.settle(c)
    return topic


@scenario(HEARTBEAT)
def reconciliation(c, version):
    t = _topic(c, 4)
    for assignor in ("uniform", "range"):
        g = Group(c, "{}" + assignor)
        a, b = Consumer(g, "a", counted), Consumer(g, "b", counted)
        a.join(f"{assignor}-a-joins", t, ServerAssignor=assignor, RackId="a")
        a.acknowledge(f"{assignor}-a-acknowledges")
        b.join(f"{assignor}-b-joins", t, ServerAssignor=assignor)
        g.describe_consumers(f"{assignor}-reconciling", view=counted)
        everything = a.assigned
        a.heartbeat(f"{assignor}-a-is-to-revoke")
        a.heartbeat(f"{assignor}-a-still-holds", TopicPartitions=everything)
        b.heartbeat(f"{assignor}-b-waits")
        a.commit(f"{assignor}-a-commits-first", t)
        a.acknowledge(f"{assignor}-a-revokes")
        b.heartbeat(f"{assignor}-b-receives")
        b.acknowledge(f"{assignor}-b-acknowledges")
        g.describe_consumers(f"{assignor}-stable", view=counted)
        a.acknowledge(f"{assignor}-a-lost-an-answer", MemberEpoch=a.epoch - 1)
        stale = {"MemberEpoch": a.epoch - 1, "TopicPartitions": everything}
        a.heartbeat(f"{assignor}-a-is-stale", **stale)
        a.leave(f"{assignor}-a-leaves")
        g.describe_consumers(f"{assignor}-after-leaving", view=counted)
        b.heartbeat(f"{assignor}-b-takes-all")
        b.leave(f"{assignor}-b-leaves")
        g.describe_consumers(f"{assignor}-empty")


@scenario(HEARTBEAT, only=[-1])
def assignors(c, version):
    def targets(answer):
        """Who gets a partition that is left over is free too."""
        counted(answer)
        group = answer.Groups[0]
        group["Members"] = [member.TargetAssignment for member in group.Members]

    t, u = _topic(c, 4), _topic(c, 4, "u")
    shapes = {"same": [(t, u)] * 3, "differing": [(t,), (t, u)], "crowded": [(t,)] * 5}
    for assignor in ("uniform", "range"):
        for shape, subscriptions in shapes.items():
            g = Group(c, f"{{}}{assignor}-{shape}")
            for n, subscribed in enumerate(subscriptions):
                Consumer(g, f"m{n}").join(None, *subscribed, ServerAssignor=assignor)
            g.describe_consumers(f"{assignor}-{shape}", view=targets)


@scenario(HEARTBEAT)
def heartbeat_refusals(c, version):
    t, g = _topic(c, 1), Group(c)
    a = Consumer(g, "a")
    a.heartbeat("missing-group", MemberEpoch=1)
    a.leave("leaving-a-missing-group")
    faults = {
        "empty-id": {"GroupId": ""},
        "blank-id": {"GroupId": " "},
        "empty-instance": {"InstanceId": ""},
        "empty-rack": {"RackId": ""},
        "no-timeout": {"RebalanceTimeoutMs": -1},
        "null-topics": {"SubscribedTopicNames": None},
        "null-partitions": {"TopicPartitions": None},
        "incomplete": {"RebalanceTimeoutMs": -1, "TopicPartitions": None},
        "owning": {"TopicPartitions": [{"TopicId": t.id, "Partitions": [0]}]},
        "unknown-assignor": {"ServerAssignor": "sticky"},
        "epoch-minus-3": {"MemberEpoch": -3},
        "static-leave-without-instance": {"MemberEpoch": -2},
        "wrong-broker": {"to": g.elsewhere},
    }
    for label, fields in faults.items():
        a.join(label, t, **fields)
    g.describe_consumers("after-refusals")
    a.join("joins", t)
    a.heartbeat("unknown-member", MemberId="nobody")
    a.heartbeat("empty-member", MemberId="")
    a.leave("unknown-member-leaves", MemberId="nobody")
    a.heartbeat("epoch-ahead", MemberEpoch=a.epoch + 1)
    a.heartbeat("after-fencing")
    a.join("rejoins", t)
    for label, epoch in {"right": a.epoch, "behind": a.epoch - 1, "ahead": a.epoch + 1}.items():
        a.commit(f"commit-{label}", t, GenerationIdOrMemberEpoch=epoch)
        g.offsets(f"fetch-{label}", member={"MemberId": a.id, "MemberEpoch": epoch})
    a.commit("commit-in-an-old-version", t, version=8)
    a.commit("commit-of-a-stranger", t, MemberId="nobody")
    g.commit("commit-of-no-member", t)
    g.offsets("fetch-of-a-stranger", member={"MemberId": "nobody", "MemberEpoch": 1})
    g.offsets("fetch-of-no-member")
    nameless = Consumer(Group(c, "{}nameless"), "")
    nameless.join("without-member-id", t)
    if nameless.id:
        c.alias(nameless.id, "given")
    for n, pattern in enumerate(ODD_IDS):
        Consumer(Group(c, pattern), "é/..").join(f"odd-id-{n}", t)


@scenario(HEARTBEAT)
def static_consumer(c, version):
    t, g = _topic(c, 2), Group(c)
    a, a2 = Consumer(g, "a"), Consumer(g, "a2")
    a.join("joins", t, InstanceId="i")
    a2.join("instance-in-use", t, InstanceId="i")
    a2.heartbeat("another-member", InstanceId="i", MemberEpoch=1)
    a.heartbeat("unknown-instance", InstanceId="j")
    a.leave("leaves-for-a-while", InstanceId="i", MemberEpoch=-2)
    g.describe_consumers("away")
    a2.join("returns", t, InstanceId="i")
    a.heartbeat("fenced", InstanceId="i", MemberEpoch=1)
    g.describe_consumers("back")
    g.send("removed", "LeaveGroup", Members=[{"GroupInstanceId": "i"}])
    a2.heartbeat("after-removal", InstanceId="i")
    g.describe_consumers("empty")


@scenario(HEARTBEAT, only=[-1])
def subscription_changes(c, version):
    t, g = _topic(c, 1), Group(c)
    a = Consumer(g, "a")
    a.join("no-topics")
    a.heartbeat("subscribes", SubscribedTopicNames=[t.name, t.name, c.name("late"), "a/b"])
    late = _topic(c, 1, "late")
    a.acknowledge("topic-created")
    c.ask(
        "CreatePartitions",
        Topics=[{"Name": t.name, "Count": 2, "Assignments": None}],
        TimeoutMs=30_000,
    )
    topics.await_ready(c, "t", 2)
    topics.settle(c)
    a.acknowledge("topic-grown")
    topics.delete(c, late)
    topics.settle(c)
    a.acknowledge("topic-deleted")
    a.acknowledge("deletion-acknowledged")
    a.heartbeat("unsubscribes", SubscribedTopicNames=[])
    a.acknowledge("holds-nothing")
    g.describe_consumers("described")


@scenario(HEARTBEAT, since=1)
def regex_subscription(c, version):
    def without_epochs(answer):
        """Kafka resolves an expression in the background, which takes an epoch of its own."""
        for group in answer.Groups:
            del group["GroupEpoch"], group["AssignmentEpoch"]
            for member in group.Members:
                del member["MemberEpoch"]

    for name in ("in-1", "in-2", "in-2-but-longer"):
        topics.create(c, name)
    topics.settle(c)
    g = Group(c)
    a = Consumer(g, "a")
    for label, regex in {"unclosed": "(", "lookahead": "(?=a)", "backreference": r"(a)\1"}.items():
        a.join(label, SubscribedTopicRegex=regex)
    a.join(None, SubscribedTopicNames=None, SubscribedTopicRegex=c.name(r"in-\d"))
    c.wait("the matching topics", lambda: a.acknowledge(None) and a.assigned)
    g.describe_consumers("resolved", view=without_epochs)
    g.delete_offsets("counts-as-subscribed", c.name("in-1"))
    # Kafka 4.1 revokes nothing for a dropped expression until something else starts an epoch.
    a.heartbeat(None, SubscribedTopicRegex="", SubscribedTopicNames=[c.name("in-1")])
    c.wait("the revocation", lambda: a.acknowledge(None) and len(a.assigned) == 1)
    a.acknowledge(None)
    g.describe_consumers("replaced-by-a-name", view=without_epochs)
