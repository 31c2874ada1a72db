"""The classic group protocol. Unless a scenario says otherwise, its protocol type is Connect's."""

from differential.rig import topics
from differential.rig.groups import ODD_IDS, Group
from differential.rig.members import Classic
from differential.rig.scenario import scenario


@scenario("JoinGroup")
@scenario("SyncGroup")
@scenario("Heartbeat")
@scenario("LeaveGroup")
def rebalance(c, version):
    g = Group(c)
    a = Classic(g, "a", {"x": b"ax", "y": b"ay"})
    b = Classic(g, "b", {"z": b"bz", "y": b""})
    a.start_entry("a-joins")()
    a.heartbeat("a-beats-before-sync")
    g.describe("completing")
    a.sync("a-syncs", {a: b"all"})
    a.heartbeat("a-beats")

    joining = b.start_entry("b-joins")
    g.await_state("PreparingRebalance", 2)
    g.describe("preparing")
    a.heartbeat("a-is-told")
    a.sync("a-syncs-too-late")
    a.join("a-rejoins")
    joining()
    b.join("b-repeats-its-join")
    syncing = b.start_sync("b-syncs")
    a.sync("a-shares", {a: b"first", b: b"second"})
    syncing()
    b.sync("b-syncs-again")
    b.join("b-rejoins-unchanged")
    b.heartbeat("old-generation", GenerationId=1)
    g.describe("stable")

    a.leave("a-leaves")
    a.heartbeat("a-is-gone")
    b.heartbeat("b-is-told")
    b.join("b-leads")
    b.sync("b-assigns-nothing")
    b.leave("b-leaves")
    g.describe("empty")


@scenario("JoinGroup")
def join_refusals(c, version):
    g = Group(c)
    faults = {
        "empty-id": {"GroupId": ""},
        "short-timeout": {"SessionTimeoutMs": 5999},
        "long-timeout": {"SessionTimeoutMs": 1_800_001},
        "unknown-member": {"MemberId": "nobody"},
        "no-type": {"ProtocolType": ""},
        "no-protocols": {"Protocols": []},
        "wrong-broker": {"to": g.elsewhere},
    }
    for label, fields in faults.items():
        Classic(g, label).join(f"new-{label}", **fields)
    a = Classic(g, "a").found()
    faults |= {
        "other-type": {"ProtocolType": "other"},
        "other-protocol": {"Protocols": [{"Name": "q"}]},
    }
    for label, fields in faults.items():
        Classic(g, label).join(f"live-{label}", **fields)
    a.heartbeat("undisturbed")
    a.join("leader-rejoins", SessionTimeoutMs=1_800_000, Reason="asked to")
    a.leave(None)
    Classic(g, "b", {"q": b""}, "other").start_entry("empty-group-takes-another-type")()
    if version >= 4:
        pending = Classic(Group(c, "{}pending"), "pending")
        pending.join("pending")
        pending.heartbeat("pending-beats")
        pending.leave("pending-leaves")
        pending.join("pending-is-forgotten")


@scenario("JoinGroup", only=[-1])
def odd_group_ids(c, version):
    for n, pattern in enumerate(ODD_IDS):
        g = Group(c, pattern)
        member = Classic(g, f"m{n}").found()
        g.describe(f"{n}-described")
        member.leave(f"{n}-left")
        g.delete(f"{n}-deleted")


@scenario("SyncGroup")
@scenario("Heartbeat")
def member_refusals(c, version):
    g = Group(c)
    a = Classic(g, "a")
    send = a.sync if c.api == "SyncGroup" else a.heartbeat
    send("missing-group", MemberId="nobody")
    a.found()
    send("empty-id", GroupId="")
    send("wrong-broker", to=g.elsewhere)
    send("unknown-member", MemberId="nobody")
    send("empty-member", MemberId="")
    send("unknown-instance", GroupInstanceId="nobody")
    for generation in (-1, 0, 2):
        send(f"generation-{generation}", GenerationId=generation)
    if c.api == "SyncGroup":
        send("null-protocol", ProtocolType=None, ProtocolName=None)
        send("other-type", ProtocolType="other")
        send("other-protocol", ProtocolName="q")
        a.join(None)
        shares = [
            {"MemberId": "nobody", "Assignment": b"lost"},
            {"MemberId": a.id, "Assignment": b"a"},
        ]
        send("share-of-a-stranger", Assignments=shares)
    a.leave(None)
    send("empty-group")


@scenario("LeaveGroup")
def leave_refusals(c, version):
    g = Group(c)

    def leave(label, *members, **rest):
        first = members[0].get("MemberId", "") if members else ""
        g.send(label, "LeaveGroup", MemberId=first, Members=members, **rest)

    nobody = {"MemberId": "nobody"}
    leave("missing-group", nobody)
    a = Classic(g, "a", instance="i").found()
    leave("empty-id", nobody, GroupId="")
    leave("wrong-broker", {"MemberId": a.id}, to=g.elsewhere)
    leave("unknown-member", nobody)
    leave("no-members")
    leave("unknown-instance", {"GroupInstanceId": "j"})
    leave("fenced-instance", nobody | {"GroupInstanceId": "i"})
    leave("by-instance", {"GroupInstanceId": "i", "Reason": "removed"}, nobody)
    leave("twice", {"MemberId": a.id}, {"MemberId": a.id})
    g.describe("left")


@scenario("JoinGroup", since=5)
def static_members(c, version):
    t, g = topics.create(c), Group(c)
    a, b = Classic(g, "a", instance="i").found(), Classic(g, "b", instance="j")
    joining = b.start_entry("b-joins")
    g.await_state("PreparingRebalance", 2)
    a.join("a-rejoins")
    joining()
    a.sync("a-shares", {a: b"first", b: b"second"})
    b.sync("b-syncs")

    b2 = Classic(g, "b2", b.protocols, instance="j")
    b2.join("follower-restarts")
    b2.sync("follower-keeps-its-share")
    b.heartbeat("fenced-heartbeat")
    b.sync("fenced-sync")
    b.join("fenced-join")
    b.commit("fenced-commit", t)
    b.leave("fenced-leave")
    a2 = Classic(g, "a2", a.protocols, instance="i")
    a2.join("leader-restarts")
    a2.sync("leader-keeps-its-share")
    b2.heartbeat("no-rebalance")
    g.describe("described")

    b2.protocols = {"p": b"changed"}
    joining = b2.start_join("fenced-while-parked")
    g.await_state("PreparingRebalance", 2)
    replacing = Classic(g, "b3", instance="j").start_join("replaces-the-parked")
    joining()
    a2.join("completes")
    replacing()


@scenario("OffsetCommit", only=[2, 7, -1])
def commits_in_a_rebalance(c, version):
    t, g = topics.create(c), Group(c)
    a, b = Classic(g, "a").found(), Classic(g, "b")
    a.commit("stable", t, offset=1)
    a.commit("other-generation", t, GenerationIdOrMemberEpoch=2)
    a.commit("unknown-member", t, MemberId="nobody")
    g.commit("no-member", t)
    joining = b.start_entry(None)
    g.await_state("PreparingRebalance", 2)
    a.commit("preparing", t, offset=2)
    a.join(None)
    joining()
    a.commit("completing", t, offset=3)
    g.offsets("kept")


@scenario("JoinGroup", only=[-1])
def rebalance_timeout(c, version):
    g = Group(c)
    a, b = Classic(g, "a"), Classic(g, "b")
    a.found()
    # A group waits as long as its most patient member, so until the last join nothing times out.
    b.join(None)
    joining = b.start_join(None)
    g.await_state("PreparingRebalance", 2)
    a.join(None, RebalanceTimeoutMs=1)
    joining()
    a.sync(None)
    b.sync(None)
    b.protocols = {"p": b"changed"}
    b.join("without-the-silent-member", RebalanceTimeoutMs=1000)
    a.heartbeat("dropped")
