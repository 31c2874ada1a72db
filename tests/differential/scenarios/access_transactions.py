"""The table of callers: idempotent and transactional producers."""

from differential.rig import log, topics
from differential.rig.acls import Op, on_cluster, on_group, on_topic, on_transaction
from differential.rig.groups import Group
from differential.rig.records import batch
from differential.rig.table import callers, row
from differential.rig.transactions import TRANSACTION_KEY, Producer, describe_producers

WRITE_ID = on_transaction(Op.WRITE)


@row("FindCoordinator", 1, -1)
def may_find_a_transaction(c, version):
    p, other = Producer(c).key, c.name("q")
    for _ in callers(c, on_transaction(Op.DESCRIBE), other_kind=[on_group(Op.ALL, "{}p")]):
        c.step("one", c.api, KeyType=TRANSACTION_KEY, Key=p, CoordinatorKeys=[p])
        c.step("several", c.api, KeyType=TRANSACTION_KEY, Key=other, CoordinatorKeys=[p, other])


@row("InitProducerId")
def may_be_idempotent(c, version):
    log.producer_id(c)
    write, everywhere = on_topic(Op.WRITE), on_topic(Op.WRITE, "*")
    others = {
        "all_on_a_prefix": [on_topic(Op.ALL).prefixed()],
        "every_topic": [everywhere],
        "reader": [on_topic(Op.READ, "*")],
        "transactional": [on_transaction(Op.ALL, "*")],
        "from_elsewhere": [write.but(host="127.0.0.9")],
        "denied_that_topic": [write, write.denied()],
        "denied_another_topic": [write, on_topic(Op.WRITE, "{}u").denied()],
        "denied_its_prefix": [write, write.prefixed().denied()],
        "denied_every_topic": [write, everywhere.denied()],
        "denied_all_operations": [write, on_topic(Op.ALL).denied()],
        "denied_a_shorter_prefix": [write.prefixed("{}tu"), write.prefixed("{}t").denied()],
        "denied_a_longer_prefix": [write.prefixed("{}t"), write.prefixed("{}tu").denied()],
        "denied_the_prefix_as_a_name": [write.prefixed("{}t"), write.denied()],
        "every_topic_but_one": [everywhere, write.denied()],
        "denied_on_the_cluster": [write, on_cluster(Op.IDEMPOTENT_WRITE).denied()],
    }
    for _ in callers(c, write, instead=on_cluster(Op.IDEMPOTENT_WRITE), **others):
        c.step("init", "InitProducerId", TransactionalId=None)


@row("InitProducerId")
def may_init_a_transaction(c, version):
    p = Producer(c).init()
    others = {"idempotent": [on_cluster(Op.ALL), on_topic(Op.ALL, "*")]}
    for _ in callers(c, WRITE_ID, witness=lambda: p.describe("unfenced"), **others):
        p.init("init")
        p.init("bad-timeout", TransactionTimeoutMs=-1)


@row("Produce", 11, -1)
def may_produce_in_a_transaction(c, version):
    t, p = topics.create(c), Producer(c).init()
    p.write(None, t)
    needs = WRITE_ID, on_topic(Op.WRITE)
    for _ in callers(c, *needs, witness=lambda: describe_producers(c, "unwritten", t.name)):
        p.produce("one", t)
        p.produce("no-id", t, TransactionalId=None)
        p.produce("another-id", topics.missing(c), TransactionalId=c.name("q"))
        log.produce(c, "only-the-id", t, batch(), TransactionalId=p.key)


@row("AddPartitionsToTxn", 3)
def may_add_partitions(c, version):
    t, u, p = topics.create(c), topics.create(c, "u"), Producer(c, old=True).init()
    needs = WRITE_ID, on_topic(Op.WRITE)
    rest = {"older": range(3), "every_topic": [WRITE_ID, on_topic(Op.ALL, "*")]}
    for _ in callers(c, *needs, witness=lambda: p.describe("nothing-added"), **rest):
        p.add("one", {t.name: [0]})
        p.add("two", {t.name: [0], u.name: [0]})
        p.add("several", {name: [0] for name in (t.name, u.name, c.name("missing"))})
        p.add("internal", {t.name: [0], topics.OFFSETS: [0]})


@row("AddOffsetsToTxn")
def may_add_offsets(c, version):
    g, p = Group(c), Producer(c, old=True).init()
    for _ in callers(c, WRITE_ID, on_group(Op.READ), witness=lambda: p.describe("nothing-added")):
        p.add_offsets("one", g)


@row("TxnOffsetCommit", 0, -1)
def may_commit_in_a_transaction(c, version):
    t, u, g, p = topics.create(c), topics.create(c, "u"), Group(c), Producer(c).init()
    if p.old:
        p.add_offsets(None, g)
    offsets = [{"PartitionIndex": n, "CommittedOffset": 7} for n in (0, 9)]
    asked = [{"Name": name, "Partitions": offsets} for name in (t.name, u.name, c.name("missing"))]

    def witness():
        g.offsets("nothing-pending", {t.name: [0]}, RequireStable=True)

    for _ in callers(c, WRITE_ID, on_group(Op.READ), on_topic(Op.READ), witness=witness):
        p.commit_offsets("one", g, t)
        p.commit_offsets("several", g, t, Topics=asked)


@row("EndTxn", 0, -1)
def may_end_a_transaction(c, version):
    t, p = topics.create(c), Producer(c).init()
    for _ in callers(c, WRITE_ID, witness=lambda: p.describe("still-open")):
        p.write(None, t)
        p.commit("commit")


@row("WriteTxnMarkers")
def may_write_markers(c, version):
    t, p = topics.create(c), Producer(c, old=True).init()
    p.write(None, t)
    marker = {"ProducerId": p.id, "ProducerEpoch": p.epoch, "CoordinatorEpoch": 0}
    marker["Topics"] = [{"Name": name, "PartitionIndexes": [0]} for name in (t.name, c.name("no"))]
    for _ in callers(
        c,
        on_cluster(Op.ALTER),
        instead=on_cluster(Op.CLUSTER_ACTION),
        witness=lambda: describe_producers(c, "still-open", t.name),
        producer=[on_topic(Op.ALL), on_transaction(Op.ALL)],
    ):
        c.step("abort", "WriteTxnMarkers", Markers=[marker])


@row("DescribeTransactions")
def may_describe_transactions(c, version):
    p, q = Producer(c).init(), Producer(c, "q").init()
    for name in "tu":
        p.write(None, topics.create(c, name))
    need = on_transaction(Op.DESCRIBE)
    others = {
        "one_topic_of_two": [need, on_topic(Op.DESCRIBE)],
        "both_topics": [need, on_topic(Op.WRITE).prefixed()],
    }
    for _ in callers(c, need, **others):
        p.describe("one")
        p.describe("several", TransactionalIds=[p.key, q.key, c.name("missing")])


@row("ListTransactions")
def may_list_transactions(c, version):
    _, q = Producer(c).init(), Producer(c, "q").init()
    for _ in callers(c, on_transaction(Op.DESCRIBE), hides=True, cluster=[on_cluster(Op.ALL)]):
        c.step("all", "ListTransactions")
        c.step("by-producer", "ListTransactions", ProducerIdFilters=[q.id])
