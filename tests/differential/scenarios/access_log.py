"""The table of callers: writing and reading partitions."""

from differential.rig import log, topics
from differential.rig.acls import Op, on_cluster, on_topic
from differential.rig.groups import Group
from differential.rig.log import reading
from differential.rig.records import at, batch
from differential.rig.table import callers, row
from differential.rig.transactions import describe_producers


def _three(c):
    """The topic that a row needs, another, and one that is missing."""
    t, u = topics.create(c), topics.create(c, "u")
    for topic in (t, u):
        log.append(c, topic, batch(at(1, 2, 3)))
    return t, u, topics.missing(c)


@row("Produce", 3, 12, -1)
def may_produce(c, version):
    t, *_ = three = _three(c)

    def witness():
        log.list_offsets(c, "unwritten", t.name, log.LATEST)

    for _ in callers(c, on_topic(Op.WRITE), witness=witness):
        log.produce(c, "one", t, batch())
        log.produce(c, "missing-partition", t, batch(), 9)
        data = [log.writing(topic, batch()) for topic in three]
        c.step("several", "Produce", TopicData=data, Acks=1, TimeoutMs=topics.TIMEOUT_MS)
        c.start("unanswered", "Produce", TopicData=data[:1], Acks=0)
        c.step("after-acks-0", "ListPartitionReassignments", Topics=[])
    log.list_offsets(c, "other-topic", three[1].name, log.LATEST)


@row("Fetch", 4, 12, -1)
def may_fetch(c, version):
    t, *_ = three = _three(c)
    Group(c)
    offsets = topics.Topic(topics.OFFSETS, topics.describe(c, topics.OFFSETS).TopicId)
    for _ in callers(c, on_topic(Op.READ), cluster_action=[on_cluster(Op.CLUSTER_ACTION)]):
        log.fetch(c, "one", reading(t))
        log.fetch(c, "missing-partition", reading(t, 0, [9]))
        log.fetch(c, "several", *map(reading, three))
        log.fetch(c, "internal", reading(offsets))


@row("Fetch", 12, -1)
def may_fetch_as_a_replica(c, version):
    t, missing = topics.create(c), topics.missing(c)
    log.append(c, t, batch())
    replica = {"ReplicaId": 1, "ReplicaState": {"ReplicaId": 1, "ReplicaEpoch": 1}}
    for _ in callers(c, on_cluster(Op.CLUSTER_ACTION), reader=[on_topic(Op.ALL).prefixed()]):
        log.fetch(c, "one", reading(t), **replica)
        log.fetch(c, "missing", reading(missing), **replica)


@row("ListOffsets", 1, -1)
def may_list_offsets(c, version):
    t, *_ = three = _three(c)
    ends = [{"PartitionIndex": n, "Timestamp": log.LATEST} for n in (0, 9)]
    asked = [{"Name": topic.name, "Partitions": ends} for topic in three]
    for _ in callers(c, on_topic(Op.DESCRIBE), cluster_action=[on_cluster(Op.CLUSTER_ACTION)]):
        log.list_offsets(c, "one", t.name, log.LATEST)
        c.step("several", "ListOffsets", ReplicaId=-1, Topics=asked)


@row("OffsetForLeaderEpoch")
def may_find_epoch_ends(c, version):
    ends = [{"Partition": 0, "LeaderEpoch": 0}]
    asked = [{"Topic": topic.name, "Partitions": ends} for topic in _three(c)]
    for _ in callers(c, on_topic(Op.DESCRIBE), instead=on_cluster(Op.CLUSTER_ACTION)):
        c.step("one", "OffsetForLeaderEpoch", ReplicaId=-1, Topics=asked[:1])
        c.step("several", "OffsetForLeaderEpoch", ReplicaId=-1, Topics=asked)
        c.step("as-a-replica", "OffsetForLeaderEpoch", ReplicaId=1, Topics=asked[:1])


@row("DeleteRecords")
def may_delete_records(c, version):
    t, *_ = three = _three(c)
    cut = [{"PartitionIndex": 0, "Offset": 2}]
    asked = [{"Name": topic.name, "Partitions": cut} for topic in three]

    def witness():
        log.list_offsets(c, "undeleted", t.name, log.EARLIEST)

    for _ in callers(c, on_topic(Op.DELETE), witness=witness, cluster=[on_cluster(Op.ALL)]):
        c.step("one", "DeleteRecords", Topics=asked[:1], TimeoutMs=topics.TIMEOUT_MS)
        c.step("several", "DeleteRecords", Topics=asked, TimeoutMs=topics.TIMEOUT_MS)


@row("DescribeProducers")
def may_describe_producers(c, version):
    t, *_ = three = _three(c)
    log.append(c, t, batch(at(5), ProducerId=log.producer_id(c), ProducerEpoch=0, BaseSequence=0))
    asked = [{"Name": topic.name, "PartitionIndexes": [0, 9]} for topic in three]
    for _ in callers(c, on_topic(Op.READ)):
        describe_producers(c, "one", t.name)
        c.step("several", "DescribeProducers", Topics=asked)
        describe_producers(c, "odd-name", "a/b")
