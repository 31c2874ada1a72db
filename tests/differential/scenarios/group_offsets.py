"""OffsetCommit, OffsetFetch and OffsetDelete."""

from differential.rig import topics
from differential.rig.groups import ODD_IDS, Group
from differential.rig.members import Classic, Consumer, assignment, subscription
from differential.rig.scenario import scenario
from differential.rig.topics import Topic


@scenario("OffsetCommit")
def commit_offsets(c, version):
    t, g = topics.create(c, replicas=[[0]] * 2), Group(c)
    g.commit("generation-of-no-group", t, GenerationIdOrMemberEpoch=1, MemberId="nobody")
    g.commit("missing-topic", topics.missing(c))
    g.send("no-topics", "OffsetCommit")
    g.describe("not-made-by-those")
    cases = {
        "plain": {"offset": 5, "metadata": "méta", "epoch": 3},
        "backwards": {"offset": 2},
        "minus-one": {"offset": -1},
        "negative": {"offset": -7, "epoch": -7},
        "greatest": {"offset": 2**63 - 1},
        "null-metadata": {"metadata": None},
        "longest-metadata": {"metadata": "é" * 4096},
        "too-long-metadata": {"metadata": "x" * 4097},
        "retention": {"offset": 6, "RetentionTimeMs": 3_600_000},
        "missing-partitions": {"partitions": [-1, 1, 2]},
        "twice": {"offset": 7, "partitions": [0, 0]},
        "no-partitions": {"partitions": []},
        "unknown-member": {"offset": 8, "MemberId": "nobody"},
        "unknown-generation": {"offset": 9, "GenerationIdOrMemberEpoch": 4},
        "unknown-instance": {"offset": 10, "GroupInstanceId": "nobody"},
        "wrong-broker": {"offset": 11, "to": g.elsewhere},
    }
    for label, fields in cases.items():
        g.commit(label, t, **fields)
        g.offsets(f"after-{label}")
    for n, name in enumerate(topics.ODD_NAMES):
        g.commit(f"odd-name-{n}", Topic(name, t.id))
    for n, pattern in enumerate(["", *ODD_IDS]):
        odd = Group(c, pattern)
        odd.commit(f"odd-id-{n}", t)
        odd.offsets(f"odd-id-{n}-fetched", {t.name: [0]})


@scenario("OffsetFetch")
def fetch_offsets(c, version):
    t, g = topics.create(c, replicas=[[0]] * 3), Group(c)
    g.offsets("missing-group", {t.name: [0]})
    g.offsets("missing-group-null")
    g.commit(None, t, 5, [0, 2], "note", 3)
    g.offsets("null")
    g.offsets("empty", {})
    g.offsets("some", {t.name: [0, 1]})
    g.offsets("stable", {t.name: [0]}, RequireStable=True)
    g.offsets("no-partitions", {t.name: []})
    g.offsets("twice", {t.name: [0, 0]})
    g.offsets("missing", {t.name: [-1, 9], c.name("missing"): [0]})
    g.offsets("odd-names", {name: [0] for name in topics.ODD_NAMES})
    g.offsets("wrong-broker", {t.name: [0]}, to=g.elsewhere)
    g.offsets("unknown-member", member={"MemberId": "nobody", "MemberEpoch": 3})
    if version >= 8:
        others = (Group(c, f"{{}}other{n}") for n in range(100))
        far = next(other for other in others if other.broker != g.broker)
        c.alias(far.id, "far")
        asked = [{"GroupId": group.id, "Topics": None} for group in (g, far, g)]
        g.step("several-groups", "OffsetFetch", Groups=asked)
        g.step("no-groups", "OffsetFetch")


@scenario("OffsetFetch", only=[-1])
def offsets_of_a_deleted_topic(c, version):
    t, kept, g = topics.create(c), topics.create(c, "kept"), Group(c)
    for topic in (t, kept):
        g.commit(None, topic)
    topics.delete(c, t)
    c.wait("the offsets to go", lambda: len(g.offsets(None).Groups[0].Topics) == 1)
    g.offsets("all")
    g.commit("committed", t)
    t = topics.create(c)
    g.offsets("made-again", {t.name: [0]})
    g.commit("committed-again", t, 1)
    g.offsets("all-again")


@scenario("OffsetDelete")
def delete_offsets(c, version):
    t, other, g = topics.create(c, replicas=[[0]] * 3), topics.create(c, "other"), Group(c)
    topics.settle(c)
    g.delete_offsets("missing-group", t.name)
    g.delete_offsets("empty-id", t.name, GroupId="")
    g.commit(None, t, partitions=[0, 1])
    g.delete_offsets("wrong-broker", t.name, to=g.elsewhere)
    g.delete_offsets("some", t.name, [-1, 0, 2, 9])
    g.delete_offsets("twice", t.name, [0, 0])
    g.delete_offsets("no-partitions", t.name, [])
    g.send("no-topics", "OffsetDelete")
    for n, name in enumerate([c.name("missing"), *topics.ODD_NAMES]):
        g.delete_offsets(f"name-{n}", name)
    g.offsets("left")

    def classic(group, metadata):
        return Classic(group, group.id[len(c.prefix) :], {"range": metadata}, "consumer")

    entries = {
        "classic": lambda group: classic(group, subscription(t)).found(assignment(t, [0])),
        "unreadable": lambda group: classic(group, b"\0").found(),
        "connect": lambda group: Classic(group, "connect").found(),
        "consumer": lambda group: Consumer(group, "a").join(None, t),
    }
    for name, enter in entries.items():
        live = Group(c, "{}" + name)
        for topic in (t, other):
            live.commit(None, topic)
        enter(live)
        live.delete_offsets(f"{name}-subscribed", t.name)
        live.delete_offsets(f"{name}-not-subscribed", other.name)
        live.offsets(f"{name}-left")
