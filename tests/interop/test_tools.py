"""Kafka's own command-line tools, unchanged."""

import contextlib
import json
import re

import pytest
from confluent_kafka import Producer

from harness import segments
from harness.commands import Commands
from harness.process import Process
from harness.waiting import eventually
from interop import brokers, clients
from interop.clients import EAGER, UNIFORM
from interop.isolated import COMMITTED, IsolatedReader
from interop.tools import command_line

TOPICS = "org.apache.kafka.tools.TopicCommand"
CONFIGS = "kafka.admin.ConfigCommand"
GROUPS = "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand"
PRODUCER = "org.apache.kafka.tools.ConsoleProducer"
CONSUMER = "org.apache.kafka.tools.consumer.ConsoleConsumer"
GET_OFFSETS = "org.apache.kafka.tools.GetOffsetShell"
LOG_DIRS = "org.apache.kafka.tools.LogDirsCommand"
DELETE_RECORDS = "org.apache.kafka.tools.DeleteRecordsCommand"
LEADER_ELECTION = "org.apache.kafka.tools.LeaderElectionCommand"
TRANSACTIONS = "org.apache.kafka.tools.TransactionsCommand"


def table(output: str, *columns: str) -> list[tuple[str, ...]]:
    header, *rows = (line.split() for line in output.splitlines() if line.strip())
    return sorted(tuple(row[header.index(column)] for column in columns) for row in rows)


def test_topics(stage, tool):
    topic = stage.name("topic")
    created = tool(TOPICS, f"--create --topic {topic} --partitions 2 --config retention.ms=60000")
    assert f"Created topic {topic}." in created
    tool(TOPICS, f"--alter --topic {topic} --partitions 3")
    eventually("three partitions", lambda: len(stage.admin.partitions(topic)) == 3)
    brokers.await_rest(stage.cluster, topic)
    assert topic in tool(TOPICS, "--list").split()

    described = tool(TOPICS, f"--describe --topic {topic}")
    topic_id = stage.admin.topic_id(topic)
    assert f"TopicId: {topic_id}\tPartitionCount: 3\tReplicationFactor: 3" in described
    assert "retention.ms=60000" in described
    for n, partition in enumerate(stage.admin.partitions(topic)):
        replicas = ",".join(map(str, partition.replicas))
        assert f"Partition: {n}\tLeader: {partition.leader}\tReplicas: {replicas}\t" in described

    tool(TOPICS, f"--delete --topic {topic}")
    eventually("the topic to go", lambda: topic not in stage.admin.topics())


def test_configs(stage, tool):
    entity = f"--topic {stage.topic(config={'segment.ms': 60000})}"
    tool(CONFIGS, f"{entity} --alter --add-config retention.ms=5000 --delete-config segment.ms")

    def overrides() -> list[str]:
        return re.findall(r"^  (\S+) sensitive=false", tool(CONFIGS, f"{entity} --describe"), re.M)

    eventually("only the new override", lambda: overrides() == ["retention.ms=5000"])
    of_broker = tool(CONFIGS, "--broker 1 --describe --all")
    assert "STATIC_BROKER_CONFIG:default.replication.factor=3" in of_broker
    assert "DEFAULT_CONFIG:num.partitions=1" in of_broker


@pytest.mark.parametrize("variant", [EAGER, UNIFORM], ids=str)
def test_consumer_groups(stage, tool, variant):
    topic, group = stage.topic(partitions=2), stage.group()
    member = group.join(clients.CONFLUENT, variant, topics=[topic])
    group.await_committed(topic, stage.fill(topic))
    listed = table(tool(GROUPS, "--list --type --state"), "GROUP", "TYPE", "STATE")
    assert (group.name, variant.protocol.title(), "Stable") in listed
    described = tool(GROUPS, f"--describe --group {group.name}")
    assert table(described, "TOPIC", "PARTITION", "CURRENT-OFFSET", "LAG", "CLIENT-ID") == [
        (topic, partition, "10", "0", "member-0") for partition in "01"
    ]

    group.stop(member)
    eventually("an empty group", lambda: not group.describe().members)
    tool(GROUPS, f"--reset-offsets --group {group.name} --topic {topic}:1 --shift-by -3 --execute")
    assert group.offsets(topic) == {0: 10, 1: 7}
    assert "was successful" in tool(GROUPS, f"--delete --group {group.name}")
    assert group.offsets(topic) == {}


def test_console_producer_and_consumer(stage, tool):
    topic, group = stage.topic(partitions=1), stage.group()
    lines = "".join(f"key-{n}\tvalue {n}\n" for n in range(20))
    tool(PRODUCER, f"--topic {topic} --property parse.key=true", lines)
    reading = f"--topic {topic} --group {group.name} --from-beginning --max-messages 20"
    assert tool(CONSUMER, f"{reading} --property print.key=true") == lines
    assert group.offsets(topic) == {0: 20}


def test_our_producer_puts_each_key_where_java_does(stage, tool):
    theirs, ours, millrace = (
        stage.topic("a", 7),
        stage.topic("b", 7),
        Commands(f"-b{stage.bootstrap}"),
    )
    lines = "".join(f"{'é' * (n % 5)}{'k' * (n % 7)}{n}\t{n}\n" for n in range(200))
    tool(PRODUCER, f"--topic {theirs} --property parse.key=true", lines)
    millrace(f"produce {ours} --key-separator \\t", stdin=lines.encode())
    java, own = ({it["key"]: it["partition"] for it in millrace.records(t)} for t in (theirs, ours))
    assert (len(java), own) == (200, java)


def test_the_formatters_read_the_offsets_topic(stage, tool):
    topic, group = stage.topic(partitions=1), stage.group()
    group.join(clients.CONFLUENT, topics=[topic])
    group.await_committed(topic, stage.fill(topic))

    def await_record(formatter: str, is_wanted) -> dict:
        arguments = (
            "--topic __consumer_offsets --from-beginning"
            f" --formatter org.apache.kafka.tools.consumer.{formatter}"
        )
        consumer = Process(
            command_line(stage, CONSUMER, arguments), stage.folder / f"{formatter}.log"
        )
        stage.callback(consumer.close)
        consumer.start()

        def wanted() -> list[dict]:
            # The formatters put nothing between records.
            output, found = consumer.output(), []
            for start in re.finditer(r'\{"key":', output):
                with contextlib.suppress(json.JSONDecodeError):
                    found.append(json.JSONDecoder().raw_decode(output, start.start())[0])
            ours = [each for each in found if each["key"]["data"]["group"] == group.name]
            return [each for each in ours if is_wanted(each["value"]["data"])]

        consumer.wait_until("it printed the group's record", wanted)
        return wanted()[0]

    commit = await_record("OffsetsMessageFormatter", lambda value: value["offset"] == 10)
    assert commit["key"]["data"] == {"group": group.name, "topic": topic, "partition": 0}
    state = await_record("GroupMetadataMessageFormatter", lambda value: value["members"])
    state = state["value"]["data"]
    assert (state["protocolType"], state["protocol"]) == ("consumer", "range")
    assert [(m["memberId"], m["clientId"]) for m in state["members"]] == [
        (state["leader"], "member-0")
    ]


def test_delete_records_and_get_offsets(stage, tool):
    topic = stage.topic(partitions=2)
    stage.fill(topic)
    plan = stage.folder / "plan.json"
    plan.write_text(json.dumps({"partitions": [{"topic": topic, "partition": 1, "offset": 4}]}))
    assert f"{topic}-1\tlow_watermark: 4" in tool(DELETE_RECORDS, f"--offset-json-file {plan}")
    for time, offsets in {"earliest": [0, 4], "latest": [10, 10]}.items():
        printed = tool(GET_OFFSETS, f"--topic {topic} --time {time}")
        assert printed.split() == [f"{topic}:{n}:{offset}" for n, offset in enumerate(offsets)]


def test_log_dirs(stage, tool):
    topic = stage.topic(partitions=1)
    stage.fill(topic)
    report = json.loads(tool(LOG_DIRS, f"--describe --topic-list {topic}").splitlines()[-1])
    assert sorted(broker["broker"] for broker in report["brokers"]) == [0, 1, 2]
    for broker in report["brokers"]:
        (folder,) = broker["logDirs"]
        stored = segments.batches(brokers.replica(stage.cluster, broker["broker"], topic))
        assert folder["error"] is None
        assert [(each["partition"], each["size"]) for each in folder["partitions"]] == [
            (f"{topic}-0", sum(len(batch.data) for batch in stored))
        ]


def test_leader_election(stage, tool):
    # Leadership returns to the preferred replica unasked, so the tool has only to say so.
    topic = stage.topic(partitions=1)
    election = f"--election-type preferred --topic {topic} --partition"
    assert f"Valid replica already elected for partitions {topic}-0" in tool(
        LEADER_ELECTION, f"{election} 0"
    )
    assert "UnknownTopicOrPartition" in tool(LEADER_ELECTION, f"{election} 1", succeeds=False)


def test_transactions(stage, tool):
    topic, name = stage.topic(partitions=1), stage.name("hung")
    settings = {"bootstrap.servers": stage.bootstrap, "log_level": 2}
    hung = Producer(settings | {"transactional.id": name, "transaction.timeout.ms": 600_000})
    hung.init_transactions(60)
    hung.begin_transaction()
    for producer, value in [(hung, "hung"), (Producer(settings), "after")]:
        producer.produce(topic, key="k", value=value)
        assert producer.flush(60) == 0

    assert (name, "Ongoing") in table(
        tool(TRANSACTIONS, "list"), "TransactionalId", "TransactionState"
    )
    described = tool(TRANSACTIONS, f"describe --transactional-id {name}")
    [(producer_id, partitions)] = table(described, "ProducerId", "TopicPartitions")
    assert partitions == f"{topic}-0"
    place = f"--topic {topic} --partition 0"
    producers = tool(TRANSACTIONS, f"describe-producers {place}")
    assert table(producers, "ProducerId", "CurrentTransactionStartOffset") == [(producer_id, "0")]
    # Its coordinator knows it, so the tool does not count it as hanging.
    hanging = tool(TRANSACTIONS, f"find-hanging {place} --max-transaction-timeout 0")
    assert table(hanging, "ProducerId") == []

    tool(TRANSACTIONS, f"abort {place} --start-offset 0")
    assert IsolatedReader(stage, topic, COMMITTED).to_end() == [("k", "after")]
