"""DescribeProducers, DescribeTransactions, ListTransactions and WriteTxnMarkers."""

from differential.rig import log, topics
from differential.rig.records import at, batch
from differential.rig.scenario import scenario
from differential.rig.transactions import LONG_MS, Producer, describe_producers, read

STATES = [
    *("Empty", "Ongoing", "PrepareCommit", "PrepareAbort", "CompleteCommit", "CompleteAbort"),
    *("PrepareEpochFence", "Dead"),
]


def _one_in_each_state(c, t) -> list[Producer]:
    """Empty, open, committed and aborted, at one coordinator."""
    empty = Producer(c, "empty").init()
    ongoing, committed, aborted = (
        empty.neighbour(name).init() for name in ("open", "committed", "aborted")
    )
    for p in (ongoing, committed, aborted):
        p.write(None, t)
    committed.commit()
    aborted.abort()
    return [empty, ongoing, committed, aborted]


@scenario("DescribeProducers")
def producers(c, version):
    t = topics.create(c, replicas=[[0, 1]] * 2)
    _one_in_each_state(c, t)
    old = Producer(c, "old", old=True).init()
    old.write(None, t)
    old.commit()
    idempotent = log.producer_id(c)
    c.alias(idempotent, "idempotent")
    log.append(c, t, batch(at(5, 9, 7), ProducerId=idempotent, ProducerEpoch=0, BaseSequence=0))
    describe_producers(c, "leader", t.name, [0, 1])
    log.await_follower(c, t, 1, 14)
    describe_producers(c, "follower", t.name, to=1)
    describe_producers(c, "no-replica", t.name, to=2)
    describe_producers(c, "twice", t.name, [1, 1])
    describe_producers(c, "missing-partitions", t.name, [-1, 1, 2])
    describe_producers(c, "no-partitions", t.name, [])
    c.step("no-topics", "DescribeProducers")
    for n, name in enumerate([c.name("missing"), *topics.ODD_NAMES]):
        describe_producers(c, f"name-{n}", name)


@scenario("DescribeTransactions")
def describe_transactions(c, version):
    t, u = topics.create(c), topics.create(c, "u", [[0]] * 3)
    everyone = _one_in_each_state(c, t)
    p = everyone[1]
    for partition in (2, 0):
        p.write(None, u, partition)
    p.describe("all", TransactionalIds=[each.key for each in everyone])
    p.describe("unknown", TransactionalIds=[p.neighbour("unknown").key])
    p.describe("wrong-broker", to=p.elsewhere)
    p.describe("twice", TransactionalIds=[p.key] * 2)
    p.describe("empty-id", TransactionalIds=[""])
    p.describe("none", TransactionalIds=[])
    everyone[2].init().describe("begun-anew")


@scenario("ListTransactions")
def list_transactions(c, version):
    empty, ongoing, committed, _ = _one_in_each_state(c, topics.create(c))

    def only_ours(answer):
        listed = answer.TransactionStates
        answer["TransactionStates"] = [t for t in listed if t.TransactionalId.startswith(c.prefix)]

    cases = {
        "all": {},
        "other-broker": {"to": empty.elsewhere},
        **{state: {"StateFilters": [state]} for state in STATES},
        "two-states": {"StateFilters": ["Empty", "Ongoing", "Empty"]},
        "unknown-states": {"StateFilters": ["ongoing", "Nonsense", ""]},
        "known-and-unknown-states": {"StateFilters": ["Ongoing", "Nonsense"]},
        "producers": {"ProducerIdFilters": [ongoing.id, committed.id, -1]},
        "unknown-producer": {"ProducerIdFilters": [2**62]},
        "state-and-producer": {"StateFilters": ["Empty"], "ProducerIdFilters": [ongoing.id]},
    }
    if version >= 1:
        cases["longer-than-any"] = {"DurationFilter": LONG_MS}
        cases["negative-duration"] = {"DurationFilter": -2}
    if version >= 2:
        patterns = {"whole": ".*-(open|empty)\\d*", "part": "open", "empty": "", "faulty": "("}
        cases |= {f"pattern-{name}": {"TransactionalIdPattern": p} for name, p in patterns.items()}
    for label, fields in cases.items():
        empty.step(label, "ListTransactions", view=only_ours, **fields)
    if version >= 1:
        running = {"DurationFilter": 0, "ProducerIdFilters": [ongoing.id]}
        c.wait(
            "the transaction to have an age",
            lambda: empty.step(None, "ListTransactions", **running).TransactionStates,
        )
        empty.step("longer-than-0", "ListTransactions", view=only_ours, **running)


@scenario("WriteTxnMarkers")
def write_markers(c, version):
    t, p = topics.create(c, replicas=[[0, 1]] * 3), Producer(c, old=True).init().init()

    def mark(label, name=t.name, partitions=(0,), to=0, **fields):
        marker = {"ProducerId": p.id, "ProducerEpoch": p.epoch, "CoordinatorEpoch": 0} | fields
        marker["Topics"] = [{"Name": name, "PartitionIndexes": partitions}]
        c.step(label, "WriteTxnMarkers", to, Markers=[marker])

    p.write(None, t)
    p.commit()
    p.write(None, t)
    describe_producers(c, "hanging", t.name)
    mark("older-epoch", ProducerEpoch=p.epoch - 1)
    mark("older-coordinator", CoordinatorEpoch=-1)
    mark("follower", to=1)
    mark("no-replica", to=2)
    mark("missing-topic", c.name("missing"))
    mark("missing-partitions", partitions=[-1, 3])
    c.step("no-markers", "WriteTxnMarkers")
    read(c, "still-hanging", t)
    mark("abort")
    read(c, "aborted", t)
    describe_producers(c, "freed", t.name)
    p.describe("coordinator-is-not-told")
    mark("again")
    mark("never-written-to", partitions=[1])
    read(c, "stored", t, partitions=[0, 1])
    mark("commit", partitions=[2], TransactionResult=True)
