"""Offsets in transactions: AddOffsetsToTxn, TxnOffsetCommit and a stable OffsetFetch."""

from differential.rig import topics
from differential.rig.groups import Group
from differential.rig.members import Classic, Consumer
from differential.rig.scenario import scenario
from differential.rig.transactions import Producer


def _unplaced(answer):
    """Which partition holds a group depends on the run's prefix."""
    for topic in answer.TransactionStates[0].Topics:
        topic["Partitions"] = len(topic.Partitions)


@scenario("AddOffsetsToTxn")
def add_offsets(c, version):
    g, p = Group(c), Producer(c, old=True).init().init()
    for label, fields in (p.strangers() | {"wrong-broker": {"to": p.elsewhere}}).items():
        p.add_offsets(label, g, **fields)
    p.describe("not-begun-by-those")
    p.add_offsets("first", g)
    p.add_offsets("again", g)
    p.describe("ongoing", view=_unplaced)
    p.add_offsets("empty-group-id", g, GroupId="")
    p.commit("commit")
    g.describe("no-group-made")


@scenario("TxnOffsetCommit")
def transactional_offsets(c, version):
    t, g, p = topics.create(c, replicas=[[0]] * 2), Group(c), Producer(c).init().init()
    for label, fields in p.strangers().items():
        p.commit_offsets(label, g, t, 1, **fields)
    p.commit_offsets("before-any-adding", g, t, 2)
    p.describe("after-that", view=_unplaced)
    p.send_offsets("first", g, t, 3, metadata="méta")
    p.commit_offsets("wrong-broker", g, t, 4, to=g.elsewhere)
    p.commit_offsets("missing-topic", g, topics.missing(c))
    p.commit_offsets("missing-partitions", g, t, 5, [-1, 1, 2], None)
    p.commit_offsets("too-long-metadata", g, t, 6, metadata="x" * 4097)
    p.commit_offsets("no-partitions", g, t, partitions=[])
    p.commit_offsets("no-topics", g, t, Topics=[])
    p.commit_offsets("older-epoch-when-open", g, t, 7, ProducerEpoch=p.epoch - 1)
    g.offsets("pending")
    epoch = p.epoch
    p.commit("commit")
    p.commit_offsets("late", g, t, 8, ProducerEpoch=epoch)
    g.offsets("committed", RequireStable=True)
    p.send_offsets("second", g, t, 9)
    p.abort("abort")
    g.offsets("aborted", RequireStable=True)
    p.send_offsets("third", g, t, 10)
    Producer(c).init()
    p.commit_offsets("fenced", g, t, 11)
    g.offsets("after-fencing", RequireStable=True)


@scenario("TxnOffsetCommit", since=2)
def transactional_members(c, version):
    t, p = topics.create(c), Producer(c).init()
    classic = Classic(Group(c, "{}classic"), "a", instance="static").found()
    consumer = Consumer(Group(c, "{}consumer"), "b")
    consumer.join(None, t)
    members = {
        "classic": (classic.group, classic.id, classic.generation),
        "consumer": (consumer.group, consumer.id, consumer.epoch),
        "no-group": (Group(c), "nobody", 1),
    }
    for kind, (g, member, generation) in members.items():
        own = {"MemberId": member, "GenerationId": generation}
        cases = {
            "anonymous": {},
            "member": own,
            "older-generation": own | {"GenerationId": generation - 1},
            "newer-generation": own | {"GenerationId": generation + 1},
            "no-generation": own | {"GenerationId": -1},
            "no-member": own | {"MemberId": ""},
            "unknown-member": own | {"MemberId": "nobody"},
            "instance": own | {"GroupInstanceId": "static"},
            "fenced-instance": own | {"MemberId": "nobody", "GroupInstanceId": "static"},
            "unknown-instance": own | {"GroupInstanceId": "nobody"},
        }
        p.send_offsets(f"{kind}-first", g, t, **own)
        for offset, (label, fields) in enumerate(cases.items()):
            p.commit_offsets(f"{kind}-{label}", g, t, offset, **fields)
    p.commit("commit")
    for kind, (g, *_) in members.items():
        g.offsets(f"{kind}-committed")


@scenario("OffsetFetch", only=[6, 7, 8, -1])
def pending_offsets(c, version):
    t, g, p = topics.create(c, replicas=[[0]] * 3), Group(c), Producer(c).init()

    def look(when):
        for name, stable in {"any": False, "stable": True}.items():
            g.offsets(f"{when}-{name}", {t.name: [0, 1, 2]}, RequireStable=stable)
            g.offsets(f"{when}-{name}-all", RequireStable=stable)

    g.commit(None, t, 1, [0, 2])
    for outcome, committed in {"abort": False, "commit": True}.items():
        p.send_offsets(None, g, t, 2, [0, 1])
        look(f"before-{outcome}")
        p.end(None, committed)
        look(f"after-{outcome}")


@scenario("TxnOffsetCommit", only=[-1])
def overtaken_offsets(c, version):
    t, g = topics.create(c, replicas=[[0]] * 2), Group(c)
    p, q = Producer(c).init(), Producer(c, "q").init()
    p.send_offsets(None, g, t, 1, [0, 1])
    g.describe("made-by-a-pending-commit")
    g.commit("plain", t, 2)
    p.commit()
    g.offsets("after-a-later-plain-commit")
    p.send_offsets(None, g, t, 3)
    q.send_offsets(None, g, t, 4)
    q.commit()
    g.offsets("one-of-two-ended", RequireStable=True)
    p.commit()
    g.offsets("ended-in-reverse", RequireStable=True)
    p.send_offsets(None, g, t, 5, [0, 1])
    g.delete_offsets("delete-offset", t.name)
    p.commit()
    g.offsets("after-deleting-an-offset", RequireStable=True)
    p.send_offsets(None, g, t, 6)
    g.delete("delete-group")
    p.commit()
    g.offsets("after-deleting-the-group", RequireStable=True)
