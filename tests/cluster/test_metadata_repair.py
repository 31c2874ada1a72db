"""A broker's copy of the cluster state: it is fetched again when it is corrupt, and stays small."""

import contextlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from harness import clients
from harness.millrace import ProcessCluster, refusal
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer


def flip_a_bit(path: Path) -> None:
    data = bytearray(path.read_bytes())
    data[min(len(data) // 2, 20)] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "snapshot": lambda data: flip_a_bit(data / "state/snapshot"),
    "deltas": lambda data: flip_a_bit(next((data / "state").glob("deltas-*"))),
    "directory": lambda data: shutil.rmtree(data / "state"),
    "identity": lambda data: flip_a_bit(data / "volume"),
}


def write_single_replica(cluster) -> None:
    """Broker 0 has the only copy of three records, of which the first is deleted."""
    cluster.admin.create_topic_on("t", [[0]])
    writer = Writer(cluster.bootstrap, "t")
    assert [writer.write(value) for value in (b"deleted", b"a", b"b")] == [0, 1, 2]
    cluster.admin.delete_records("t", 1)


def values(cluster) -> list[bytes]:
    cluster.admin.await_in_sync("t")
    return [record.value for record in read_all(cluster.bootstrap, "t")[0]]


def test_corrupt_metadata_is_fetched_again_and_no_record_is_lost(cluster):
    write_single_replica(cluster)
    volume = cluster.status()["brokers"][0]["volume"]
    for name, damage in DAMAGE.items():
        # With a second entry in the journal, corruption of the first cannot look like a torn write.
        cluster.admin.create_topic(name, 1)
        cluster.brokers[0].terminate()
        damage(cluster.data[0])
        cluster.brokers[0].start()
        cluster.brokers[0].wait_until(
            "it was ready", lambda: "ready" in cluster.brokers[0].output()
        )
        assert values(cluster) == [b"a", b"b"], name
        assert cluster.status()["brokers"][0]["volume"] == volume
        assert not (cluster.data[0] / "state.corrupt").exists()


@pytest.mark.parametrize("is_founded", [True, False], ids=["founded", "new"])
def test_a_volume_without_its_metadata_joins_no_other_cluster(cluster, tmp_path, is_founded):
    write_single_replica(cluster)
    cluster.brokers[0].terminate()
    DAMAGE["snapshot"](cluster.data[0])

    (tmp_path / "other").mkdir()
    with contextlib.closing(ProcessCluster(tmp_path / "other", size=1)) as other:
        broker = other.brokers[0]
        misplaced = [word for word in broker.command if not word.startswith("--data-dir=")]
        misplaced.append(f"--data-dir={cluster.data[0]}")
        if is_founded:
            other.start()
            broker.terminate()
            assert "does not know it" in refusal([*misplaced, "--log-level=error"])
        else:
            other.coordinator.start()
            broker.command = misplaced
            broker.start()
            broker.wait_until("it waited", lambda: "another broker's volume" in broker.output())
            throughout("no cluster is founded", lambda: not other.status()["clusterId"], 1)

    cluster.brokers[0].start()
    assert values(cluster) == [b"a", b"b"]


def test_deleted_topics_are_forgotten_but_only_once_every_broker_has_removed_them(cluster):
    """Each deleted topic takes 20 bytes of every snapshot for as long as it is remembered."""
    write_single_replica(cluster)
    logs = cluster.data[0] / "logs" / cluster.admin.topic_id("t")
    cluster.brokers[0].terminate()
    cluster.admin.delete_topic("t")

    def churn(rounds: int) -> None:
        client = AdminClient(clients.settings(cluster.addresses[1]))
        names = [f"churn-{n}" for n in range(500)]
        for _ in range(rounds):
            topics = [NewTopic(name, 1, replica_assignment=[[1]]) for name in names]
            for done in client.create_topics(topics, request_timeout=60).values():
                done.result()
            for done in client.delete_topics(names, request_timeout=60).values():
                done.result()

    def snapshot_bytes() -> int:
        """Of what a broker is sent when it has no copy."""
        cluster.brokers[2].terminate()
        shutil.rmtree(cluster.data[2])
        cluster.brokers[2].start()
        path = cluster.data[2] / "state/snapshot"
        cluster.brokers[2].wait_until("it had the state", path.exists)
        return path.stat().st_size

    churn(6)
    assert snapshot_bytes() > 3000 * 20
    cluster.brokers[0].start()
    eventually("the returning broker to remove its files", lambda: not logs.exists())
    eventually("the state to shrink", lambda: snapshot_bytes() < 2000 * 20, 30, pause_s=3)


def call_broker(address: str, method: str, message: bytes) -> bytes:
    """Calls a method of the broker's gRPC service, and returns the encoded response."""
    command = [
        *("curl", "--disable", "--silent", "--max-time", "30", "--noproxy", "*"),
        *("--http2-prior-knowledge", f"http://{address}/millrace.rpc.v1.Broker/{method}"),
        *("--header", "content-type: application/grpc", "--data-binary", "@-"),
    ]
    frame = len(message).to_bytes(5) + message
    return subprocess.run(command, input=frame, capture_output=True, timeout=60).stdout[5:]


def test_a_broker_that_cannot_read_a_metadata_change_exits_and_loses_nothing(cluster):
    write_single_replica(cluster)
    broker, address = cluster.brokers[0], cluster.peer_addresses[0]
    # The first fields of an InspectResponse: the incarnation, the cluster id and the term.
    fields = rb"\x11(.{8})\x1a\x12(.{18})\x22.\x08(.)"
    inspected = re.match(fields, call_broker(address, "Inspect", b""), re.DOTALL)
    incarnation, cluster_id, term = inspected.groups()
    envelope = b"\x0a\x12" + cluster_id + b"\x10" + term + b"\x21" + incarnation
    # A Delta with one Change, whose kind has the field number 999.
    delta = b"\x2a\x03\xba\x3e\x00"
    push = b"\x0a%c%b\x12%c%b" % (len(envelope), envelope, len(delta), delta)

    call_broker(address, "Push", push)
    eventually("the broker to exit", lambda: not broker.running, timeout_s=20)
    assert "only a newer release knows" in broker.output()
    assert broker.end() != 0
    broker.start()
    assert values(cluster) == [b"a", b"b"]
