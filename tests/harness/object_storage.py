"""Clusters with a bucket, and topics whose history only the bucket has."""

import contextlib
import datetime
import hashlib
import shutil
import socket
import struct
import time
from collections.abc import Mapping
from pathlib import Path

from harness import contents, raw, segments, volumes
from harness.commands import Commands
from harness.millrace import ProcessCluster
from harness.process import kill_together
from harness.waiting import eventually

MIB = 1 << 20
# With these topic settings, a replica drops every closed segment as soon as the bucket has it.
EVICTING = {"segment.bytes": MIB, "local.retention.bytes": 1, "retention.ms": -1}
# `fill` writes this many records, and a segment holds fewer than the second number of them.
COUNT, SEGMENT_COUNT = 4_500, 1_100
# The special timestamps of ListOffsets.
LATEST, EARLIEST, MAX_TIMESTAMP, EARLIEST_LOCAL, LATEST_TIERED = -1, -2, -3, -4, -5


class BucketCluster(ProcessCluster):
    """A cluster that backs up every second."""

    def __init__(
        self, folder: Path, url: str | None, size: int, settings: Mapping[str, object] | None
    ):
        super().__init__(folder, size, settings)
        self.folder = folder
        self.commands = Commands(f"--coordinator={self.coordinator_address}")
        self.metrics = self.serve_metrics()
        self._set_url(url)

    def declare(self, url: str | None) -> None:
        """Restarts the coordinator with another bucket, or with none."""
        self.coordinator.terminate()
        self._set_url(url)
        self.coordinator.start()

    def object_storage(self) -> dict | None:
        """A coordinator that is not active yet fails an assertion, so `eventually` waits for it."""
        return self.commands.json("cluster status")["objectStorage"]

    def problems(self) -> dict[str, dict]:
        problems = (self.object_storage() or {}).get("problems", [])
        return {problem["reason"]: problem for problem in problems}

    def await_problem(self, reason: str, timeout_s: float = 90) -> dict:
        def problem() -> dict:
            problems = self.problems()
            assert reason in problems, problems
            return problems[reason]

        return eventually(f"the problem {reason}", problem, timeout_s)

    def confirm(self, reason: str) -> None:
        self.commands("cluster confirm", self.await_problem(reason)["confirmation"])

    def await_backup(self, lacking: tuple[str, ...] = (), despite: str | None = None) -> dict:
        """Waits for a complete backup of all that has happened, and returns the status."""
        now = time.time()

        def backed_up() -> dict:
            status = self.object_storage()
            assert status, status
            assert status["lastBackupTime"], status
            assert datetime.datetime.fromisoformat(status["lastBackupTime"]).timestamp() > now, (
                status
            )
            assert tuple(status["topicsNotBackedUp"]) == lacking
            assert [it for it in status["problems"] if it["reason"] != despite] == []
            return status

        return eventually("a complete backup", backed_up, 120)

    def begin_restore(self, mode: str) -> None:
        self.coordinator.set_flag("restore", mode)
        for process in self.processes:
            process.start()

    def take_over(self) -> None:
        """Restores the bucket's backup, and skips the watch of its owner."""
        self.begin_restore("take-over")
        self.confirm("WatchingOwner")
        self.await_restored()

    def await_restored(self, timeout_s: float = 120) -> None:
        def is_restored() -> bool:
            status = self.commands.json("cluster status")
            assert status["clusterId"], status
            assert status["objectStorage"]["restoringPartitions"] == 0, status
            assert status["offlinePartitions"] == 0, status
            return True

        eventually("the restore", is_restored, timeout_s)
        self.await_brokers(range(len(self.brokers)))

    def destroy(self) -> None:
        """Kills every process at once, and deletes every data directory."""
        kill_together([process for process in self.processes if process.running])
        shutil.rmtree(self.folder)

    def fill(self, topic: str, config: Mapping[str, object] = EVICTING, count: int = COUNT) -> None:
        """Creates a topic of one partition, which holds `values(count)`."""
        self.admin.create_topic(topic, 1, min(len(self.brokers), 3), config)
        self.admin.await_in_sync(topic)
        self.append(topic, range(count))

    def append(self, topic: str, offsets: range) -> None:
        written = values(offsets.stop)[offsets.start :]
        settings = {"batch.num.messages": 100, "enable.idempotence": True, **self._security}
        assert contents.write(self.bootstrap, topic, written, **settings) == list(offsets)

    def values(self, topic: str, isolation: str = "read_committed") -> list[bytes]:
        records = contents.read(self.bootstrap, topic, isolation, **self._security)
        return [record.value for record in records]

    def local_starts(self, topic: str) -> list[int]:
        """Returns where the files of each replica of the first partition start.

        A replica that has evicted everything has no file, and so starts at the partition's end.
        """
        topic_id, (partition, *_) = self.admin.topic_id(topic), self.admin.partitions(topic)
        replicas = [self.replica(broker, topic_id, 0) for broker in partition.replicas]
        files = [segments.files(replica) for replica in replicas]
        return [int(it[0].name[:20]) if it else self.admin.end_offsets(topic)[0] for it in files]

    def await_evicted(self, topic: str, below: int = COUNT - SEGMENT_COUNT) -> None:
        """By default, this waits until at most one segment is left of what `fill` wrote."""

        def is_evicted() -> bool:
            assert min(starts := self.local_starts(topic)) >= below, starts
            return True

        eventually(f"the eviction of {topic} below {below}", is_evicted, 120)

    def list_offset(self, topic: str, timestamp: int) -> int:
        """Asks the first partition's leader with ListOffsets 9, which librdkafka does not send."""
        address = self.addresses[self.admin.await_in_sync(topic)[0].leader]
        # Each length is a varint of one more than the length, and each struct ends in a 0.
        name = bytes([len(topic) + 1]) + topic.encode()
        body = struct.pack(">xibb", -1, 0, 2) + name + struct.pack(">biiqxxx", 2, 0, -1, timestamp)
        with socket.create_connection(raw.endpoint(address), 60) as connection:
            connection.sendall(raw.request(2, 9, body))
            response = raw.answer(connection)
        code, _timestamp, offset, _epoch = struct.unpack(">hqqixxx", response[-25:])
        assert code == 0, f"ListOffsets for {timestamp} got the error {code}"
        return offset

    def _set_url(self, url: str | None) -> None:
        self.coordinator.set_flag("object-storage", url)
        self.coordinator.set_flag("backup-interval", url and "1s")


class Site(contextlib.ExitStack):
    """A directory with a bucket, and the clusters that use it."""

    def __init__(self, folder: Path):
        super().__init__()
        self.folder = folder
        self.bucket = folder / "bucket"
        self.bucket.mkdir(exist_ok=True)
        self.url = f"file://{self.bucket}"
        self.environment: dict[str, str] = {}
        # On a disk that is 70% full, brokers would evict records that a test expects them to keep.
        self.data = folder / "data"
        usage = shutil.disk_usage(folder)
        if usage.free < usage.total / 2:
            self.enter_context(volumes.tmpfs(self.data, 1024))

    def unstarted(
        self, name: str = "first", size: int = 1, settings: Mapping[str, object] | None = None
    ) -> BucketCluster:
        cluster = BucketCluster(self.data / name, self.url, size, settings)
        for process in cluster.processes:
            process.log = self.folder / f"{name}-{process.log.name}"
            process.environment = dict(self.environment)
        return self.enter_context(contextlib.closing(cluster))

    def started(
        self, name: str = "first", size: int = 1, settings: Mapping[str, object] | None = None
    ) -> BucketCluster:
        cluster = self.unstarted(name, size, settings)
        cluster.start()
        return cluster

    def restored(self, name: str = "restored", size: int = 1) -> BucketCluster:
        cluster = self.unstarted(name, size)
        cluster.take_over()
        return cluster

    def objects(self) -> dict[str, tuple[str, int]]:
        """Returns the digest and the modification time of each file in the bucket."""
        return {
            str(path.relative_to(self.bucket)): (
                hashlib.sha256(path.read_bytes()).hexdigest(),
                path.stat().st_mtime_ns,
            )
            for path in self.bucket.rglob("*")
            if path.is_file()
        }


def values(count: int = COUNT) -> list[bytes]:
    return [f"{number:08}".encode().ljust(1_000, b"x") for number in range(count)]
