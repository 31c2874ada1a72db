"""A broker with a full volume rejects records, and keeps serving everything else."""

import contextlib

import pytest
from confluent_kafka import KafkaError, KafkaException

from harness.millrace import ProcessCluster
from harness.needs import need_namespaces
from harness.reader import read_all
from harness.writer import Writer

# In a mount namespace of its own, so that the volume ends with the broker.
ON_SMALL_VOLUME = 'mkdir -p "$0" && mount -t tmpfs -o size=32m volume "$0" && exec "$@"'


@pytest.fixture
def cluster(tmp_path):
    unshare = need_namespaces("mount")
    with contextlib.closing(ProcessCluster(tmp_path, size=1)) as cluster:
        cluster.brokers[0].command[:0] = [
            *unshare,
            "sh",
            "-c",
            ON_SMALL_VOLUME,
            str(cluster.data[0]),
        ]
        cluster.start()
        yield cluster


def test_a_full_volume_serves_reads_and_can_be_emptied(cluster):
    for topic in ("big", "small"):
        cluster.admin.create_topic(topic, 1, replicas=1)
    writer, value = Writer(cluster.bootstrap, "big", {"retries": 0}), bytes(500_000)
    offsets = []
    with pytest.raises(KafkaException) as refused:
        offsets.extend(writer.write(value) for _ in range(100))
    assert refused.value.args[0].code() == KafkaError.KAFKA_STORAGE_ERROR
    assert len(offsets) > 50
    assert [record.offset for record in read_all(cluster.bootstrap, "big")[0]] == offsets

    cluster.admin.delete_topic("big")
    # This one retries until the room has been measured again.
    assert Writer(cluster.bootstrap, "small").write(value) == 0
