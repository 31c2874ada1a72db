"""A transaction's life: InitProducerId, AddPartitionsToTxn, Produce, EndTxn and the timeout."""

from differential.rig import log, topics
from differential.rig.cluster import BROKERS
from differential.rig.groups import ODD_IDS
from differential.rig.records import batch
from differential.rig.scenario import scenario
from differential.rig.topics import Topic
from differential.rig.transactions import (
    STATE,
    TRANSACTION_KEY,
    Producer,
    describe_producers,
    read,
    succeeded,
)

MAX_TIMEOUT_MS = 900_000


@scenario("FindCoordinator", since=1)
def find_transactions(c, version):
    p = Producer(c)
    port = next(b.Port for b in c.ask("Metadata", Topics=[]).Brokers if b.NodeId == p.broker)

    def its_broker(answer):
        for found in answer.get("Coordinators", [answer]):
            if (found.NodeId, found.Port) == (p.broker, port):
                found.update(NodeId="<its broker>", Port="<its port>")

    fields = {"KeyType": TRANSACTION_KEY, "Key": p.key, "CoordinatorKeys": [p.key]}
    for broker in BROKERS:
        c.step(f"broker-{broker}", "FindCoordinator", broker, view=its_broker, **fields)


@scenario("InitProducerId")
def init_transactions(c, version):
    p = Producer(c)
    for timeout in (-1, 0, MAX_TIMEOUT_MS + 1):
        p.init(f"timeout-{timeout}", TransactionTimeoutMs=timeout)
    p.init("wrong-broker", to=p.elsewhere)
    p.describe("not-made-by-those")
    p.init("first", TransactionTimeoutMs=MAX_TIMEOUT_MS).describe("after-first")
    p.init("second").describe("after-second")
    if version >= 3:
        own = {"ProducerId": p.id, "ProducerEpoch": p.epoch}
        p.init("bump", **own).init("bump-retried", **own)
        p.init("next-bump", ProducerId=p.id, ProducerEpoch=p.epoch)
        p.init("two-bumps-behind", **own)
        p.init("newer-epoch", ProducerId=p.id, ProducerEpoch=p.epoch + 1)
        p.init("other-producer", ProducerId=p.id + 1_000_000, ProducerEpoch=p.epoch)
        p.init("id-without-epoch", ProducerId=p.id)
        own = {"ProducerId": p.id, "ProducerEpoch": p.epoch}
        p.init("successor").init("fenced", **own).describe("after-all")
        Producer(c, "q").init("bump-of-an-unknown-id", **own)


@scenario("InitProducerId", only=[-1])
def odd_transactional_ids(c, version):
    for n, pattern in enumerate(ODD_IDS):
        Producer(c, f"p{n}", pattern).init(f"id-{n}").describe(f"id-{n}-described")


@scenario("EndTxn", only=[1, 4, 5])
def fencing(c, version):
    t, p = topics.create(c), Producer(c).init()
    p.write(None, t)
    successor = Producer(c).init("successor")
    successor.describe("after-successor")
    read(c, "aborted", t)
    p.add("zombie-adds", {t.name: [0]})
    p.produce("zombie-writes", t)
    p.commit("zombie-commits")
    p.abort("zombie-aborts")
    p.init("zombie-bumps", ProducerId=p.id, ProducerEpoch=p.epoch)
    successor.write("successor-writes", t)
    successor.commit("successor-commits")
    read(c, "stored", t)


@scenario("EndTxn", only=[4, 5])
def bump_in_a_transaction(c, version):
    t, p = topics.create(c), Producer(c).init()
    p.write(None, t)
    own = {"ProducerId": p.id, "ProducerEpoch": p.epoch}
    p.init("bump", **own).init("retried", **own).describe("described")
    read(c, "aborted", t)


@scenario("AddPartitionsToTxn", only=range(4))
def add_partitions(c, version):
    t, p = topics.create(c, replicas=[[0]] * 3), Producer(c).init().init()
    for label, fields in (p.strangers() | {"wrong-broker": {"to": p.elsewhere}}).items():
        p.add(label, {t.name: [0]}, **fields)
    p.add("missing-topic", {t.name: [0], c.name("missing"): [0]})
    p.add("missing-partitions", {t.name: [-1, 0, 3]})
    p.add("odd-names", {name: [0] for name in topics.ODD_NAMES})
    p.describe("not-begun-by-those")
    p.add("first", {t.name: [0]})
    p.add("again", {t.name: [0]})
    p.add("more", {t.name: [0, 1]})
    p.add("twice", {t.name: [1, 1]})
    p.add("no-partitions", {t.name: []})
    p.add("no-topics", {})
    p.describe("ongoing")
    p.commit("committed", version=4)
    read(c, "only-markers", t, partitions=[0, 1, 2])


@scenario("Produce")
def transactional_writes(c, version):
    t, p = topics.create(c, replicas=[[0], [0]]), Producer(c).init()
    p.produce("before-any-adding", t)
    p.write("first", t)
    p.produce("retry", t, header={"BaseSequence": 0})
    p.produce("gap", t, header={"BaseSequence": 9})
    p.produce("partition-not-added", t, 1)
    p.describe("ongoing")
    for outcome, committed in {"commit": True, "abort": False}.items():
        p.write(f"before-{outcome}", t)
        late = {"ProducerEpoch": p.epoch}
        p.end(outcome, committed)
        p.produce(f"late-after-{outcome}", t, header=late)
        p.describe(f"after-{outcome}")
    Producer(c).init()
    p.produce("fenced", t)
    read(c, "stored", t, partitions=[0, 1])


@scenario("Produce", only=[10, 11, -1])
def odd_transactional_writes(c, version):
    t, p = topics.create(c, replicas=[[0, 1]] * 2), Producer(c).init().init()
    if p.old:
        p.add(None, {t.name: [0, 1]})
    for label, fields in p.strangers().items():
        named = "TransactionalId" in fields
        p.produce(label, t, 1, **fields if named else {"header": fields})
    p.produce("null-id", t, TransactionalId=None)
    p.produce("missing-partition", t, 2)
    p.describe("after-those")
    p.produce("first", t)
    p.produce("follower", t, to=1)
    p.produce("not-transactional", t, header={"Attributes": 0}, TransactionalId=None)
    p.produce("acks-1", t, Acks=1)
    p.commit("commit")
    p.write("next-with-a-gap", t, header={"BaseSequence": 20})
    p.write("next", t)
    # These come last: Kafka remembers a rejected batch's sequence, and then rejects higher ones.
    p.produce("newer-epoch-when-open", t, header={"ProducerEpoch": p.epoch + 1})
    p.produce("older-epoch-when-open", t, header={"ProducerEpoch": p.epoch - 1})
    ended = {"ProducerEpoch": p.epoch, "BaseSequence": 0}
    p.abort("abort")
    p.produce("retry-after-the-marker", t, header=ended)
    read(c, "stored", t)


@scenario("Produce", only=[11, 12, -1])
def first_sequence(c, version):
    t, p = topics.create(c), Producer(c).init()
    p.write("not-from-0", t, header={"BaseSequence": 4})


@scenario("EndTxn")
def end_transactions(c, version):
    t, p = topics.create(c, replicas=[[0], [1]]), Producer(c).init().init()
    p.commit("commit-of-nothing")
    p.abort("abort-of-nothing")
    p.describe("after-nothing")
    for outcome, committed in {"commit": True, "abort": False}.items():
        p.write(None, t)
        p.write(None, t, 1, to=1)
        if committed:
            for label, fields in (p.strangers() | {"wrong-broker": {"to": p.elsewhere}}).items():
                p.commit(label, **fields)
        epoch = p.epoch
        p.end(outcome, committed)
        p.end(f"{outcome}-retried", committed, ProducerEpoch=epoch)
        p.end(f"{outcome}-reversed", not committed, ProducerEpoch=epoch)
        p.describe(f"after-{outcome}")
        p.commit(f"commit-of-nothing-after-{outcome}")
        p.abort(f"abort-of-nothing-after-{outcome}")
    p.write(None, t)
    epoch = p.epoch
    p.commit()
    p.write(None, t)
    # Only the second generation can tell that this is not meant for the open transaction.
    p.commit("late", ProducerEpoch=epoch)
    p.describe("after-late")
    read(c, "stored-0", t)
    read(c, "stored-1", t, partitions=[1], to=1)


@scenario("EndTxn", only=[4, 5])
def timeout(c, version):
    def begin(attempt: int):
        """On a slow machine the transaction may be over before its write arrives."""
        t, p = topics.create(c), Producer(c, "p", f"{{}}p{attempt}")
        p.init(TransactionTimeoutMs=500 << attempt)
        try:
            p.write(None, t)
        except AssertionError:
            p.await_state("CompleteAbort")
            topics.delete(c, t)
            return None
        return t, p

    def any_timeout(answer):
        del answer.TransactionStates[0]["TransactionTimeoutMs"]

    t, p = next(filter(None, map(begin, range(6))))
    p.await_state("CompleteAbort")
    p.describe("described", view=any_timeout)
    read(c, "aborted", t)
    describe_producers(c, "producers", t.name)
    own = {"ProducerId": p.id, "ProducerEpoch": p.epoch}
    p.produce("writes", t)
    p.add("adds", {t.name: [0]})
    p.commit("commits")
    p.abort("aborts")
    p.init("bumps", **own)


@scenario("EndTxn", only=[-1])
def transaction_on_a_deleted_topic(c, version):
    t, kept, p = topics.create(c), topics.create(c, "kept"), Producer(c).init()
    for topic in (t, kept):
        p.write(None, topic)
    topics.delete(c, t)
    p.commit("commit")
    p.describe("described")
    read(c, "kept", kept)


@scenario("Produce", only=[-1])
def state_topic(c, version):
    found = topics.describe(c, STATE, Producer(c).broker)
    assert succeeded(found), found
    leader = next(p.LeaderId for p in found.Partitions if p.PartitionIndex == 0)
    log.produce(c, "refused", Topic(STATE, found.TopicId), batch(), to=leader)

    def counted(answer):
        answer.Topics[0]["Partitions"] = [len(p.ReplicaNodes) for p in answer.Topics[0].Partitions]

    c.step("listed", "Metadata", leader, Topics=[{"Name": STATE}], view=counted)
