"""One SeaweedFS, and the clusters that a part of the benchmark runs against it."""

import contextlib
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from bench import loads
from bench.trials import LARGE
from harness.metrics import Page
from harness.object_storage import BucketCluster
from harness.process import Process
from harness.seaweedfs import SeaweedFS
from harness.waiting import eventually

BUCKET = "benchmark"
BROKERS = 3
RECORD_BYTES = LARGE["record_bytes"]
DEFAULT_BACKUP_INTERVAL_S = 10
TIMEOUT_S = 900
_METRICS_CACHE_S = 0.5


class Testbed(contextlib.ExitStack):
    """`run` counts the runs from 0, and `scale` multiplies the amounts."""

    def __init__(self, folder: Path, scale: float, run: int):
        super().__init__()
        self.folder, self.scale, self.run = folder, scale, run
        self.backup_interval_s = max(self.scaled(DEFAULT_BACKUP_INTERVAL_S), 2)
        self.store = SeaweedFS(folder)

    def scaled(self, amount: int) -> int:
        return math.ceil(amount * self.scale)

    def unstarted(self, name: str, prefix: str | None, size: int = BROKERS) -> BucketCluster:
        """Returns a cluster that uses this prefix of the bucket, or no bucket."""
        url = prefix and f"s3://{BUCKET}/{prefix}"
        cluster = BucketCluster(self.folder / name, url, size, None)
        cluster.coordinator.set_flag("backup-interval", url and f"{self.backup_interval_s}s")
        for process in cluster.processes:
            # Outside the cluster's directory, a log outlives `destroy`.
            process.log = self.folder / f"{name}-{process.log.name}"
            process.environment = self.store.aws_environment
        return self.enter_context(contextlib.closing(cluster))

    def started(self, name: str, prefix: str | None) -> BucketCluster:
        cluster = self.unstarted(name, prefix)
        cluster.start()
        return cluster


@contextlib.contextmanager
def open_testbed(directory: Path, scale: float, run: int) -> Iterator[Testbed]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=directory) as folder:
        try:
            with Testbed(Path(folder), scale, run) as testbed:
                testbed.callback(testbed.store.close)
                testbed.store.start()
                testbed.store.create_bucket(BUCKET)
                yield testbed
        except Exception:
            for log in sorted(Path(folder).glob("*.log")):
                print(f"--- {log.name}\n{log.read_text(errors='replace')[-4000:]}", file=sys.stderr)
            raise


def create_topics(cluster: BucketCluster, partitions: Mapping[str, int]) -> None:
    """Returns once the replicas are in sync, and their leaders may upload."""
    for topic, count in partitions.items():
        cluster.admin.create_topic(topic, count, timeout_s=TIMEOUT_S)
    for topic in partitions:
        cluster.admin.await_in_sync(topic, TIMEOUT_S)
    if cluster.object_storage():
        # The second round tells the leaders that the first has included their partitions.
        cluster.await_backup()
        cluster.await_backup()


def write_large(cluster: BucketCluster, topic: str, records: int) -> int:
    """Returns the number of records, which is rounded up to whole requests."""
    return int(loads.generate(cluster.addresses[0], topic, **LARGE, records=records)["records"])


def read(cluster: BucketCluster, topic: str, records: int) -> float:
    """Verifies every record of the topic, and returns the seconds that this took."""
    return loads.generate(cluster.addresses[0], topic, producers=0, records=records)["seconds"]


def evict(cluster: BucketCluster, *topics: str) -> None:
    """Returns once only the bucket has the topics' records. Later records stay on the volumes."""

    def are_evicted() -> bool:
        page = scrape(*cluster.metrics[1 : 1 + BROKERS])
        sizes = {it: page.total("millrace_broker_log_size_bytes", topic=it) for it in topics}
        assert not any(sizes.values()), sizes
        return True

    for topic in topics:
        cluster.admin.set_config(topic, "local.retention.ms", 1)
    eventually("the eviction", are_evicted, TIMEOUT_S)
    for topic in topics:
        cluster.admin.set_config(topic, "local.retention.ms", -2)


def scrape(*addresses: str) -> Page:
    """Returns only once the processes have dropped their cached page, so the next one is new."""
    page = Page(*addresses)
    time.sleep(_METRICS_CACHE_S)
    return page


def transferred_bytes(cluster: BucketCluster, direction: str) -> float:
    page = scrape(*cluster.metrics[1:])
    return page.total("millrace_object_storage_bytes_total", direction=direction)


def run_only_when_idle(process: Process) -> None:
    """From now on, the process gets only the CPU time that no other wants."""
    # A new thread inherits its creator's policy, so the second pass finds those that raced.
    for _ in range(2):
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
