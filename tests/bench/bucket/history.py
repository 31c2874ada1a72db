"""Reading history from a distant bucket, and what that does to live consumers."""

import contextlib
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench import loads
from bench.bucket.testbed import (
    BROKERS,
    BUCKET,
    RECORD_BYTES,
    TIMEOUT_S,
    Testbed,
    create_topics,
    evict,
    read,
    run_only_when_idle,
    transferred_bytes,
    write_large,
)
from bench.trials import Figures
from harness import paths, ports, programs, seaweedfs
from harness.object_storage import MIB
from harness.process import Process

DELAY_S = 0.03
# A plain download has as many bytes in flight as the brokers' `downloads` budgets hold.
_RANGE_BYTES, _CONNECTIONS = 4 * MIB, 6 * BROKERS


def measure(testbed: Testbed) -> Figures:
    port = ports.reserve()
    endpoint = f"http://{ports.HOST}:{port}"
    proxy = testbed.enter_context(delaying(port, testbed.store.port, testbed.folder))
    cluster = testbed.unstarted("reader", "history")
    for process in cluster.processes:
        process.environment["AWS_ENDPOINT_URL"] = endpoint
    cluster.start()
    create_topics(cluster, dict.fromkeys(("history", "live-alone", "live-beside"), 12))
    records = write_large(cluster, "history", testbed.scaled(2 * 10**6))
    evict(cluster, "history")
    objects = testbed.store.objects(BUCKET, f"history/topics/{cluster.admin.topic_id('history')}/")
    segments = {key: size for key, size in objects.items() if key.endswith(".segment")}

    # The first download only warms the store's caches, for both of the timed reads.
    _download(endpoint, segments)
    plain_s = _download(endpoint, segments)
    before_bytes = transferred_bytes(cluster, "downloaded")
    read_s = read(cluster, "history", records)
    downloaded_bytes = transferred_bytes(cluster, "downloaded") - before_bytes
    assert downloaded_bytes >= records * RECORD_BYTES, "the read did not come from the bucket"

    run_only_when_idle(testbed.store)
    run_only_when_idle(proxy)
    address, seconds = cluster.addresses[0], testbed.scaled(20)
    live = {"producers": 10, "rate": testbed.scaled(2000), "seconds": seconds}
    alone = loads.generate(address, "live-alone", **live)
    began, reads = time.monotonic(), 0
    with loads.generating(address, "live-beside", **live) as beside:
        while time.monotonic() < began + seconds:
            read(cluster, "history", records)
            reads += 1
    reading_s = time.monotonic() - began

    size_bytes = sum(segments.values())
    return {
        "rate": plain_s / read_s,
        "plain_mib_per_s": size_bytes / MIB / plain_s,
        "downloaded": downloaded_bytes / size_bytes,
        "live_p99": beside["p99_ms"] / alone["p99_ms"],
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


def _download(endpoint: str, sizes: dict[str, int]) -> float:
    """Returns the seconds that curl takes to download these objects, and to discard them."""
    transfers = [
        f"""
        url = "{endpoint}/{BUCKET}/{key}"
        range = {start}-{min(start + _RANGE_BYTES, size) - 1}
        aws-sigv4 = "aws:amz:{seaweedfs.REGION}:s3"
        user = "{seaweedfs.ACCESS_KEY_ID}:{seaweedfs.SECRET_ACCESS_KEY}"
        header = "x-amz-content-sha256: UNSIGNED-PAYLOAD"
        noproxy = "*"
        fail
        output = /dev/null
        write-out = "%{{size_download}} "
        """
        for key, size in sizes.items()
        for start in range(0, size, _RANGE_BYTES)
    ]
    parallel = ["--parallel", "--parallel-immediate", "--parallel-max", _CONNECTIONS]
    command = ["curl", "--disable", "--no-progress-meter", *parallel, "--config", "-"]
    began = time.monotonic()
    output = programs.output(command, "next".join(transfers), timeout_s=TIMEOUT_S)
    seconds = time.monotonic() - began
    assert sum(map(int, output.split())) == sum(sizes.values()), output
    return seconds
