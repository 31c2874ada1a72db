"""The PUTs that slow partitions cause in a day, derived from counts of each cause."""

import math
import time
from dataclasses import dataclass

from bench import loads
from bench.bucket.testbed import (
    BUCKET,
    DEFAULT_BACKUP_INTERVAL_S,
    TIMEOUT_S,
    Testbed,
    create_topics,
    evict,
    scrape,
)
from bench.trials import Figures
from harness.object_storage import BucketCluster
from harness.waiting import eventually

PARTITIONS = 10_000
# A leader uploads a partition's tail once it is this old.
TAIL_AGE_S = 6 * 3600
_PREFIX = "puts"
_REQUESTS = "millrace_object_storage_requests_total"
_TOPICS = [f"slow-{number}" for number in range(10)]


@dataclass(frozen=True)
class _Counts:
    """The number of the last backup round that changed the catalog, and the PUTs so far."""

    taken_at: float
    round: int
    coordinator: float
    brokers: float


def measure(testbed: Testbed) -> Figures:
    cluster = testbed.started("slow", _PREFIX)
    topic_partitions = max(testbed.scaled(PARTITIONS) // len(_TOPICS), 12)
    partitions = topic_partitions * len(_TOPICS)
    create_topics(cluster, dict.fromkeys(_TOPICS, topic_partitions))

    # Every partition gets two records on average, and every broker has new ones in each round.
    records = 2 * topic_partitions
    rate = math.ceil(records / testbed.backup_interval_s)
    start = _count_after_backup(testbed, cluster)
    for topic in _TOPICS[:-1]:
        loads.generate(cluster.addresses[0], topic, records=records, rate=rate)
    with loads.generating(cluster.addresses[0], _TOPICS[-1], records=records, rate=rate):
        busy = _count_after_backup(testbed, cluster)
    assert all(all(cluster.admin.end_offsets(topic)) for topic in _TOPICS)

    written = _count_after_backup(testbed, cluster)
    time.sleep(testbed.backup_interval_s * max(testbed.scaled(6), 2))
    idle = _count_after_backup(testbed, cluster)

    # A local retention that has passed requires the same upload as a tail of six hours does.
    evict(cluster, *_TOPICS)
    uploaded = _count_after_backup(testbed, cluster)
    _expire(cluster)
    expired = _count_after_backup(testbed, cluster)

    busy_puts = busy.coordinator + busy.brokers - start.coordinator - start.brokers
    per_round = busy_puts / (busy.round - start.round)
    idle_rounds = round((idle.taken_at - written.taken_at) / testbed.backup_interval_s)
    per_upload = (uploaded.brokers - idle.brokers) / partitions
    per_expiry = (expired.brokers - uploaded.brokers) / partitions
    return {
        "per_s": daily_average(per_round, per_upload),
        "expiring_per_s": daily_average(per_round, per_upload + per_expiry),
        "per_round": per_round,
        "per_upload": per_upload,
        "per_expiry": per_expiry,
        "idle_brokers": idle.brokers - written.brokers,
        "idle_coordinator": (idle.coordinator - written.coordinator) / idle_rounds,
    }


def daily_average(per_round: float, per_tail: float) -> float:
    """Returns the PUTs a second for all partitions, at the default backup interval."""
    return per_round / DEFAULT_BACKUP_INTERVAL_S + PARTITIONS * per_tail / TAIL_AGE_S


def _expire(cluster: BucketCluster) -> None:
    """Returns once retention has removed every remote segment from its manifest."""
    for topic in _TOPICS:
        cluster.admin.set_config(topic, "retention.ms", 1)
    eventually("the expiry", lambda: cluster.await_backup()["historyBytes"] == 0, TIMEOUT_S)


def _count_after_backup(testbed: Testbed, cluster: BucketCluster) -> _Counts:
    cluster.await_backup()
    taken_at = time.monotonic()
    # The name of a catalog is GENERATION-ROUND-SUFFIX.
    keys = testbed.store.objects(BUCKET, f"{_PREFIX}/backups/")
    last_round = max(int(key.split("-")[1]) for key in keys if key.endswith(".catalog"))
    page = scrape(*cluster.metrics)
    total = page.total(_REQUESTS, operation="put")
    coordinator = page.value(_REQUESTS, operation="put", client="coordinator")
    return _Counts(taken_at, last_round, coordinator, total - coordinator)
