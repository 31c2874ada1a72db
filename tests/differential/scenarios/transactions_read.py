"""What readers see of transactions: markers, the last stable offset and the aborted lists."""

from differential.rig import log, topics
from differential.rig.log import EARLIEST, LATEST, MAX_TIMESTAMP, reading
from differential.rig.records import T0, at, batch
from differential.rig.scenario import scenario
from differential.rig.topics import TIMEOUT_MS
from differential.rig.transactions import Producer, read

LEVELS = {"uncommitted": 0, "committed": 1}


def _interleave(c, t) -> Producer:
    """Aborted: 0 to 7, 2 to 4 within it, and 11 to 13. Committed: 8 to 10. Open: from 14."""
    a, b = Producer(c, "a").init(), Producer(c, "b", old=True).init()
    a.write(None, t)
    b.write(None, t)
    b.abort()
    log.append(c, t, batch(at(3, 4)))
    a.abort()
    for committed in (True, False):
        b.write(None, t)
        b.end(None, committed)
    a.write(None, t)
    log.append(c, t, batch(at(50)))
    return a


@scenario("Fetch", only=[4, 12, -1])
def isolation(c, version):
    t = topics.create(c)
    still_open = _interleave(c, t)
    for name, level in LEVELS.items():
        for offset in (0, 3, 4, 5, 7, 8, 13, 14, 16, 17, 18):
            read(c, f"{name}-from-{offset}", t, offset, IsolationLevel=level)
    log.fetch(c, "one-batch", reading(t, PartitionMaxBytes=1), IsolationLevel=1)

    def in_order(answer):
        aborted = answer.Responses[0].Partitions[0].AbortedTransactions
        answer.clear()
        answer["Order"] = [each.FirstOffset for each in aborted]

    c.step("order", "Fetch", Topics=[reading(t)], IsolationLevel=1, view=in_order)
    waiting = {"IsolationLevel": 1, "MinBytes": 1, "MaxWaitMs": TIMEOUT_MS}
    parked = c.start("parked", "Fetch", c.connect(0), Topics=[reading(t, 14)], **waiting)
    still_open.abort()
    parked()


@scenario("Fetch", only=[-1])
def isolation_at_a_follower(c, version):
    t = topics.create(c, replicas=[[0, 1]])
    _interleave(c, t)
    log.await_follower(c, t, 1, 17)
    for name, level in LEVELS.items():
        read(c, name, t, to=1, IsolationLevel=level)


@scenario("Fetch", only=[-1])
def isolation_after_trimming(c, version):
    t = topics.create(c)
    still_open = _interleave(c, t)
    # In turn: inside an aborted transaction, past its marker, and past the start of an open one.
    for cut in (5, 8, 16):
        log.trim(c, f"to-{cut}", t.name, cut)
        read(c, f"from-{cut}", t, cut)
    still_open.abort()
    read(c, "ended", t, 16)


@scenario("ListOffsets", only=[1, 2, -1])
def stable_offsets(c, version):
    t, p = topics.create(c), Producer(c).init()
    times = {"earliest": EARLIEST, "latest": LATEST, "max": MAX_TIMESTAMP}
    times |= {f"T0+{ms}": T0 + ms for ms in (0, 2, 50, 51)}

    def look(when):
        for name, level in LEVELS.items():
            for what, time in times.items():
                log.list_offsets(c, f"{when}-{name}-{what}", t.name, time, IsolationLevel=level)

    log.append(c, t, batch(at(0)))
    p.write(None, t)
    log.append(c, t, batch(at(50)))
    look("open")
    p.abort()
    look("ended")
