"""The config APIs. Brokers' configs are only ever validated: other scenarios rely on them."""

from differential.rig import log, topics
from differential.rig.records import Record, batch
from differential.rig.scenario import scenario

TOPIC, BROKER, LOGGER, CLIENT_METRICS, GROUP = 2, 4, 8, 16, 32
SET, DELETE, APPEND, SUBTRACT = range(4)
KEYS = ["retention.ms", "cleanup.policy", "max.message.bytes", "segment.bytes"]
# Their values are directories and ports.
LOCAL_KEYS = {"log.dir", "log.dirs", "listeners", "advertised.listeners"}

VALUES = {
    "retention.ms": ["-1", "-2", "", " 5 ", "1.5", "9223372036854775808"],
    "cleanup.policy": ["compact, delete", "", "Compact", "delete,delete"],
    "compression.type": ["zstd", "none", "GZIP"],
    "min.insync.replicas": ["0", "9"],
    "segment.bytes": ["1048575", "1048576"],
    "min.cleanable.dirty.ratio": ["1", "1.1"],
    "message.timestamp.type": ["LogAppendTime", "logappendtime"],
    "preallocate": ["TRUE", "yes"],
    "max.compaction.lag.ms": ["0", "1"],
    "no.such.key": ["1"],
    "log.retention.ms": ["1"],
}


def _resource(name, kind=TOPIC, **fields):
    return {"ResourceType": kind, "ResourceName": name, **fields}


def _describe(c, label, name, kind=TOPIC, keys=KEYS, **rest):
    resource = _resource(name, kind, ConfigurationKeys=keys)
    return c.step(label, "DescribeConfigs", Resources=[resource], **rest)


def _await_value(c, t, key, value):
    def shows(broker):
        return (
            _describe(c, None, t.name, keys=[key], to=broker).Results[0].Configs[0].Value == value
        )

    c.wait_everywhere(f"{key}={value}", shows)


@scenario("DescribeConfigs")
def describe_configs(c, version):
    t = topics.create(c, replicas=[[0, 1, 2]], config={"retention.ms": 1000000})
    _describe(c, "some", t.name)
    _describe(c, "synonyms", t.name, IncludeSynonyms=True)
    _describe(c, "documentation", t.name, IncludeDocumentation=True)
    _describe(c, "odd-keys", t.name, keys=["no.such.key", "", "retention.ms", "retention.ms"])
    for n, name in enumerate([c.name("missing"), *topics.ODD_NAMES]):
        _describe(c, f"name-{n}", name)
    c.step("none", "DescribeConfigs")
    c.step("twice", "DescribeConfigs", Resources=[_resource(t.name, ConfigurationKeys=KEYS)] * 2)
    for kind in (0, 3):
        _describe(c, f"type-{kind}", t.name, kind)
    keys = ["num.partitions", "message.max.bytes", "default.replication.factor", "broker.rack"]
    for name in ("0", "1", "7", "x", ""):
        _describe(c, f"broker-{name}", name, BROKER, keys)


@scenario("DescribeConfigs", only=[-1])
def all_configs(c, version):
    def without_local_values(answer):
        for config in answer.Results[0].Configs:
            if config.Name in LOCAL_KEYS:
                config.update(Value=None, Synonyms=[])

    def counted(answer):
        answer.Results[0]["Configs"] = len(answer.Results[0].Configs)

    t = topics.create(c, replicas=[[0, 1, 2]])
    _describe(c, "topic", t.name, keys=None, IncludeSynonyms=True)
    _describe(c, "topic-empty-keys", t.name, keys=[], view=counted)
    options = {"IncludeSynonyms": True, "partial": "Configs", "view": without_local_values}
    _describe(c, "broker", "0", BROKER, None, **options)
    _describe(c, "cluster", "", BROKER, None, **options)
    _describe(c, "group", c.name("g"), GROUP, ["consumer.session.timeout.ms"])


@scenario("AlterConfigs")
@scenario("IncrementalAlterConfigs")
def alter_configs(c, version):
    t = topics.create(c, config={"segment.bytes": 2000000})

    def change(*pairs, name=t.name, kind=TOPIC):
        return _resource(name, kind, Configs=[{"Name": k, "Value": v} for k, v in pairs])

    def alter(label, *resources, **rest):
        c.step(label, c.api, Resources=resources, **rest)

    day = ("retention.ms", "86400000")
    for key, values in VALUES.items():
        for value in values:
            alter(f"{key}={value}", change((key, value)), ValidateOnly=True)
    lags = [("min.compaction.lag.ms", "9"), ("max.compaction.lag.ms", "8")]
    alter("lags-crossed", change(*lags), ValidateOnly=True)
    alter("null-value", change(("retention.ms", None)), ValidateOnly=True)
    alter("no-configs", change(), ValidateOnly=True)
    alter("none")
    alter("key-twice", change(day, day))
    # Kafka never responds to this in AlterConfigs.
    if c.api == "IncrementalAlterConfigs":
        alter("topic-twice", change(day), change(day))
    alter("one-bad-key", change(day, ("segment.ms", "never")))
    alter("missing", change(day, name=c.name("missing")))
    alter("odd-names", *(change(day, name=name) for name in topics.ODD_NAMES))
    alter("unknown-type", change(day, kind=3), ValidateOnly=True)
    brokers = {"this": "0", "other": "1", "all": "", "not-a-number": "x"}
    for label, name in brokers.items():
        resource = change(("log.retention.ms", "86400000"), name=name, kind=BROKER)
        alter(f"broker-{label}", resource, ValidateOnly=True)
    alter(
        "broker-read-only", change(("broker.rack", "z"), name="0", kind=BROKER), ValidateOnly=True
    )
    _describe(c, "unchanged", t.name)

    alter("changed", change(("max.message.bytes", "100")), to=1)
    _await_value(c, t, "max.message.bytes", "100")
    _describe(c, "described", t.name, IncludeSynonyms=True)
    topics.settle(c)
    log.produce(c, "in-effect", t, batch([Record(b"x" * 100)]))


@scenario("IncrementalAlterConfigs")
def config_operations(c, version):
    t = topics.create(c, config={"retention.ms": 1000000})
    operations = {
        "append-to-default": ("cleanup.policy", APPEND, "compact"),
        "append-again": ("cleanup.policy", APPEND, "compact"),
        "append-bad": ("cleanup.policy", APPEND, "shred"),
        "subtract": ("cleanup.policy", SUBTRACT, "delete"),
        "subtract-absent": ("cleanup.policy", SUBTRACT, "shred"),
        "append-to-number": ("retention.ms", APPEND, "1"),
        "append-null": ("cleanup.policy", APPEND, None),
        "unknown-operation": ("retention.ms", 9, "1"),
        "delete": ("retention.ms", DELETE, None),
        "delete-unset": ("segment.bytes", DELETE, "ignored"),
        "delete-unknown": ("no.such.key", DELETE, None),
    }

    def alter(label, key, operation, value):
        configs = [{"Name": key, "ConfigOperation": operation, "Value": value}]
        c.step(label, "IncrementalAlterConfigs", Resources=[_resource(t.name, Configs=configs)])

    for n, (label, operation) in enumerate(operations.items()):
        alter(label, *operation)
        # Once a later change shows, so does this one, if it was one.
        alter(None, "segment.ms", SET, str(10**9 + n))
        _await_value(c, t, "segment.ms", str(10**9 + n))
        _describe(c, f"after-{label}", t.name)


@scenario("ListConfigResources")
def list_config_resources(c, version):
    t = topics.create(c)

    def only_ours(answer):
        listed = answer.ConfigResources
        kept = [r for r in listed if r.get("ResourceType") != TOPIC or r.ResourceName == t.name]
        answer["ConfigResources"] = [
            {"Name": f"{r.get('ResourceType')}:{r.ResourceName}"} for r in kept
        ]

    choices = [[], [TOPIC], [BROKER], [LOGGER], [CLIENT_METRICS], [GROUP], [TOPIC, TOPIC], [0], [3]]
    for kinds in choices if version else [[]]:
        label = "-".join(["types", *map(str, kinds)])
        c.step(label, "ListConfigResources", ResourceTypes=kinds, view=only_ours)
