"""A data folder that an earlier version wrote opens whole, however long ago that was."""

import contextlib
import json
import re
import shutil

import pytest
from confluent_kafka import Consumer, KafkaError, TopicPartition

from harness import clients, stored
from harness.waiting import eventually
from harness.writer import Writer

NAMES = sorted(path.parent.name for path in stored.FOLDERS.glob(f"*/{stored.EXPECTED}"))
# On a busy machine, processes may miss each other for a moment.
HARMLESS = re.compile("no word from a coordinator|a broker's status changes")


def consumer_of(cluster, group: str, isolation: str = "read_committed"):
    settings = {
        "group.id": group,
        "isolation.level": isolation,
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "error",
        "check.crcs": True,
        "fetch.wait.max.ms": 10,
    }
    return contextlib.closing(Consumer(clients.settings(cluster.bootstrap, settings)))


def read(cluster, start: TopicPartition, isolation: str) -> list[str]:
    lines = []
    with consumer_of(cluster, "unused", isolation) as consumer:
        consumer.assign([start])
        while (it := consumer.poll(60)) is not None and not it.error():
            fields = it.offset(), it.timestamp()[1], it.key(), it.value(), it.headers()
            lines.append(stored.describe(*fields))
        assert it is not None, f"the read of {start} stopped after {lines}"
        assert it.error().code() == KafkaError._PARTITION_EOF
    return lines


def verify_topic(cluster, name: str, topic: dict) -> None:
    admin, logs = cluster.admin, topic["partitions"]
    assert admin.topic_id(name) == topic["id"]
    assert admin.config(name).items() >= topic["config"].items()
    # The timeout of a transaction that was left open has passed, so a marker now aborts it.
    eventually("its ends", lambda: admin.end_offsets(name) == [log["end"] for log in logs])
    assert admin.start_offsets(name) == [log["start"] for log in logs]
    for index, log in enumerate(logs):
        start = TopicPartition(name, index, log["start"])
        everything = sorted(log["committed"] + log["aborted"], key=lambda it: int(it.split()[0]))
        assert read(cluster, start, "read_committed") == log["committed"]
        assert read(cluster, start, "read_uncommitted") == everything
        # A search by time would also find markers, whose times are the broker's.
        if not log["aborted"]:
            verify_times(cluster, start, everything)
    writer = Writer(cluster.bootstrap, name, {"enable.idempotence": True})
    assert writer.write(b"new", key=b"new") == logs[0]["end"]


def verify_times(cluster, start: TopicPartition, lines: list[str]) -> None:
    with consumer_of(cluster, "unused") as consumer:
        for offset, timestamp in (map(int, line.split()[:2]) for line in lines):
            wanted = TopicPartition(start.topic, start.partition, timestamp)
            assert consumer.offsets_for_times([wanted], 60)[0].offset == offset


def test_there_is_a_stored_folder():
    assert NAMES


@pytest.mark.parametrize("name", NAMES)
def test_it_opens_whole_and_needs_no_repair(name, tmp_path):
    shutil.copytree(stored.FOLDERS / name, tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / stored.EXPECTED).read_text())
    with contextlib.closing(stored.cluster_in(tmp_path)) as cluster:
        cluster.start()
        assert cluster.admin.cluster_id() == expected["cluster_id"]
        assert cluster.admin.topics().keys() == expected["topics"].keys()
        for topic, content in expected["topics"].items():
            verify_topic(cluster, topic, content)
        for group, position in expected["groups"].items():
            with consumer_of(cluster, group) as consumer:
                (found,) = consumer.committed([TopicPartition("plain", 0)], 60)
            assert [found.offset, found.metadata] == position

    lines = [line for process in cluster.processes for line in process.output().splitlines()]
    complaints = [line for line in lines if re.search(" (WARN|ERROR) ", line)]
    assert [line for line in complaints if not HARMLESS.search(line)] == []
