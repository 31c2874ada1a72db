"""Moving a group between the two protocols."""

from differential.rig import topics
from differential.rig.groups import Group
from differential.rig.members import Classic, Consumer, assignment, subscription
from differential.rig.scenario import scenario


@scenario("JoinGroup", only=[3, 5, -1])
def upgrade_and_downgrade(c, version):
    # One partition leaves an assignor no choice: it stays with whoever has it.
    t, g = topics.create(c), Group(c)
    topics.settle(c)
    old = Classic(g, "old", {"range": subscription(t)}, "consumer").found(assignment(t, [0]))
    old.commit("commit-before", t, offset=1)
    new = Consumer(g, "new")
    new.join("upgrades", t)
    g.describe_consumers("mixed")
    g.describe("mixed-as-classic")
    g.listing("mixed-listed")
    old.heartbeat("old-is-told")
    old.commit("commit-while-mixed", t, offset=2)
    old.commit("commit-of-another-generation", t, GenerationIdOrMemberEpoch=9)
    old.protocols = {"range": subscription(t, [0], old.generation)}
    old.join("old-rejoins")
    old.sync("old-syncs-another-protocol", ProtocolName="other")
    old.sync("old-syncs")
    old.heartbeat("old-beats")
    old.heartbeat("old-beats-in-another-generation", GenerationId=9)
    Classic(g, "stranger", {"other": subscription(t)}, "consumer").join("no-shared-protocol")
    g.describe_consumers("mixed-stable")

    new.leave("downgrades")
    g.describe_consumers("no-longer-a-consumer-group")
    g.describe("classic-again")
    old.heartbeat("old-is-told-again")
    old.join("old-leads")
    old.sync("old-assigns", {old: assignment(t, [0])})
    g.offsets("offsets-kept")


@scenario("ConsumerGroupHeartbeat")
def classic_joins_consumers(c, version):
    t, g = topics.create(c), Group(c)
    topics.settle(c)
    new, old = Consumer(g, "new"), Classic(g, "old", {"range": subscription(t)}, "consumer")
    new.join("new-joins", t)
    old.start_entry("old-joins")()
    old.sync("old-syncs")
    new.acknowledge("new-keeps-its-partition")
    old.leave("old-leaves")
    new.acknowledge("new-is-alone")
    g.describe_consumers("described")


@scenario("ConsumerGroupHeartbeat", only=[-1])
def migration_limits(c, version):
    t, g = topics.create(c), Group(c)
    topics.settle(c)
    worker, new = Classic(g, "worker").found(), Consumer(g, "new")
    worker.commit("committed", t)
    new.join("another-protocol-type", t)
    worker.leave(None)
    new.join("empty-classic-group", t)
    Classic(g, "refused").join("connect-into-consumers")
    new.leave(None)
    Classic(g, "second").start_entry("empty-consumer-group")()
    g.offsets("offsets-kept")
    garbled = Group(c, "{}garbled")
    Classic(garbled, "garbled", {"range": b"\0"}, "consumer").found()
    Consumer(garbled, "new").join("unreadable-subscription", t)
