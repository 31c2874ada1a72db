"""The produce rate and the p99 with a bucket, against those without."""

import os

from bench import loads
from bench.bucket import plain
from bench.bucket.testbed import Testbed, create_topics, run_only_when_idle, transferred_bytes
from bench.trials import LARGE, SMALL, Figures
from harness.object_storage import BucketCluster

SHAPES = {"large": LARGE, "small": SMALL}
PACED_RECORDS_PER_S = {"large": 50_000, "small": 10_000}


def measure(testbed: Testbed) -> Figures:
    with_bucket, without = testbed.started("with", "produce"), testbed.started("without", None)
    # The machine drifts, so the clusters take turns at each load, and swap places in each run.
    clusters = [without, with_bucket] if testbed.run % 2 else [with_bucket, without]
    topics = [f"{kind}{name}" for kind in ("", "paced-", "control-") for name in SHAPES]
    for cluster in clusters:
        create_topics(cluster, dict.fromkeys(["warm-up", *topics], 12))
        _run(testbed, cluster, "warm-up", LARGE | {"records": testbed.scaled(200_000)})

    figures = {}
    seconds = testbed.scaled(30)
    amounts = {"large": {"records": testbed.scaled(3 * 10**6)}, "small": {"seconds": seconds}}
    for name, shape in SHAPES.items():
        runs = {it: _run(testbed, it, name, shape | amounts[name]) for it in clusters}
        ours, plain_rate = runs[with_bucket], runs[without]["records_per_s"]
        own_s = ours["seconds"] - ours["store_cpu_s"] / len(os.sched_getaffinity(0))
        figures[f"{name}_rate"] = ours["records"] / own_s / plain_rate
        figures[f"{name}_raw_rate"] = ours["records_per_s"] / plain_rate
        figures[f"{name}_uploaded"] = ours["uploaded"]

    run_only_when_idle(testbed.store)
    for name, shape in SHAPES.items():
        pace = {"rate": testbed.scaled(PACED_RECORDS_PER_S[name]), "seconds": seconds}
        runs = {it: _run(testbed, it, f"paced-{name}", shape | pace) for it in clusters}
        # Even at idle priority the store delays the brokers, so the control keeps it busy too.
        produced_bytes = pace["rate"] * seconds * shape["record_bytes"]
        with plain.uploading(testbed, f"control-{name}", produced_bytes, seconds):
            control = _run(testbed, without, f"control-{name}", shape | pace)
        figures[f"{name}_p99"] = runs[with_bucket]["p99_ms"] / control["p99_ms"]
        figures[f"{name}_raw_p99"] = runs[with_bucket]["p99_ms"] / runs[without]["p99_ms"]
        figures[f"{name}_plain_p99_ms"] = runs[without]["p99_ms"]
        figures[f"{name}_paced_uploaded"] = runs[with_bucket]["uploaded"]
    return figures


def _run(testbed: Testbed, cluster: BucketCluster, topic: str, load: dict[str, int]) -> Figures:
    """Adds the store's CPU time, and the bytes uploaded for each byte of a value."""
    has_bucket = cluster.object_storage() is not None
    os.sync()
    before_bytes = transferred_bytes(cluster, "uploaded") if has_bucket else 0
    before_s = testbed.store.cpu_s()
    figures = loads.generate(cluster.addresses[0], topic, **load)
    figures["store_cpu_s"] = testbed.store.cpu_s() - before_s
    if has_bucket:
        uploaded_bytes = transferred_bytes(cluster, "uploaded") - before_bytes
        figures["uploaded"] = uploaded_bytes / (figures["records"] * load["record_bytes"])
    cluster.admin.delete_topic(topic)
    # Uploads that are still running must not be the burden of the other cluster's load.
    if has_bucket:
        cluster.await_backup()
    return figures
