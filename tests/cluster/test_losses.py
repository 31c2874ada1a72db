"""A loss of committed records is reported until an administrator acknowledges it."""

import os
import shutil
from pathlib import Path

import pytest

from harness import segments
from harness.commands import Commands
from harness.metrics import Page
from harness.process import kill_together
from harness.reader import read_all
from harness.waiting import eventually, throughout
from harness.writer import Writer


def test_a_power_cut_is_reported_until_it_is_acknowledged(unstarted):
    cluster, (metrics, *_) = unstarted, unstarted.serve_metrics()
    cluster.start()
    cluster.admin.create_topic("t", 1)
    cluster.admin.await_in_sync("t")
    writer = Writer(cluster.bootstrap, "t")
    assert [writer.write(b"record") for _ in range(20)] == list(range(20))
    topic_id = cluster.admin.topic_id("t")
    # Health checks carry the high watermark to the coordinator, and nothing shows when one has.
    throughout("nothing is lost yet", lambda: not cluster.status()["warnings"], 3)

    kill_together(cluster.brokers)
    for broker in range(3):
        (segment,) = segments.files(cluster.replica(broker, topic_id, 0))
        os.truncate(segment, sum(len(batch.data) for batch in segments.batches_of(segment)[:10]))
        cluster.brokers[broker].start()
    cluster.admin.await_in_sync("t")

    def is_reported() -> bool:
        return any("offsets 10 to 19" in warning for warning in cluster.status()["warnings"])

    def restart_coordinator() -> None:
        cluster.coordinator.kill()
        cluster.coordinator.start()
        eventually("the coordinator", lambda: Page(metrics).value("millrace_coordinator_active"))

    assert is_reported()
    restart_coordinator()
    assert is_reported()
    (loss,) = cluster.status()["losses"]
    assert Page(metrics).total("millrace_coordinator_unacknowledged_losses") == 1

    Commands(f"--coordinator={cluster.coordinator_address}")("cluster acknowledge-loss", loss["id"])
    restart_coordinator()
    assert (cluster.status()["losses"], is_reported()) == ([], False)
    assert Page(metrics).total("millrace_coordinator_unacknowledged_losses") == 0


class OnlyReplica:
    """A topic with one replica, whose broker is moved from one volume to another."""

    def __init__(self, cluster, tmp_path: Path):
        self.cluster = cluster
        self.detached = tmp_path / "detached"
        self.detached.mkdir()
        cluster.admin.create_topic("t", 1, 1)
        leader = cluster.admin.await_in_sync("t")[0].leader
        self.broker = cluster.brokers[leader]
        self.volume = cluster.data[leader]

    def write(self, value: bytes, count: int) -> None:
        writer = Writer(self.cluster.bootstrap, "t")
        for _ in range(count):
            writer.write(value)
        # Health checks carry the high watermark to the coordinator, and nothing shows when one has.
        throughout("a leader", lambda: self.cluster.status()["offlinePartitions"] == 0, 2)

    def read(self) -> list[bytes]:
        self.cluster.admin.await_in_sync("t")
        return [record.value for record in read_all(self.cluster.bootstrap, "t")[0]]

    def start_on_an_empty_volume(self) -> None:
        """The broker must have stopped. Its volume is kept under the name "old"."""
        shutil.move(self.volume, self.detached / "old")
        self.broker.start()
        self.awaited_losses()

    def start_on(self, name: str) -> None:
        self.broker.terminate()
        shutil.rmtree(self.volume)
        shutil.move(self.detached / name, self.volume)
        self.broker.start()

    def awaited_losses(self) -> list[dict]:
        def awaited() -> list[dict]:
            return (self.cluster.status().get("recovery") or {}).get("acceptDataLoss")

        return eventually("the partition to wait for an override", awaited)

    def accept_the_loss(self) -> dict:
        """Returns the range that is reported as certainly lost."""
        (awaited,) = self.awaited_losses()
        throughout("no leader", lambda: self.cluster.status()["offlinePartitions"] == 1, 2)
        commands = Commands(f"--coordinator={self.cluster.coordinator_address}")
        commands("cluster recover", f"--accept-data-loss=t:0:{awaited['leaderEpoch']}", "--yes")
        loss = self.cluster.status()["losses"][-1]
        assert loss["certain"]
        (lost,) = loss["ranges"]
        return lost


@pytest.mark.parametrize("is_clean", [True, False], ids=["shutdown", "crash"])
def test_a_replaced_volume_that_comes_back_leads_without_an_override(cluster, tmp_path, is_clean):
    replica = OnlyReplica(cluster, tmp_path)
    replica.write(b"kept", 10)
    if is_clean:
        replica.broker.terminate()
    else:
        replica.broker.kill()
    replica.start_on_an_empty_volume()

    replica.start_on("old")
    assert replica.read() == [b"kept"] * 10
    # Any crash of a partition's last replica is reported as a possible loss.
    expected = [] if is_clean else [False]
    assert [loss["certain"] for loss in cluster.status()["losses"]] == expected


def test_an_older_snapshot_of_a_replaced_volume_is_a_certain_loss(cluster, tmp_path):
    replica = OnlyReplica(cluster, tmp_path)
    replica.write(b"kept", 4)
    shutil.copytree(replica.volume, replica.detached / "snapshot")
    replica.write(b"lost", 6)
    replica.broker.terminate()
    replica.start_on_an_empty_volume()

    replica.start_on("snapshot")
    lost = replica.accept_the_loss()
    assert (lost["firstOffset"], lost["lastOffset"]) == (4, 9)
    assert replica.read() == [b"kept"] * 4


def test_a_volume_that_comes_back_after_new_writes_loses_those_writes(cluster, tmp_path):
    replica = OnlyReplica(cluster, tmp_path)
    replica.write(b"old", 10)
    replica.broker.terminate()
    replica.start_on_an_empty_volume()
    replica.accept_the_loss()
    replica.write(b"new", 3)

    replica.start_on("old")
    lost = replica.accept_the_loss()
    assert (lost["firstOffset"], lost["lastOffset"]) == (0, 2)
    assert replica.read() == [b"old"] * 10
