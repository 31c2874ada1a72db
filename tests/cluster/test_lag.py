"""Consumer lag: the brokers' metrics, `millrace group describe` and Burrow tell the same."""

import contextlib
import json
import time

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from harness import clients, programs
from harness.metrics import Page
from harness.millrace import ProcessCluster, command_line
from harness.monitors import Burrow
from harness.waiting import eventually

HOUR_S = 3600
# For how long an offset must stand still to count as stuck. No client can backdate a commit.
PATIENCE_S = 60


def write(cluster, topic: str, counts: list[int], age_s: float = 0, **settings) -> None:
    """So many records to each partition, each a second younger than the last."""
    producer = Producer(clients.settings(cluster.bootstrap, settings))
    for partition, count in enumerate(counts):
        for n in range(count):
            at_ms = int((time.time() - max(age_s - n, 0)) * 1000)
            producer.produce(topic, b"x" * 50, partition=partition, timestamp=at_ms)
    assert producer.flush(60) == 0


@contextlib.contextmanager
def member(cluster, group: str, topic: str, protocol: str):
    """It holds the topic's partitions, and commits only when told to."""
    settings = {"group.id": group, "group.protocol": protocol, "enable.auto.commit": False}
    with contextlib.closing(Consumer(clients.settings(cluster.bootstrap, settings))) as consumer:
        consumer.subscribe([topic])
        eventually("an assignment", lambda: (consumer.poll(0.1), consumer.assignment())[1])
        yield consumer


def commit(consumer: Consumer, topic: str, offsets: list[int]) -> None:
    places = [TopicPartition(topic, n, offset) for n, offset in enumerate(offsets)]
    assert not any(it.error for it in consumer.commit(offsets=places, asynchronous=False))


def describe(cluster, group: str) -> dict:
    command = command_line("group", {"bootstrap": cluster.bootstrap, "output": "json"})
    return json.loads(programs.output([*command, "describe", group]))


def agreed(cluster, addresses: list[str], group: str) -> dict:
    """What `millrace group describe` says, once the metrics say the same."""

    def compare() -> dict:
        start = time.monotonic()
        page, told = Page(*addresses), describe(cluster, group)
        # A page may be half a second old.
        slack_s = time.monotonic() - start + 1

        def same(prefix: str, row: dict, lead: int, **labels) -> None:
            labels["group"] = group
            assert page.value(f"{prefix}_lag_records", **labels) == row["lag"]
            assert page.value(f"{prefix}_lead_records", **labels) == lead
            assert abs(page.value(f"{prefix}_lag_seconds", **labels) - row["lagSeconds"]) < slack_s
            verdicts = page.series(f"{prefix}_verdict", **labels)
            assert [it["verdict"] for it, holds in verdicts if holds] == [row["verdict"]]

        same("millrace_group", told, min(row["lead"] for row in told["partitions"]))
        for row in told["partitions"]:
            place = {"topic": row["topic"], "partition": row["partition"]}
            same("millrace_group_partition", row, row["lead"], **place)
            offset = page.value("millrace_group_partition_committed_offset", group=group, **place)
            assert offset == row["committed"]
        return told

    return eventually(f"the metrics and the command to agree on {group}", compare, 20)


def column(told: dict, name: str) -> list:
    return [row[name] for row in told["partitions"]]


@pytest.fixture
def addresses(dev):
    """Of the metrics of `dev`, which it starts."""
    addresses = dev.serve_metrics()
    dev.start()
    return addresses


def test_burrow_reports_the_same_lag(dev, addresses, tmp_path):
    dev.admin.create_topic("t", 3)
    write(dev, "t", [10, 20, 30])
    # Burrow needs the offsets topic, which the first commit makes.
    dev.admin.commit_offsets("alone", "t", [0, 0, 0])

    def all_say(group: str, lags: list[int]) -> None:
        told = agreed(dev, addresses, group)
        assert column(told, "lag") == lags

        def burrow_agrees() -> bool:
            status = burrow.lag(group)
            rows = sorted(status["partitions"], key=lambda it: it["partition"])
            assert [it["current_lag"] for it in rows] == lags
            assert [it["end"]["offset"] for it in rows] == column(told, "committed")
            return status["totallag"] == told["lag"]

        eventually(f"Burrow to agree on {group}", burrow_agrees)

    with contextlib.ExitStack() as stack:
        burrow = stack.enter_context(contextlib.closing(Burrow(tmp_path, dev.addresses)))
        burrow.start()
        # It drops a commit for a topic that it does not know yet.
        ends = {0: 10, 1: 20, 2: 30}
        burrow.wait_until("it knew the topic", lambda: burrow.end_offsets("t") == ends)
        dev.admin.commit_offsets("alone", "t", [3, 20, 1])
        all_say("alone", [7, 0, 29])
        for protocol in ("classic", "consumer"):
            commit(stack.enter_context(member(dev, protocol, "t", protocol)), "t", [9, 8, 7])
            all_say(protocol, [1, 12, 23])
        write(dev, "t", [5, 5, 5])
        all_say("alone", [12, 5, 34])
        all_say("consumer", [6, 17, 28])


def test_the_metrics_and_the_command_agree_on_each_verdict(unstarted):
    cluster, admin = unstarted, unstarted.admin
    _, *addresses = cluster.serve_metrics()
    cluster.start()
    admin.create_topic("t", 3)
    write(cluster, "t", [20, 20, 20], age_s=HOUR_S, **{"compression.type": "zstd"})

    def verdicts(group: str) -> list[str]:
        return column(agreed(cluster, addresses, group), "verdict")

    with (
        member(cluster, "stalled", "t", "classic") as stalled,
        member(cluster, "lagging", "t", "consumer") as lagging,
    ):
        admin.commit_offsets("ok", "t", [20, 20, 20])
        admin.commit_offsets("stopped", "t", [20, 5, 20])
        commit(lagging, "t", [1, 1, 20])
        commit(stalled, "t", [20, 1, 15])
        stuck_at = time.monotonic() + PATIENCE_S
        assert verdicts("stalled") == ["ok", "lagging", "lagging"]
        assert verdicts("stopped") == ["ok", "lagging", "ok"]
        # Each age is that of the very record, in the middle of a compressed batch.
        ages = column(agreed(cluster, addresses, "stalled"), "lagSeconds")
        assert (ages[0], round(ages[1] - ages[2])) == (0, 14)
        assert HOUR_S - 1 < ages[1] < HOUR_S + PATIENCE_S

        # These fill the wait.
        aborted_records_are_not_waited_for(cluster, addresses)
        deleted_records_make_the_lead_negative(cluster, addresses)
        any_name_stays_in_its_label(cluster, addresses)
        time.sleep(max(stuck_at - time.monotonic(), 0))

        commit(lagging, "t", [2, 20, 20])
        commit(stalled, "t", [20, 2, 15])
        assert verdicts("lagging") == ["lagging", "ok", "ok"]
        assert verdicts("stalled") == ["ok", "lagging", "stalled"]
        assert verdicts("stopped") == ["ok", "stopped", "ok"]
        write(cluster, "t", [1])
        assert column(agreed(cluster, addresses, "ok"), "lag") == [1, 0, 0]
        for group in ("ok", "lagging", "stalled", "stopped"):
            assert agreed(cluster, addresses, group)["verdict"] == group

    # The broker that takes a group over knows for how long it has stood still.
    (home,) = (
        n
        for n, address in enumerate(addresses)
        if Page(address).series("millrace_group_verdict", group="stopped")
    )
    cluster.brokers[home].kill()
    del addresses[home]
    assert verdicts("stopped") == ["ok", "stopped", "ok"]


def aborted_records_are_not_waited_for(cluster, addresses: list[str]) -> None:
    cluster.admin.create_topic("aborted", 1)
    producer = Producer(clients.settings(cluster.bootstrap, {"transactional.id": "a"}))
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce("aborted", b"x", timestamp=int((time.time() - HOUR_S) * 1000))
    assert producer.flush(60) == 0
    producer.abort_transaction(60)
    eventually("the marker", lambda: cluster.admin.end_offsets("aborted") == [2])
    cluster.admin.commit_offsets("careful", "aborted", [0])

    def figures() -> list[float]:
        page, names = Page(*addresses), ("lag_records", "lag_seconds")
        return [page.value(f"millrace_group_{name}", group="careful") for name in names]

    assert eventually("its metrics", figures) == [2, 0]


def deleted_records_make_the_lead_negative(cluster, addresses: list[str]) -> None:
    cluster.admin.create_topic("short", 1)
    write(cluster, "short", [10], age_s=HOUR_S)
    cluster.admin.commit_offsets("late", "short", [4])
    assert column(agreed(cluster, addresses, "late"), "lead") == [4]
    cluster.admin.delete_records("short", 7)
    assert column(agreed(cluster, addresses, "late"), "lead") == [-3]
    cluster.admin.delete_topic("short")
    eventually("its series to go", lambda: '"short"' not in Page(*addresses).text)
    assert '"late"' not in Page(*addresses).text


def any_name_stays_in_its_label(cluster, addresses: list[str]) -> None:
    name = 'é "quoted" \\ and\non two lines'
    cluster.admin.commit_offsets(name, "t", [19, 18, 17])
    assert agreed(cluster, addresses, name)["lag"] == 6


def test_series_are_capped_and_what_is_left_out_is_counted(tmp_path):
    with contextlib.closing(ProcessCluster(tmp_path, size=1)) as cluster:
        _, address = cluster.serve_metrics()
        cluster.start()
        cluster.admin.create_topic("t", 6, replicas=1)
        write(cluster, "t", [1] * 6)
        cluster.admin.commit_offsets("g", "t", [0] * 6)
        client = AdminClient(clients.settings(cluster.bootstrap))
        places = [TopicPartition("t", n, 0) for n in range(6)]
        for n in range(1009):
            request = ConsumerGroupTopicPartitions(f"g{n}", places)
            (answer,) = client.alter_consumer_group_offsets([request]).values()
            answer.result()
        topics = [NewTopic(f"t{n}", 1, 1) for n in range(1003)]
        for answer in client.create_topics(topics, request_timeout=120).values():
            answer.result()

        def is_capped() -> bool:
            page = Page(address)
            omitted = {it["kind"]: n for it, n in page.series("millrace_broker_metrics_omitted")}
            assert omitted == {"group": 10, "group_partition": 6 * 1010 - 4998, "topic": 5}
            assert page.total("millrace_group_lag_records") == 6 * 1000
            assert len(page.series("millrace_group_partition_lag_records")) == 4998
            assert len(page.series("millrace_broker_log_size_bytes")) == 1001
            return page.value("millrace_broker_log_size_bytes", topic="(other)") == 0

        eventually("the caps to hold", is_capped)
