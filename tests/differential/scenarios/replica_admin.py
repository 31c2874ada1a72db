"""ElectLeaders, reassignments, DescribeLogDirs and OffsetForLeaderEpoch."""

from differential.rig import log, topics
from differential.rig.records import at, batch
from differential.rig.scenario import scenario


def _selections(c, t):
    return {
        "known": [(t.name, [0, 1])],
        "no-topics": [],
        "no-partitions": [(t.name, [])],
        "missing-partitions": [(t.name, [-1, 0, 9])],
        "partition-twice": [(t.name, [0, 0])],
        "topic-twice": [(t.name, [0]), (t.name, [1])],
        "missing-topic": [(c.name("missing"), [0])],
        "odd-names": [(name, [0]) for name in topics.ODD_NAMES],
    }


@scenario("ElectLeaders")
def elect_leaders(c, version):
    t = topics.create(c, replicas=[[0, 1], [1, 0]])

    def only_ours(answer):
        results = answer.ReplicaElectionResults
        answer["ReplicaElectionResults"] = [r for r in results if r.Topic == t.name]

    for kind in (0, 1) if version else (0,):
        for label, pairs in _selections(c, t).items():
            asked = [{"Topic": name, "Partitions": ids} for name, ids in pairs]
            c.step(f"type-{kind}-{label}", "ElectLeaders", ElectionType=kind, TopicPartitions=asked)
        fields = {"ElectionType": kind, "TopicPartitions": None}
        c.step(f"type-{kind}-null", "ElectLeaders", view=only_ours, **fields)
    asked = [{"Topic": t.name, "Partitions": [0]}]
    c.step("unknown-type", "ElectLeaders", ElectionType=7, TopicPartitions=asked)


@scenario("ListPartitionReassignments")
def list_reassignments(c, version):
    c.step("null", "ListPartitionReassignments", Topics=None)
    for label, pairs in _selections(c, topics.create(c, replicas=[[0], [1]])).items():
        asked = [{"Name": name, "PartitionIndexes": ids} for name, ids in pairs]
        c.step(label, "ListPartitionReassignments", Topics=asked)


@scenario("AlterPartitionReassignments")
def reassign(c, version):
    t = topics.create(c, replicas=[[0, 1]])
    log.append(c, t, batch(at(1, 2, 3)))

    def move(label, replicas, name=t.name, index=0, **fields):
        asked = [{"Name": name, "Partitions": [{"PartitionIndex": index, "Replicas": replicas}]}]
        c.step(label, "AlterPartitionReassignments", TimeoutMs=30_000, Topics=asked, **fields)

    def arrive(label, replicas):
        move(label, replicas)

        def has_arrived(broker):
            found = topics.describe(c, t.name, broker).Partitions[0]
            return (found.ReplicaNodes, sorted(found.IsrNodes)) == (replicas, sorted(replicas))

        c.wait_everywhere(label, has_arrived)

    for label, replicas in {
        "none": [],
        "twice": [0, 0],
        "stranger": [0, 9],
        "cancel": None,
    }.items():
        move(label, replicas)
    move("missing-topic", [0], name=c.name("missing"))
    move("missing-partition", [0], index=9)
    if version:
        move("fixed-factor", [0], AllowReplicationFactorChange=False)
    for label, replicas in {"same": [0, 1], "order": [1, 0], "swap": [2, 1], "fewer": [1]}.items():
        arrive(label, replicas)


@scenario("IncrementalAlterConfigs", only=[-1])
def throttle_a_broker(c, version):
    key = "follower.replication.throttled.rate"
    resource = {"ResourceType": 4, "ResourceName": "1"}
    asked = [resource | {"ConfigurationKeys": [key]}]

    def change(label, operation, value):
        edits = [{"Name": key, "ConfigOperation": operation, "Value": value}]
        c.step(label, "IncrementalAlterConfigs", 1, Resources=[resource | {"Configs": edits}])

    def shown():
        found = c.ask("DescribeConfigs", 1, Resources=asked).Results[0].Configs
        return [(it.Value, it.ConfigSource) for it in found]

    change("set", 0, "123456789")
    c.wait("the rate", shown)
    assert shown()[0][1] == 2
    change("delete", 1, None)
    c.wait("no rate", lambda: not shown())


@scenario("DescribeLogDirs")
def describe_log_dirs(c, version):
    t = topics.create(c, replicas=[[0, 1], [0, 2]])
    log.append(c, t, batch(at(1, 2, 3)))
    log.await_follower(c, t, 1, 3)

    def only_ours(answer):
        for folder in answer.Results:
            folder["Topics"] = [topic for topic in folder.Topics if topic.Name == t.name]

    c.step("null", "DescribeLogDirs", Topics=None, view=only_ours)
    c.step("follower", "DescribeLogDirs", 1, Topics=[{"Topic": t.name, "Partitions": [0, 1]}])
    for label, pairs in _selections(c, t).items():
        c.step(label, "DescribeLogDirs", Topics=[{"Topic": n, "Partitions": p} for n, p in pairs])


@scenario("OffsetForLeaderEpoch")
def epoch_ends(c, version):
    t = topics.create(c, replicas=[[0, 1], [0, 1]])

    def ask(label, pairs=((t.name, [0]),), epoch=0, current=-1, **rest):
        each = {"LeaderEpoch": epoch, "CurrentLeaderEpoch": current}
        asked = [
            {"Topic": n, "Partitions": [{"Partition": p} | each for p in ids]} for n, ids in pairs
        ]
        c.step(label, "OffsetForLeaderEpoch", Topics=asked, **{"ReplicaId": -1} | rest)

    ask("empty-log")
    log.fill(c, t)
    for epoch in (-2, -1, 0, 1):
        ask(f"epoch-{epoch}", epoch=epoch)
        ask(f"current-{epoch}", current=epoch)
    ask("follower", to=1)
    ask("no-replica", to=2)
    for label, pairs in _selections(c, t).items():
        ask(label, pairs)
