"""A data directory that an earlier release wrote opens with all of its data."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path

import pytest
from confluent_kafka import Consumer, KafkaError, TopicPartition

from harness import clients, stored
from harness.commands import Commands
from harness.waiting import eventually
from harness.writer import Writer

# Each directory's format level. A build from before release 0.1 wrote "format-2".
LEVELS = {"format-2": 1, "release-0.1": 1, "level-2": 2}
# Each of these also has a bucket, which holds a backup and the only copy of some records.
WITH_BUCKET = ["level-2-bucket"]
# On a busy machine, processes may miss each other for a moment.
HARMLESS = re.compile("the coordinator's health checks have stopped|a broker's status changes")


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
        while (record := consumer.poll(60)) is not None and not record.error():
            _, timestamp = record.timestamp()
            content = record.key(), record.value(), record.headers()
            lines.append(stored.describe(record.offset(), timestamp, *content))
        assert record is not None, f"the read of {start} stopped after {lines}"
        assert record.error().code() == KafkaError._PARTITION_EOF
    return lines


def offset_of(line: str) -> int:
    return int(line.split()[0])


def verify_topic(cluster, name: str, topic: dict) -> None:
    """Also writes a record, and adds that to `topic`."""
    admin, logs = cluster.admin, topic["partitions"]
    assert admin.topic_id(name) == topic["id"]
    assert admin.config(name).items() >= topic["config"].items()
    # The timeout of a transaction that was left open has passed, so a marker now aborts it.
    eventually("its ends", lambda: admin.end_offsets(name) == [log["end"] for log in logs])
    assert admin.start_offsets(name) == [log["start"] for log in logs]
    for index, log in enumerate(logs):
        start = TopicPartition(name, index, log["start"])
        everything = sorted(log["committed"] + log["aborted"], key=offset_of)
        assert read(cluster, start, "read_committed") == log["committed"]
        assert read(cluster, start, "read_uncommitted") == everything
        # A search by time would also find markers, whose times are the broker's.
        if not log["aborted"]:
            verify_times(cluster, start, everything)
    writer = Writer(cluster.bootstrap, name, {"enable.idempotence": True})
    offset = logs[0]["end"]
    key, timestamp = b"new at %d" % offset, time.time_ns() // 10**6
    assert writer.write(b"new", key=key, timestamp=timestamp) == offset
    logs[0]["committed"].append(stored.describe(offset, timestamp, key, b"new", None))
    logs[0]["end"] += 1


def verify_times(cluster, start: TopicPartition, lines: list[str]) -> None:
    with consumer_of(cluster, "unused") as consumer:
        for offset, timestamp in (map(int, line.split()[:2]) for line in lines):
            wanted = TopicPartition(start.topic, start.partition, timestamp)
            assert consumer.offsets_for_times([wanted], 60)[0].offset == offset


def verify_data(cluster, expected: dict) -> None:
    assert cluster.admin.cluster_id() == expected["cluster_id"]
    assert cluster.admin.topics().keys() == expected["topics"].keys()
    for topic, content in expected["topics"].items():
        verify_topic(cluster, topic, content)
    for group, position in expected["groups"].items():
        with consumer_of(cluster, group) as consumer:
            (found,) = consumer.committed([TopicPartition("plain", 0)], 60)
        assert [found.offset, found.metadata] == position
    # Level 1 stores no losses.
    assert [loss["id"] for loss in cluster.status()["losses"]] == expected.get("losses", [])
    for group, offsets in expected.get("groups_of_truncated", {}).items():
        assert cluster.admin.group_offsets(group, "truncated") == offsets


def verify_cluster(cluster, expected: dict) -> None:
    verify_data(cluster, expected)
    lines = [line for process in cluster.processes for line in process.output().splitlines()]
    complaints = [line for line in lines if re.search(" (WARN|ERROR) ", line)]
    assert [line for line in complaints if not HARMLESS.search(line)] == []


@contextlib.contextmanager
def opened(name: str, tmp_path):
    """Yields a cluster that runs on a copy of the directory, and the data that it must hold."""
    shutil.copytree(stored.FOLDERS / name, tmp_path, dirs_exist_ok=True)
    with contextlib.closing(stored.cluster_in(tmp_path)) as cluster:
        cluster.start()
        yield cluster, json.loads((tmp_path / stored.EXPECTED).read_text())


def format_level(cluster) -> int:
    return cluster.status()["versions"]["formatLevel"]


def test_every_stored_directory_is_listed():
    found = {path.parent.name for path in stored.FOLDERS.glob(f"*/{stored.EXPECTED}")}
    assert found == {*LEVELS, *WITH_BUCKET}


@pytest.mark.parametrize("name", LEVELS)
def test_it_opens_whole_and_needs_no_repair(name, tmp_path):
    with opened(name, tmp_path) as (cluster, expected):
        verify_cluster(cluster, expected)
        assert format_level(cluster) == LEVELS[name]


def test_the_last_releases_data_is_whole_after_finalization_and_a_restart(tmp_path):
    with opened("release-0.1", tmp_path) as (cluster, expected):
        Commands(f"--coordinator={cluster.coordinator_address}")("cluster finalize")
        verify_cluster(cluster, expected)
        for process in reversed(cluster.processes):
            process.terminate()
        cluster.start()
        verify_cluster(cluster, expected)
        assert format_level(cluster) == 2


def test_the_last_releases_data_is_backed_up_once_the_upgrade_is_finalized(site):
    folder = shutil.copytree(stored.FOLDERS / "release-0.1", site.data / "upgraded")
    expected = json.loads((folder / stored.EXPECTED).read_text())
    cluster = site.started("upgraded", settings=stored.SETTINGS)
    cluster.await_problem("AwaitingUpgrade")
    assert (format_level(cluster), site.objects()) == (1, {})
    cluster.commands("cluster finalize")
    cluster.await_backup()
    cluster.destroy()
    verify_data(site.restored(), expected)


@pytest.mark.parametrize("name", WITH_BUCKET)
def test_its_backup_is_restored(name, site):
    shutil.copytree(stored.FOLDERS / name / stored.BUCKET, site.bucket, dirs_exist_ok=True)
    cluster = site.unstarted(settings=stored.SETTINGS)
    cluster.take_over()
    verify_data(cluster, json.loads((stored.FOLDERS / name / stored.EXPECTED).read_text()))
    cluster.await_backup()


@pytest.mark.parametrize("name", WITH_BUCKET)
def test_its_logs_open_with_their_history_in_the_bucket(name, site, s3_server):
    folder = shutil.copytree(stored.FOLDERS / name, site.data / "copy")
    site.url, site.environment = s3_server.create_bucket(stored.BUCKET), s3_server.aws_environment
    objects = folder / stored.BUCKET
    for path in filter(Path.is_file, objects.rglob("*")):
        s3_server.put(stored.BUCKET, str(path.relative_to(objects)), path.read_bytes())
    cluster = site.started("copy", settings=stored.SETTINGS)
    expected = json.loads((folder / stored.EXPECTED).read_text())
    assert cluster.local_starts("plain")[0] > expected["topics"]["plain"]["partitions"][0]["start"]
    verify_data(cluster, expected)
    s3_server.delete_bucket(stored.BUCKET)
