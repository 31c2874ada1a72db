"""ListOffsets and DeleteRecords."""

from differential.rig import log, topics
from differential.rig.log import EARLIEST, LATEST, MAX_TIMESTAMP, list_offsets, reading, trim
from differential.rig.records import T0, batch
from differential.rig.scenario import scenario


@scenario("ListOffsets")
def find_offsets(c, version):
    t = topics.create(c, replicas=[[0, 1]] * 2)
    log.fill(c, t)
    for time in (*range(-6, 1), 2**63 - 1):
        list_offsets(c, f"time-{time}", t.name, time, [0, 1])
    for ms in (9, 10, 11, 20, 21, 30, 40, 41, 60, 70, 71):
        list_offsets(c, f"T0+{ms}", t.name, T0 + ms)
    list_offsets(c, "read-committed", t.name, LATEST, IsolationLevel=1)
    for epoch in (-2, 0, 1):
        list_offsets(c, f"leader-epoch-{epoch}", t.name, LATEST, epoch=epoch)
    list_offsets(c, "follower", t.name, LATEST, to=1)
    list_offsets(c, "no-replica", t.name, LATEST, to=2)
    list_offsets(c, "twice", t.name, LATEST, [0, 0, 1])
    list_offsets(c, "missing-partitions", t.name, LATEST, [-1, 0, 2])
    list_offsets(c, "no-partitions", t.name, LATEST, [])
    c.step("no-topics", "ListOffsets", ReplicaId=-1)
    for n, name in enumerate([c.name("missing"), *topics.ODD_NAMES]):
        list_offsets(c, f"name-{n}", name, LATEST)


@scenario("DeleteRecords")
def delete_records(c, version):
    t = topics.create(c, replicas=[[0, 1]] * 2)
    log.fill(c, t)
    # In turn: nothing, inside a batch, at a batch's edge, past the greatest time, everything.
    for cut in (0, 1, 3, 7, -1):
        trim(c, f"to-{cut}", t.name, cut)
        for offset in (0, 1, 3, 7, 8):
            log.fetch(c, f"to-{cut}-fetch-{offset}", reading(t, offset))
        times = {"earliest": EARLIEST, "latest": LATEST, "max": MAX_TIMESTAMP, "time": T0}
        for label, time in times.items():
            list_offsets(c, f"to-{cut}-{label}", t.name, time)
    log.produce(c, "written-after", t, batch())
    log.await_follower(c, t, 1, 9, start=8)
    log.fetch(c, "follower-before-the-start", reading(t, 7), to=1)
    for label, offset in {"backwards": 2, "past-the-end": 10, "negative": -2}.items():
        trim(c, label, t.name, offset)
    trim(c, "empty-log", t.name, -1, [1])
    trim(c, "twice", t.name, 8, [0, 0])
    trim(c, "follower", t.name, 0, to=1)
    trim(c, "no-replica", t.name, 0, to=2)
    trim(c, "missing-partitions", t.name, 0, [-1, 0, 2])
    trim(c, "no-partitions", t.name, 0, [])
    c.step("no-topics", "DeleteRecords")
    for n, name in enumerate([c.name("missing"), *topics.ODD_NAMES]):
        trim(c, f"name-{n}", name, 0)


@scenario("DeleteRecords", only=[-1])
def delete_compacted_records(c, version):
    for n, policy in enumerate(["compact", "compact,delete"]):
        t = topics.create(c, f"t{n}", config={"cleanup.policy": policy})
        log.fill(c, t)
        trim(c, policy, t.name, 3)
