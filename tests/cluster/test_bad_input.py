"""Bad input is rejected with its cause, and harms nothing else."""

import contextlib
import socket
import struct
from pathlib import Path

import pytest
from confluent_kafka import KafkaError, KafkaException

from harness import ports
from harness.certificates import Authority
from harness.millrace import ProcessCluster, refusal
from harness.raw import endpoint, frame, produce, request
from harness.reader import read_all
from harness.waiting import throughout
from harness.workload import RECORDS, Workload
from harness.writer import Writer


def flag(command: list[str], name: str) -> str:
    return next(word for word in command if word.startswith(f"--{name}=")).split("=", 1)[1]


def with_flags(command: list[str], flags: dict[str, object]) -> list[str]:
    kept = [word for word in command if word.split("=")[0].removeprefix("--") not in flags]
    return kept + [f"--{name}={value}" for name, value in flags.items()]


def contents(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("process", "name"), [(0, "listen"), (1, "listen"), (1, "peer-listen")])
def test_a_port_in_use(unstarted, process, name):
    command = unstarted.processes[process].command
    address = flag(command, name)
    with socket.create_server(endpoint(address)):
        line = refusal(command)
    assert address in line
    assert "in use" in line


@pytest.mark.parametrize("broker", [0, 2])
def test_a_port_in_use_under_dev(dev, broker):
    with socket.create_server(endpoint(dev.addresses[broker])):
        line = refusal(dev.process.command)
    assert dev.addresses[broker] in line
    assert "in use" in line


def test_a_locked_directory(cluster):
    for process, listeners in (
        (cluster.coordinator, ["listen"]),
        (cluster.brokers[0], ["listen", "peer-listen"]),
    ):
        line = refusal(with_flags(process.command, {name: ports.address() for name in listeners}))
        assert flag(process.command, "data-dir") in line
        assert "another process" in line
    cluster.admin.create_topic("unharmed", 3)
    cluster.admin.await_in_sync("unharmed")


def test_a_locked_directory_under_dev(dev):
    dev.start()
    line = refusal(with_flags(dev.process.command, {"port": ports.reserve(3)}))
    assert str(dev.folder) in line
    assert "another process" in line
    dev.admin.create_topic("unharmed", 3)
    dev.admin.await_in_sync("unharmed")


def test_a_volume_of_another_cluster_is_rejected_and_left_untouched(cluster, tmp_path):
    (tmp_path / "other").mkdir()
    with contextlib.closing(ProcessCluster(tmp_path / "other", size=1)) as other:
        other.start()
        other_id = other.admin.cluster_id()
        other.admin.create_topic("precious", 1, replicas=1)
        Writer(other.bootstrap, "precious").write(b"kept")
        other.brokers[0].terminate()
        cluster.brokers[0].terminate()
        before = contents(other.data[0])

        line = refusal(with_flags(cluster.brokers[0].command, {"data-dir": other.data[0]}))
        assert other_id in line
        assert contents(other.data[0]) == before

        other.brokers[0].start()
        assert [record.value for record in read_all(other.bootstrap, "precious")[0]] == [b"kept"]


def test_a_broker_certified_by_another_authority_never_joins(unstarted, tmp_path):
    cluster = unstarted
    cluster.certify(Authority(tmp_path / "ours"))
    cluster.start()

    outsider = cluster.brokers[2]
    outsider.terminate()
    cluster.await_brokers([0, 1])
    theirs = Authority(tmp_path / "theirs").issue("broker")
    outsider.command = with_flags(outsider.command, {"tls-dir": theirs})
    outsider.start()
    outsider.wait_until("it named the cause", lambda: "certificate" in outsider.output())
    throughout("it stays out", lambda: cluster.admin_of(0).brokers() == {0, 1}, 3)


@pytest.mark.parametrize(
    ("topic", "code", "cause"),
    [
        ({"replicas": 4}, KafkaError.INVALID_REPLICATION_FACTOR, "4"),
        ({"config": {"retention.mss": 1}}, KafkaError.INVALID_CONFIG, "retention.mss"),
        ({"config": {"retention.ms": "soon"}}, KafkaError.INVALID_CONFIG, "soon"),
    ],
)
def test_a_bad_topic_is_rejected(cluster, topic, code, cause):
    with pytest.raises(KafkaException) as rejected:
        cluster.admin.create_topic("t", 1, **topic)
    assert rejected.value.args[0].code() == code
    assert cause in rejected.value.args[0].str()
    assert cluster.admin.topics() == {}


MALFORMED = {
    "a negative size": struct.pack(">i", -1),
    "a size of 2 GiB": struct.pack(">i", 2**31 - 1),
    "a header cut short": frame(b"\0\3"),
    "an unknown API": request(9999, 0, b""),
    "an array longer than its frame": request(3, 1, struct.pack(">i", 2**31 - 1)),
    "HTTP": b"GET / HTTP/1.1\r\n\r\n",
}


def test_a_corrupt_batch_costs_its_request_and_a_malformed_frame_its_connection(cluster):
    cluster.admin.create_topic("t", 3)
    cluster.admin.create_topic("s", 1)
    Writer(cluster.bootstrap, "s").write(b"sample")
    (sample,) = cluster.verify_replicas("s")
    leader = endpoint(cluster.addresses[cluster.admin.partitions("s")[0].leader])

    with (
        Workload(cluster.bootstrap, "t") as workload,
        socket.create_connection(leader, timeout=60) as bystander,
    ):
        workload.await_progress()
        for name, data in MALFORMED.items():
            with socket.create_connection(leader, timeout=60) as connection:
                connection.sendall(data)
                with contextlib.suppress(ConnectionResetError):
                    assert connection.recv(1) == b"", f"{name} got a response"
        corrupt = sample.data.replace(b"sample", b"simple")
        assert produce(bystander, corrupt) == (KafkaError.INVALID_MSG, -1)
        assert produce(bystander, sample.data) == (0, 1)
        workload.await_progress()
        assert workload.finish() == RECORDS
    assert [record.value for record in read_all(cluster.bootstrap, "s")[0]] == [b"sample"] * 2
