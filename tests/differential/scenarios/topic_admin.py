"""CreateTopics, DeleteTopics and CreatePartitions."""

from differential.rig import log, topics
from differential.rig.records import batch
from differential.rig.scenario import scenario
from differential.rig.topics import TIMEOUT_MS, spec


def _counted(name, partitions, replicas):
    return {"Name": name, "NumPartitions": partitions, "ReplicationFactor": replicas}


def _show(c, label, name):
    c.step(label, "Metadata", Topics=[{"Name": name}], AllowAutoTopicCreation=False)


def _set_configs_only(answer):
    """The defaults are compared once, by `created_configs`."""
    for topic in answer.Topics:
        if topic.get("Configs"):
            topic["Configs"] = [config for config in topic.Configs if config.ConfigSource == 1]


@scenario("CreateTopics")
def create_topics(c, version):
    def create(label, *wanted, **rest):
        c.topics += [topic["Name"] for topic in wanted if topic["Name"].startswith(c.prefix)]
        c.step(label, "CreateTopics", Topics=wanted, view=_set_configs_only, **rest)

    a, bad = c.name("a.b"), c.name("bad")
    create("assigned", spec(a, [[1, 0], [2, 1]], {"retention.ms": 1000000}))
    topics.await_ready(c, "a.b", 2)
    _show(c, "shown", a)
    create("defaults", _counted(c.name("defaults"), -1, -1))
    create("exists", spec(a))
    create("exists-validating", spec(a), ValidateOnly=True)
    create("collides", spec(c.name("a_b")))
    create("validating", _counted(c.name("dry"), 2, 2), ValidateOnly=True)
    _show(c, "not-created", c.name("dry"))
    create("none")
    create("twice", spec(bad), spec(bad), spec(c.name("once")))
    create("odd-names", *map(spec, topics.ODD_NAMES))
    create("longest-name", spec(c.name("x").ljust(249, "x")), ValidateOnly=True)
    create("metadata-topic", spec("__cluster_metadata"), ValidateOnly=True)
    for partitions, replicas in [(0, 1), (-2, 1), (1, 0), (1, -2), (1, 4), (2**31 - 1, 1)]:
        create(f"counts-{partitions}-{replicas}", _counted(bad, partitions, replicas))
    layouts = {"unknown": [[7]], "repeated": [[0, 0]], "empty": [[]], "uneven": [[0], [0, 1]]}
    for label, layout in (layouts | {"negative": [[-1]]}).items():
        create(f"replicas-{label}", spec(bad, layout))
    create("replicas-and-counts", spec(bad) | {"NumPartitions": 1, "ReplicationFactor": 1})
    for label, indexes in {"gap": [0, 2], "repeat": [0, 0], "from-1": [1]}.items():
        layout = [{"PartitionIndex": n, "BrokerIds": [0]} for n in indexes]
        create(f"partitions-{label}", spec(c.name(label)) | {"Assignments": layout})
    for label, value in {"null": None, "empty": "", "text": "soon", "low": -2}.items():
        create(f"config-{label}", spec(bad, config={"retention.ms": value}))
    create("config-unknown", spec(bad, config={"no.such.key": 1}))


@scenario("CreateTopics", only=[-1])
def created_configs(c, version):
    wanted = spec(c.name("t"), [[0, 1, 2]], {"cleanup.policy": "compact,delete"})
    c.step("validating", "CreateTopics", Topics=[wanted], ValidateOnly=True)


@scenario("DeleteTopics")
def delete_topics(c, version):
    def delete(label, *names, entries=()):
        entries = [*({"Name": name} for name in names), *entries]
        c.step(label, "DeleteTopics", TopicNames=names, Topics=entries, TimeoutMs=TIMEOUT_MS)

    t, missing = topics.create(c), topics.missing(c)
    log.append(c, t, batch())
    delete("none")
    delete("odd-names", *topics.ODD_NAMES)
    delete("twice", t.name, t.name)
    delete("with-missing", t.name, missing.name)
    topics.await_gone(c, t)
    delete("again", t.name)
    t = topics.create(c)
    log.list_offsets(c, "made-again", t.name, log.LATEST)
    if version >= 6:
        delete("neither", entries=[{}])
        delete("name-and-id", entries=[{"Name": t.name, "TopicId": t.id}])
        delete("id-twice", entries=[{"TopicId": t.id}] * 2)
        delete("by-name-and-by-id", t.name, entries=[{"TopicId": t.id}])
        u = topics.create(c, "u")
        delete("by-id", entries=[{"TopicId": u.id}, {"TopicId": missing.id}])


@scenario("CreatePartitions")
def create_partitions(c, version):
    t = topics.create(c, replicas=[[0, 1]])

    def entry(count, layout=None, name=t.name):
        layout = layout and [{"BrokerIds": ids} for ids in layout]
        return {"Name": name, "Count": count, "Assignments": layout}

    def grow(label, *entries, **rest):
        c.step(label, "CreatePartitions", Topics=entries, TimeoutMs=TIMEOUT_MS, **rest)

    grow("none")
    for count in (-1, 0, 1):
        grow(f"count-{count}", entry(count))
    grow("missing", entry(2, name=c.name("missing")))
    grow("odd-names", *(entry(2, name=name) for name in topics.ODD_NAMES))
    grow("twice", entry(2), entry(3))
    layouts = {"none": [], "too-many": [[0, 1]] * 2, "unknown": [[0, 7]], "repeated": [[0, 0]]}
    for label, layout in (layouts | {"narrow": [[0]], "empty": [[]]}).items():
        grow(f"replicas-{label}", entry(2, layout))
    grow("validating", entry(9), ValidateOnly=True)
    grow("assigned", entry(3, [[2, 0], [1, 2]]))
    topics.await_ready(c, "t", 3)
    _show(c, "shown", t.name)
    log.produce(c, "written", t, batch(), 1, to=2)
    grow("fewer", entry(2))
    grow("placed", entry(4))
    topics.await_ready(c, "t", 4)
