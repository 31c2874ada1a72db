"""Reading history from a distant bucket, and what that does to live consumers."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import loads
from bench.bucket import plain
from bench.bucket.testbed import (
    BUCKET,
    RECORD_BYTES,
    Testbed,
    create_topics,
    evict,
    read,
    run_only_when_idle,
    transferred_bytes,
    write_large,
)
from bench.trials import Figures
from harness import paths, ports
from harness.object_storage import MIB
from harness.process import Process

DELAY_S = 0.03


def measure(testbed: Testbed) -> Figures:
    port = ports.reserve()
    endpoint = f"http://{ports.HOST}:{port}"
    proxy = testbed.enter_context(delaying(port, testbed.store.port, testbed.folder))
    cluster = testbed.unstarted("reader", "history")
    for process in cluster.processes:
        process.environment["AWS_ENDPOINT_URL"] = endpoint
    cluster.start()
    create_topics(cluster, dict.fromkeys(("history", "alone", "beside-read", "beside-curl"), 12))
    records = write_large(cluster, "history", testbed.scaled(2 * 10**6))
    evict(cluster, "history")
    objects = testbed.store.objects(BUCKET, f"history/topics/{cluster.admin.topic_id('history')}/")
    segments = {key: size for key, size in objects.items() if key.endswith(".segment")}

    # The first download only warms the store's caches, for both of the timed reads.
    plain.download(endpoint, segments)
    plain_s = plain.download(endpoint, segments)
    before_bytes = transferred_bytes(cluster, "downloaded")
    read_s = read(cluster, "history", records)
    downloaded_bytes = transferred_bytes(cluster, "downloaded") - before_bytes
    assert downloaded_bytes >= records * RECORD_BYTES, "the read did not come from the bucket"

    run_only_when_idle(testbed.store)
    run_only_when_idle(proxy)
    address, seconds = cluster.addresses[0], testbed.scaled(20)
    live = {"producers": 10, "rate": testbed.scaled(2000), "seconds": seconds}
    alone = loads.generate(address, "alone", **live)
    began, reads = time.monotonic(), 0
    with loads.generating(address, "beside-read", **live) as beside:
        while time.monotonic() < began + seconds:
            read(cluster, "history", records)
            reads += 1
    reading_s = time.monotonic() - began
    deadline = time.monotonic() + seconds
    with loads.generating(address, "beside-curl", **live) as beside_curl:
        while time.monotonic() < deadline:
            plain.download(endpoint, segments)

    size_bytes = sum(segments.values())
    return {
        "rate": plain_s / read_s,
        "plain_mib_per_s": size_bytes / MIB / plain_s,
        "downloaded": downloaded_bytes / size_bytes,
        "live_p99": beside["p99_ms"] / alone["p99_ms"],
        "curl_p99": beside_curl["p99_ms"] / alone["p99_ms"],
        "alone_p99_ms": alone["p99_ms"],
        "beside_mib_per_s": reads * size_bytes / MIB / reading_s,
    }


@contextlib.contextmanager
def delaying(port: int, target_port: int, folder: Path) -> Iterator[Process]:
    """Runs the proxy, which adds `DELAY_S` to each request."""
    command = [sys.executable, "-m", "bench.bucket.delay", port, target_port, DELAY_S]
    with contextlib.closing(Process(command, folder / "delay.log")) as proxy:
        proxy.environment = {"PYTHONPATH": str(paths.ROOT / "tests")}
        proxy.start()
        proxy.wait_until("it listened", lambda: ports.accepts(f"{ports.HOST}:{port}"))
        yield proxy
