"""One run of Kafka's ProducerPerformance against one cluster."""

import os
import random
import re
import resource
import string
import subprocess
from dataclasses import dataclass
from pathlib import Path

from harness.admin import Admin
from harness.kafka import KafkaCluster, java
from harness.millrace import ProcessCluster

PARTITIONS = 12


@dataclass(frozen=True)
class Shape:
    name: str
    records: int
    record_bytes: int
    batch_bytes: int
    linger_ms: int


SHAPES = [
    Shape("1 KiB records, 256 KiB batches", 1_000_000, 1024, 256 << 10, linger_ms=20),
    Shape("100 B records, linger.ms=0", 3_000_000, 100, 16 << 10, linger_ms=0),
]


@dataclass(frozen=True)
class Figures:
    records_per_s: float
    mib_per_s: float
    median_ms: float
    p99_ms: float
    server_cpu_s: float
    server_peak_mib: float
    client_cpu_s: float


_SUMMARY = re.compile(
    r"(?P<records>\d+) records sent, (?P<rate>[\d.]+) records/sec \((?P<mib>[\d.]+) MB/sec\)"
    r".* (?P<median>\d+) ms 50th, .* (?P<p99>\d+) ms 99th"
)


def measure(
    cluster: KafkaCluster | ProcessCluster, topic: str, shape: Shape, scratch: Path
) -> Figures:
    """Fills a new topic, and fails unless every record is there afterwards."""
    admin = Admin(cluster.bootstrap)
    admin.create_topic(topic, PARTITIONS, replicas=3, config={"min.insync.replicas": 2})
    admin.await_in_sync(topic)
    command = _command(cluster.bootstrap, topic, shape, scratch)
    # An earlier run's dirty pages must not be this one's burden.
    os.sync()

    for process in cluster.processes:
        process.reset_peak_resident()
    server_before_s, client_before_s = _server_cpu_s(cluster), _children_cpu_s()
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    server_cpu_s = _server_cpu_s(cluster) - server_before_s
    client_cpu_s = _children_cpu_s() - client_before_s
    peak_bytes = sum(process.peak_resident_bytes() for process in cluster.processes)

    summary = _SUMMARY.search(done.stdout)
    assert summary, done.stdout[-2000:] + done.stderr[-4000:]
    # The tool exits 0 even if sends failed.
    counts = int(summary["records"]), sum(admin.end_offsets(topic))
    assert counts == (shape.records, shape.records), (
        f"sent, stored: {counts}\n{done.stderr[-4000:]}"
    )
    for partition in admin.partitions(topic):
        assert len(partition.in_sync) == 3, f"a replica fell out of sync: {partition}"
    return Figures(
        records_per_s=float(summary["rate"]),
        mib_per_s=float(summary["mib"]),
        median_ms=float(summary["median"]),
        p99_ms=float(summary["p99"]),
        server_cpu_s=server_cpu_s,
        server_peak_mib=peak_bytes / (1 << 20),
        client_cpu_s=client_cpu_s,
    )


def _command(bootstrap: str, topic: str, shape: Shape, scratch: Path) -> list[str]:
    # Left to itself the tool draws every byte at random, and spends its time on that.
    letters = random.Random(0)
    payloads = scratch / "payloads"
    lines = (
        "".join(letters.choices(string.ascii_letters, k=shape.record_bytes)) for _ in range(999)
    )
    payloads.write_text("\n".join(lines))
    return java(
        "org.apache.kafka.tools.ProducerPerformance",
        *("--topic", topic, "--num-records", shape.records, "--throughput", -1),
        *("--payload-file", payloads),
        "--producer-props",
        f"bootstrap.servers={bootstrap}",
        "acks=all",
        "enable.idempotence=true",
        f"batch.size={shape.batch_bytes}",
        f"linger.ms={shape.linger_ms}",
        jvm=["-Xms512M", "-Xmx512M", "-Duser.language=en", "-Duser.country=US"],
    )


def _server_cpu_s(cluster: KafkaCluster | ProcessCluster) -> float:
    return sum(process.cpu_s() for process in cluster.processes)


def _children_cpu_s() -> float:
    """Counts only children that have ended, so not the servers."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
