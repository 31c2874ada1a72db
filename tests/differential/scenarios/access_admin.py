"""The table of callers: topics, configs and replicas."""

from differential.rig import topics
from differential.rig.acls import Op, on_cluster, on_topic
from differential.rig.table import callers, row
from differential.rig.topics import TIMEOUT_MS
from differential.scenarios.configs import BROKER, CLIENT_METRICS, GROUP, LOGGER, TOPIC

RETENTION = "retention.ms"


def _three(c):
    """The name of the topic that a row needs, of another, and of one that is missing."""
    return [topics.create(c).name, topics.create(c, "u").name, c.name("missing")]


def _resources(c):
    others = [(BROKER, "0"), (BROKER, ""), (CLIENT_METRICS, "m"), (GROUP, c.name("g"))]
    pairs = [(TOPIC, name) for name in _three(c)] + others
    return [{"ResourceType": kind, "ResourceName": name} for kind, name in pairs]


@row("CreateTopics", 2, -1)
def may_create_topics(c, version):
    t, u = c.name("t"), topics.create(c, "u").name

    def one_config(answer):
        for topic in answer.Topics:
            if topic.get("Configs"):
                topic["Configs"] = [it for it in topic.Configs if it.Name == RETENTION]

    def create(label, *names, **rest):
        specs = [topics.spec(name, config={RETENTION: 1000000}) for name in names]
        fields = {"Topics": specs, "TimeoutMs": TIMEOUT_MS, "view": one_config}
        made = c.step(label, "CreateTopics", **fields, **rest).Topics
        if made := [{"Name": topic.Name} for topic in made if topic.ErrorCode == 0]:
            c.ask("DeleteTopics", Topics=made, TimeoutMs=TIMEOUT_MS)

    need = on_topic(Op.CREATE)
    others = {"with_configs": [need, on_topic(Op.DESCRIBE_CONFIGS)]}
    for _ in callers(c, need, instead=on_cluster(Op.CREATE), **others):
        create("one", t)
        create("several", t, u, "a/b")
        create("twice", t, t)
        create("validating", u, ValidateOnly=True)


def _delete_topics(c, by_id, **rest):
    known = {name: topics.create(c, name) for name in "tu"} | {"missing": topics.missing(c)}

    def delete(label, *names):
        chosen = [known[name] for name in names]
        asked = [{"TopicId": t.id, "Name": None} if by_id else {"Name": t.name} for t in chosen]
        fields = {"Topics": asked, "TopicNames": [t.name for t in chosen], "TimeoutMs": TIMEOUT_MS}
        for result in c.step(label, "DeleteTopics", **fields).Responses:
            if result.ErrorCode == 0:
                name = result.Name.removeprefix(c.prefix)
                topics.await_gone(c, known[name])
                known[name] = topics.create(c, name)

    for _ in callers(c, on_topic(Op.DELETE), instead=on_cluster(Op.DELETE), **rest):
        delete("one", "t")
        delete("others", "u", "missing")


@row("DeleteTopics", 1, -1)
def may_delete_topics(c, version):
    _delete_topics(c, by_id=False)


@row("DeleteTopics")
def may_delete_topics_by_id(c, version):
    blind = [on_topic(Op.DELETE).prefixed(), on_topic(Op.DESCRIBE).prefixed().denied()]
    _delete_topics(c, by_id=True, older=[], blind=blind)


@row("CreatePartitions")
def may_create_partitions(c, version):
    asked = [{"Name": name, "Count": 2, "Assignments": None} for name in _three(c)]
    for _ in callers(c, on_topic(Op.ALTER), cluster=[on_cluster(Op.ALL)]):
        c.step("one", "CreatePartitions", Topics=asked[:1], TimeoutMs=TIMEOUT_MS)
        c.step("several", "CreatePartitions", Topics=asked, TimeoutMs=TIMEOUT_MS)
        c.step("twice", "CreatePartitions", Topics=asked[:1] * 2, TimeoutMs=TIMEOUT_MS)


@row("DescribeConfigs")
def may_describe_configs(c, version):
    resources = [*_resources(c), {"ResourceType": LOGGER, "ResourceName": "0"}]
    asked = [resource | {"ConfigurationKeys": [RETENTION]} for resource in resources]
    for _ in callers(c, on_topic(Op.DESCRIBE_CONFIGS)):
        c.step("one", "DescribeConfigs", Resources=asked[:1])
        for n, resource in enumerate(asked[3:]):
            c.step(f"no-topic-{n}", "DescribeConfigs", Resources=[resource])
        c.step("several", "DescribeConfigs", Resources=asked[:4])


@row("DescribeConfigs")
def may_describe_a_broker(c, version):
    broker = {"ResourceType": BROKER, "ResourceName": "0", "ConfigurationKeys": ["num.partitions"]}
    topic = {"ResourceType": TOPIC, "ResourceName": topics.create(c).name}
    for _ in callers(c, on_cluster(Op.DESCRIBE_CONFIGS)):
        c.step("one", "DescribeConfigs", Resources=[broker])
        c.step("topic", "DescribeConfigs", Resources=[topic])


@row("AlterConfigs")
@row("IncrementalAlterConfigs")
def may_alter_configs(c, version):
    resources = _resources(c)
    keys = (
        [RETENTION] * 3 + ["log.retention.ms"] * 2 + ["interval.ms", "consumer.session.timeout.ms"]
    )
    asked = [
        resource | {"Configs": [{"Name": key, "Value": "50000"}]}
        for resource, key in zip(resources, keys, strict=True)
    ]

    def witness():
        described = resources[0] | {"ConfigurationKeys": [RETENTION]}
        c.step("unaltered", "DescribeConfigs", Resources=[described])

    for _ in callers(c, on_topic(Op.ALTER_CONFIGS), witness=witness):
        c.step("one", c.api, Resources=asked[:1])
        for n, resource in enumerate(asked[3:]):
            c.step(f"no-topic-{n}", c.api, Resources=[resource], ValidateOnly=True)
        c.step("several", c.api, Resources=asked[:4], ValidateOnly=True)


@row("IncrementalAlterConfigs")
def may_throttle_a_broker(c, version):
    rate = {"Name": "follower.replication.throttled.rate", "Value": "123456789"}
    broker = {"ResourceType": BROKER, "ResourceName": "0", "Configs": [rate]}
    for _ in callers(c, on_cluster(Op.ALTER_CONFIGS), any_topic=[on_topic(Op.ALL, "*")]):
        c.step("one", c.api, Resources=[broker], ValidateOnly=True)


def _cluster_callers(c, operation):
    """No right on a topic stands in for one on the cluster."""
    return callers(c, on_cluster(operation), any_topic=[on_topic(Op.ALL, "*")])


@row("ListConfigResources")
def may_list_config_resources(c, version):
    t = topics.create(c)

    def only_ours(answer):
        answer["ConfigResources"] = [r for r in answer.ConfigResources if r.ResourceName == t.name]

    for _ in _cluster_callers(c, Op.DESCRIBE_CONFIGS):
        c.step("topics", "ListConfigResources", ResourceTypes=[TOPIC], view=only_ours)


@row("ElectLeaders")
def may_elect_leaders(c, version):
    asked = [{"Topic": name, "Partitions": [0]} for name in (topics.create(c).name, c.name("no"))]
    for _ in _cluster_callers(c, Op.ALTER):
        c.step("some", "ElectLeaders", TopicPartitions=asked)
        c.step("all", "ElectLeaders", TopicPartitions=None, view=_without_results)


def _without_results(answer):
    """Kafka lists every topic, even with no partition that needed an election."""
    results = answer.ReplicaElectionResults
    answer["ReplicaElectionResults"] = [result for result in results if result.PartitionResult]


@row("AlterPartitionReassignments")
def may_reassign(c, version):
    moves = [{"PartitionIndex": 0, "Replicas": [0]}]
    asked = [{"Name": name, "Partitions": moves} for name in (topics.create(c).name, c.name("no"))]
    for _ in _cluster_callers(c, Op.ALTER):
        c.step("some", "AlterPartitionReassignments", Topics=asked)


@row("ListPartitionReassignments")
def may_list_reassignments(c, version):
    asked = [{"Name": topics.create(c).name, "PartitionIndexes": [0]}]
    for _ in _cluster_callers(c, Op.DESCRIBE):
        c.step("all", "ListPartitionReassignments", Topics=None)
        c.step("some", "ListPartitionReassignments", Topics=asked)


@row("DescribeLogDirs", 1, -1)
def may_describe_log_dirs(c, version):
    asked = [{"Topic": topics.create(c).name, "Partitions": [0]}]
    # Before version 3 the response has no error code.
    for _ in callers(c, on_cluster(Op.DESCRIBE), hides=version < 3, topic=[on_topic(Op.ALL)]):
        c.step("some", "DescribeLogDirs", Topics=asked)
