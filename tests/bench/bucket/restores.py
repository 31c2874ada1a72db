"""What a restore lacks, and how long it takes."""

import contextlib
import time
from statistics import median
from typing import NamedTuple

from bench import loads
from bench.bucket.testbed import TIMEOUT_S, Testbed, create_topics, read
from bench.trials import LARGE, Figures
from harness.object_storage import BucketCluster
from harness.process import Process

_TOPIC = "restored"
_SAMPLE_PAUSE_S = 0.2


def measure_loss(testbed: Testbed) -> Figures:
    """Destroys a cluster under load, shortly before its next backup would be complete."""
    cluster = testbed.started("lost", "loss")
    create_topics(cluster, {_TOPIC: 12})
    pace = {"batch_records": 25, "rate": testbed.scaled(50_000), "seconds": TIMEOUT_S}
    command = loads.command_line(cluster.addresses[0], _TOPIC, **LARGE | pace)
    with contextlib.closing(Process(command, testbed.folder / "load.log")) as load:
        load.start()
        samples = _Samples(cluster)
        ages_s = [samples.take_until_next_backup() for _ in range(max(testbed.scaled(6), 2))]
        samples.take_until_age(median(ages_s) - 2 * _SAMPLE_PAUSE_S)
        assert load.running, load.output()
        destroyed_at = time.monotonic()
        cluster.destroy()

    restored = testbed.unstarted("restored", "loss")
    restored.take_over()
    ends = restored.admin.end_offsets(_TOPIC)
    assert all(ends), f"the restore has nothing of some partition: {ends}"
    read(restored, _TOPIC, sum(ends))
    # The first lost write was committed between these two times.
    earliest, latest = samples.around(ends, destroyed_at)
    return {
        "lost_s": destroyed_at - earliest,
        "uncertainty_s": latest - earliest,
        "backup_age_s": max(samples.backup_ages_s),
    }


def measure_time(testbed: Testbed) -> Figures:
    """All records are in backup objects, so the restore must download them before it serves."""
    cluster = testbed.started("lost", "restore")
    partitions = max(testbed.scaled(1000), 12)
    create_topics(cluster, {_TOPIC: partitions})
    load = LARGE | {"batch_records": 25, "request_batches": 1, "records": partitions * 100}
    records = int(loads.generate(cluster.addresses[0], _TOPIC, **load)["records"])
    cluster.await_backup()
    cluster.destroy()

    restored = testbed.unstarted("restored", "restore")
    restored.begin_restore("take-over")
    confirmation = restored.await_problem("WatchingOwner")["confirmation"]
    began, before_s = time.monotonic(), testbed.store.cpu_s()
    restored.commands("cluster confirm", confirmation)
    read(restored, _TOPIC, records)
    return {"serving_s": time.monotonic() - began, "store_cpu_s": testbed.store.cpu_s() - before_s}


class _Watermarks(NamedTuple):
    requested_at: float
    offsets: list[int]
    received_at: float


class _Samples:
    """The high watermarks and the age of the last backup, as time passes."""

    def __init__(self, cluster: BucketCluster):
        self._cluster = cluster
        self._deadline = time.monotonic() + TIMEOUT_S
        self._watermarks: list[_Watermarks] = []
        self.backup_ages_s: list[float] = []
        self._take()

    def take_until_next_backup(self) -> float:
        """Returns the highest age that was seen of the previous backup."""
        self._take()
        while self.backup_ages_s[-1] >= self.backup_ages_s[-2]:
            self._take()
        return self.backup_ages_s[-2]

    def take_until_age(self, age_s: float) -> None:
        while self.backup_ages_s[-1] < age_s:
            self._take()

    def around(self, ends: list[int], destroyed_at: float) -> tuple[float, float]:
        """Returns a time at which no partition had passed these offsets, and one when some had."""
        earliest = self._watermarks[0].requested_at
        for sample in self._watermarks:
            if any(offset > end for offset, end in zip(sample.offsets, ends, strict=True)):
                return earliest, sample.received_at
            earliest = sample.requested_at
        return earliest, destroyed_at

    def _take(self) -> None:
        assert time.monotonic() < self._deadline, f"too few backups: {self.backup_ages_s[-9:]}"
        time.sleep(_SAMPLE_PAUSE_S)
        requested_at = time.monotonic()
        offsets = self._cluster.admin.end_offsets(_TOPIC)
        self._watermarks.append(_Watermarks(requested_at, offsets, time.monotonic()))
        self.backup_ages_s.append(self._cluster.status()["objectStorage"]["backupAgeMs"] / 1e3)
