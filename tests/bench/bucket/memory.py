"""A broker's peak memory while it uploads and serves history, with and without a bucket."""

from bench import loads
from bench.bucket.testbed import Testbed, create_topics, evict, read, write_large
from bench.trials import LARGE, Figures
from harness.object_storage import MIB

LIMIT_MIB = 256
_PARTITIONS = 6
# With fewer records, a partition would not fill a remote segment, nor a broker its budgets.
_MIN_RECORDS = 110_000


def measure(testbed: Testbed) -> Figures:
    without_mib = _peak_mib(testbed, "without", None, None)
    return {
        "extra_mib": _peak_mib(testbed, "with", "unlimited", None) - without_mib,
        "without_mib": without_mib,
        "limited_mib": _peak_mib(testbed, "limited", "limited", LIMIT_MIB),
    }


def _peak_mib(testbed: Testbed, name: str, prefix: str | None, limit_mib: int | None) -> float:
    cluster = testbed.unstarted(name, prefix)
    for broker in cluster.brokers:
        broker.set_flag("memory-limit-mib", limit_mib)
    cluster.start()
    create_topics(cluster, {"old": _PARTITIONS, "new": _PARTITIONS})
    records = write_large(cluster, "old", max(testbed.scaled(10**6), _MIN_RECORDS))
    if prefix:
        evict(cluster, "old")
    with loads.generating(cluster.addresses[0], "new", **LARGE, records=records):
        read(cluster, "old", records)
    if prefix:
        cluster.await_backup()
    peak_bytes = max(broker.peak_resident_bytes() for broker in cluster.brokers)
    cluster.destroy()
    return peak_bytes / MIB
