"""Fetch, outside fetch sessions."""

from differential.rig import log, topics
from differential.rig.log import fetch, reading
from differential.rig.records import at, batch
from differential.rig.scenario import scenario
from differential.rig.topics import TIMEOUT_MS, Topic


@scenario("Fetch")
def fetch_bounds(c, version):
    t, missing = topics.create(c, replicas=[[0]] * 4), topics.missing(c)
    log.fill(c, t)
    log.fill(c, t, 1)
    log.append(c, t, batch(codec="zstd"), 3)
    for offset in (-2, -1, 0, 1, 3, 7, 8, 9, 2**63 - 1):
        fetch(c, f"offset-{offset}", reading(t, offset))
    fetch(c, "empty-log", reading(t, partitions=[2]))
    fetch(c, "zstd", reading(t, partitions=[3]))
    fetch(c, "read-committed", reading(t, partitions=[0, 2, 9]), IsolationLevel=1)
    size = len(batch(at(10, 20, 20)))
    for limit in (0, 1, size - 1, size, 2 * size):
        fetch(c, f"partition-limit-{limit}", reading(t, 0, [2, 1, 0], PartitionMaxBytes=limit))
        fetch(c, f"total-limit-{limit}", reading(t, 0, [2, 1, 0]), MaxBytes=limit)
    fetch(c, "time-is-up", reading(t, 8), MaxWaitMs=10, MinBytes=1)
    fetch(c, "no-topics")
    fetch(c, "no-partitions", reading(t, partitions=[]))
    fetch(c, "twice", reading(t, 0), reading(t, 5))
    fetch(c, "missing", reading(missing), reading(t, 5, [-1, 0, 9]))
    fetch(c, "no-replica", reading(t), to=2)
    if version < 13:
        fetch(c, "odd-names", *(reading(Topic(name, t.id)) for name in topics.ODD_NAMES))
    if version >= 9:
        for epoch in (-2, 0, 1):
            fetch(c, f"leader-epoch-{epoch}", reading(t, 5, CurrentLeaderEpoch=epoch))
    if version >= 12:
        for epoch, offset in [(0, 5), (0, 9), (1, 5)]:
            fetch(c, f"last-epoch-{epoch}-at-{offset}", reading(t, offset, LastFetchedEpoch=epoch))


@scenario("Fetch", only=[4, -1])
def fetch_parked(c, version):
    t = topics.create(c)
    waiting = {"Topics": [reading(t)], "MaxWaitMs": TIMEOUT_MS, "MinBytes": 1}
    parked = c.start("woken", "Fetch", c.connect(0), **waiting)
    log.append(c, t, batch())
    parked()


@scenario("Fetch", only=[10, 11, 12, 15, 16, -1])
def fetch_nearest(c, version):
    """KIP-392, and from version 16 the leader hints of KIP-951."""
    t = topics.create(c, replicas=[[0, 1]])
    log.fill(c, t)
    log.await_follower(c, t, 1, 8)

    def is_suggested():
        answer = c.ask("Fetch", Topics=[reading(t, 8)], RackId="b")
        return answer.Responses[0].Partitions[0].PreferredReadReplica == 1

    c.wait("the leader to suggest its follower", is_suggested)
    for rack in ("", "a", "b", "c", "unknown"):
        fetch(c, f"leader-for-rack-{rack}", reading(t, 5), RackId=rack)
        fetch(c, f"follower-for-rack-{rack}", reading(t, 5), RackId=rack, to=1)
    for offset in (8, 9):
        fetch(c, f"leader-at-{offset}", reading(t, offset), RackId="b")
        fetch(c, f"follower-at-{offset}", reading(t, offset), RackId="b", to=1)
    if version >= 11:
        waiting = {"MaxWaitMs": 10 * TIMEOUT_MS, "MinBytes": 1}
        fetch(c, "a-suggestion-is-not-parked", reading(t, 8), RackId="b", **waiting)
    fetch(c, "follower-read-committed", reading(t, 5), IsolationLevel=1, to=1)
    fetch(c, "follower-newer-epoch", reading(t, CurrentLeaderEpoch=1), to=1)
    fetch(c, "no-replica", reading(t), RackId="c", to=2)
