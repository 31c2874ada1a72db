"""The last release and this one run together, in either order, until the upgrade is finalized."""

import contextlib
import hashlib
import shutil
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource

from harness import clients, last_release, paths, ports
from harness.commands import Commands
from harness.faults.traffic import PARTITIONS, TOPIC, Traffic
from harness.metrics import Page
from harness.millrace import ProcessCluster, refusal
from harness.reader import read_all
from harness.stateful_load import StatefulLoad
from harness.waiting import eventually, throughout
from harness.writer import Writer

SETTINGS = {"group.initial.rebalance.delay.ms": 0, "log.roll.ms": 5000}
# A setting of format level 2, and the value that turns the scrubber off.
SCRUB_RATE, RATE = "log.scrub.bytes.per.second", "0"
NEW_FLAGS = ("--finalize-after=", f"--set={SCRUB_RATE}=")


@pytest.fixture
def cluster(tmp_path):
    """Founded by the last release."""
    with contextlib.closing(ProcessCluster(tmp_path, settings=SETTINGS)) as cluster:
        for process in cluster.processes:
            last_release.install(process, last_release.binary())
        cluster.start()
        yield cluster


def restart_broker(cluster, broker: int, binary: Path, is_clean: bool = True) -> None:
    process = cluster.brokers[broker]
    if is_clean:
        process.terminate()
    else:
        process.kill()
    last_release.install(process, binary)
    process.start()
    process.wait_until("it was ready", lambda: "in sync and ready" in process.output(), 120)


def restart_coordinator(cluster, binary: Path, *flags: str) -> None:
    process = cluster.coordinator
    process.terminate()
    last_release.install(process, binary)
    process.command = [*without_new_flags(process), *flags]
    process.start()
    eventually("every broker to be live", lambda: statuses(cluster) == ["live"] * 3)


def without_new_flags(process) -> list[str]:
    return [word for word in process.command if not word.startswith(NEW_FLAGS)]


def statuses(cluster) -> list[str]:
    return [broker["status"] for broker in cluster.status()["brokers"]]


def versions(cluster) -> dict:
    return cluster.status()["versions"]


def commands(cluster) -> Commands:
    return Commands(f"--coordinator={cluster.coordinator_address}")


def scrub_rates(cluster) -> set[str]:
    client = AdminClient(clients.settings(cluster.bootstrap))
    brokers = [ConfigResource("broker", str(broker)) for broker in range(3)]
    found = [client.describe_configs([it], request_timeout=30)[it].result() for it in brokers]
    return {config[SCRUB_RATE].value for config in found}


class Load:
    """Idempotent writes, a group that commits, transactions and a compacted topic."""

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.admin.create_topic(TOPIC, PARTITIONS)
        self._traffic = Traffic(cluster.bootstrap)
        self._stateful = StatefulLoad(cluster.bootstrap)

    def await_progress(self) -> None:
        self._traffic.await_service()
        self._stateful.await_progress()

    def verify(self) -> None:
        cluster = self._cluster
        self._stateful.verify()
        self._traffic.pause()
        history, ends = read_all(cluster.bootstrap, TOPIC), cluster.admin.end_offsets(TOPIC)
        for partition, ledger in enumerate(self._traffic.ledgers):
            assert [record.offset for record in history[partition]] == [*range(ends[partition])]
            for record in history[partition]:
                ledger.read(record)
            ledger.judge(ends[partition])
        cluster.verify_replicas(TOPIC)
        self._traffic.resume()

    def close(self) -> None:
        self._traffic.close()
        self._stateful.close()


def test_an_upgrade_a_rollback_and_a_second_upgrade_lose_nothing(cluster):
    old, new = last_release.binary(), paths.binary()
    flags = ("--finalize-after=never", f"--set={SCRUB_RATE}={RATE}")
    metrics = ports.address()
    cluster.brokers[0].command.append(f"--metrics-listen={metrics}")

    def scrubbed_bytes() -> float:
        return Page(metrics).total("millrace_broker_scrubbed_bytes_total")

    def roll_coordinator(binary: Path) -> None:
        restart_coordinator(cluster, binary, *(flags if binary == new else ()))
        load.await_progress()

    def roll_brokers(binary: Path) -> None:
        """Each release also recovers from a crash of the other."""
        for broker in range(3):
            restart_broker(cluster, broker, binary, is_clean=broker != 1)
            load.await_progress()
            assert versions(cluster)["formatLevel"] == 1

    with contextlib.closing(Load(cluster)) as load:
        load.await_progress()
        roll_coordinator(new)
        roll_brokers(new)
        load.verify()
        found = versions(cluster)
        assert found["brokers"] == found["coordinators"] != ["0.1.0"]
        assert (found["formatLevel"], found["rollbackPossible"]) == (1, True)
        assert (found["finalizeBlocker"], found["finalizeInMs"]) == (None, None)
        assert found["waitingSettings"] == [SCRUB_RATE]
        assert RATE not in scrub_rates(cluster)
        eventually("broker 0 to scrub", scrubbed_bytes, 120)

        roll_brokers(old)
        assert "supports only format level 1" in commands(cluster).refusal("cluster finalize")
        roll_coordinator(old)
        load.verify()
        assert versions(cluster)["coordinators"] == ["0.1.0"]

        roll_brokers(new)
        roll_coordinator(new)
        assert versions(cluster)["formatLevel"] == 1
        found = commands(cluster).json("cluster finalize")["versions"]
        assert (found["formatLevel"], found["rollbackPossible"]) == (2, False)
        assert found["waitingSettings"] == []
        eventually("the setting to take effect", lambda: scrub_rates(cluster) == {RATE})
        load.await_progress()
        restart_broker(cluster, 0, new, is_clean=False)
        load.await_progress()
        load.verify()
        throughout("the scrubber is off", lambda: scrubbed_bytes() == 0, 2)
        assert cluster.status()["losses"] == []


def digests(directory: Path) -> dict[Path, str]:
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def test_it_finalizes_by_itself_and_the_last_release_then_refuses_to_start(cluster, tmp_path):
    old, new = last_release.binary(), paths.binary()
    cluster.admin.create_topic("t", 1)
    Writer(cluster.bootstrap, "t").write(b"record")
    restart_coordinator(cluster, new, "--finalize-after=1s")
    for broker in (0, 1):
        restart_broker(cluster, broker, new)
    throughout("one old broker prevents it", lambda: versions(cluster)["formatLevel"] == 1, 2)
    assert "broker 2 supports only" in versions(cluster)["finalizeBlocker"]
    assert "broker 2 supports only" in commands(cluster).refusal("cluster finalize")
    restart_broker(cluster, 2, new)
    eventually("finalization", lambda: versions(cluster)["formatLevel"] == 2)
    # A broker that lists this topic has stored the level, which came before it.
    cluster.admin.create_topic("later", 1)
    eventually("broker 0 to know", lambda: "later" in cluster.admin_of(0).topics())

    stopped = {cluster.brokers[0]: cluster.data[0], cluster.coordinator: tmp_path / "coordinator"}
    for process, directory in stopped.items():
        process.terminate()
        before = digests(directory)
        last_release.install(process, old)
        assert "format level is 2" in refusal([*without_new_flags(process), "--log-level=error"])
        assert digests(directory) == before
        last_release.install(process, new)
        process.start()
    cluster.admin.await_in_sync("t")
    assert [record.value for record in read_all(cluster.bootstrap, "t")[0]] == [b"record"]

    # Nor can it join with an empty volume, which tells it nothing.
    cluster.brokers[0].terminate()
    shutil.rmtree(cluster.data[0])
    last_release.install(cluster.brokers[0], old)
    assert "format level is 2" in refusal([*cluster.brokers[0].command, "--log-level=error"])
